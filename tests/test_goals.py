"""Targets and floors on confidence."""

import pytest
import torch

import toys
import yoao
from yoao.attacks import METHODS

TARGETED = [(name, norm) for name, norm in toys.METHODS_AND_NORMS if METHODS[name].targeted]
CONFIDENT = [(name, norm) for name, norm in TARGETED if METHODS[name].confident]


@pytest.mark.filterwarnings("ignore:For some inputs no query")
@pytest.mark.parametrize(("method", "norm"), TARGETED)
@pytest.mark.parametrize("grid", [False, True])
def test_success_means_that_the_target_is_predicted(method, norm, grid):
    model, x = toys.network(), toys.images(30, grid=grid)
    targets = (toys.classes(model, x) + 1 + torch.arange(30) % 4) % 5
    result = toys.attack(method, norm, model, x, targets=targets)
    assert torch.equal(result.success, toys.classes(model, result.adversarial) == targets)
    assert result.success.float().mean() > (0.9 if method in toys.MINIMAL else 0)


@pytest.mark.parametrize(("method", "norm"), CONFIDENT)
@pytest.mark.parametrize("targeted", [False, True])
def test_the_new_class_has_the_confidence_asked_for(method, norm, targeted):
    model, x = toys.linear(), toys.images(20, grid=True)
    model[1].weight.data *= 30
    model[1].bias.data *= 30
    targets = (toys.classes(model, x) + 2) % 5 if targeted else None
    result = yoao.attack(model, x, method=method, norm=norm, targets=targets, confidence=0.9)
    probability, predicted = model(result.adversarial).softmax(1).max(1)
    assert result.success.all() and (probability >= 0.9).all() and (predicted != result.label).all()
    torch.testing.assert_close(result.confidence, probability)
    assert probability.median() < 0.99


def test_targeted_deepfool_steps_exactly_to_a_linear_boundary():
    model, x = toys.linear(classes=2), toys.images(20)
    result = yoao.attack(model, x, method="deepfool", targets=1 - toys.classes(model, x))
    expected = 1.02 * (toys.exact_distance(model, x, "l2") + 1e-4)
    torch.testing.assert_close(result.distance, expected, rtol=1e-3, atol=0)


def test_an_input_that_is_already_its_target_is_a_counted_skip():
    model, x = toys.linear(), toys.images(30)
    own = toys.classes(model, x) == 2
    with pytest.warns(yoao.AttackWarning, match=f"{own.sum()} of 30 .* their target class"):
        result = yoao.attack(model, x, targets=2)
    assert result.status == ["invalid" if skip else "fooled" for skip in own]
