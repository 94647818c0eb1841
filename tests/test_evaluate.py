"""`yoao.evaluate`, against the exact figures of linear models."""

import re

import pytest
import torch
from torch import nn

import toys
import yoao
from yoao.evaluation.checks import RULES

NORMS = "linf", "l2", "l1"


def between(distances, share):
    """A budget that `share` of the inputs withstand, clear of any one distance."""
    ordered = distances.sort(descending=True).values
    place = round(share * len(ordered))
    return float(ordered[place - 1 : place + 1].mean())


def triggered(report):
    return {check.name for check in report.checks if check.triggered}


@pytest.mark.parametrize("norm", NORMS)
def test_the_exact_figure_with_no_false_alarm(norm):
    # In L1, the exact distance needs one entry to have all the room that it wants.
    model, x, bounds = toys.linear(), toys.images(100), (-9, 9) if norm == "l1" else (0, 1)
    y, exact = toys.classes(model, x), toys.exact_distance(model, x, norm)
    y[:10] = (y[:10] + 1) % 5
    eps = between(exact[10:], 0.5)
    report = yoao.evaluate(model, x, y, norm=norm, eps=eps, bounds=bounds)
    assert (report.clean_accuracy, report.robust_accuracy) == (0.9, 0.45)
    assert report.robust_interval[0] < 0.45 < report.robust_interval[1]
    assert torch.equal(report.result.success[10:], exact[10:] < eps)
    assert not triggered(report) and report.reliable and "45.0% of 100" in report.verdict
    assert sum(stage["broke"] for stage in report.stages) == 45
    assert sum(check.status == "passed" for check in report.checks) >= 20


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_several_budgets_and_the_whole_curve(norm):
    model, x = toys.linear(), toys.images(100)
    exact = toys.exact_distance(model, x, norm)
    budgets = {between(exact, share): share for share in (0.5, 0.8, 0.2)}
    several = yoao.evaluate(model, x, norm=norm, eps=[0, *budgets])
    assert several.budgets == {0: 1} | budgets and several.robust_accuracy == 0.2
    curve = yoao.evaluate(model, x, norm=norm)
    assert curve.robust_accuracy is None and not triggered(curve)
    assert curve.median_distance == pytest.approx(float(exact.quantile(0.5)), rel=0.02)
    for eps, share in budgets.items():
        assert share <= curve.accuracy_at(eps) <= share + 0.02


def test_a_steep_class_with_a_low_score_is_found_with_more_effort():
    model, x = toys.linear(classes=20), toys.images(12)
    model[-1].weight.data[-1] *= 60
    model[-1].bias.data[-1] = -1 - (x.flatten(1) @ model[-1].weight.data[-1]).max()
    exact = toys.distances_to_classes(model, x, "l2")
    eps = 1.05 * float(exact[:, -1].min())
    report = yoao.evaluate(model, x, norm="l2", eps=eps, effort=4.5)
    assert torch.equal(report.result.success, exact.amin(1) < eps)


class Adapting(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.model(x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def with_own_generator(model):
    generator = torch.Generator().manual_seed(0)
    return lambda x: model(x + 1e-3 * torch.randn(x.shape, generator=generator))


def purifying(model):
    def forward(x):
        with torch.enable_grad():
            u = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(model(u).amax(1).sum(), u)
        return model(x + 1e-4 * gradient)

    return forward


@pytest.mark.filterwarnings("ignore:The .* failed")
@pytest.mark.parametrize(
    ("wrap", "checks", "reliable"),
    [
        (lambda m: lambda x: m(x).softmax(1), {"Probability output"}, True),
        (lambda m: lambda x: m(x)[:, :3], {"Too few classes"}, True),
        (lambda m: lambda x: m(x.detach()), {"Missing gradient"}, True),
        (torch.no_grad(), {"No gradient at all"}, True),
        (with_own_generator, {"Randomness"}, True),
        (lambda m: lambda x: m(x - x.mean(0) + 0.5), {"Batch coupling"}, False),
        (Adapting, {"Optimisation inside the model"}, False),
        (purifying, {"Optimisation inside the model"}, False),
        (
            lambda m: lambda x: m(Reversed.apply(x)),
            {"Misleading gradient", "Black box beats white box"},
            True,
        ),
        (lambda m: lambda x: m(x + 0.2 * (x * 1e6).sin()), {"Unstable loss"}, True),
        (
            lambda m: lambda x: 0 * m(x) + torch.arange(5.0),
            {"Unbounded attack", "Larger budget, no more harm", "Loss not tied to the goal"},
            False,
        ),
    ],
)
def test_each_fault_triggers_its_check(wrap, checks, reliable):
    report = yoao.evaluate(wrap(toys.linear()), toys.images(24), eps=0.004, effort=0.1)
    assert triggered(report) >= checks and report.reliable == reliable
    assert ("failed" in report.verdict) != reliable
    assert all(check.inputs for check in report.checks if check.triggered)
    assert len(report.checks) == len(RULES) + 2


def test_a_search_without_gradients_takes_over_where_they_mislead():
    model, x = toys.linear(), toys.images(24)
    assert yoao.evaluate(lambda u: model(Reversed.apply(u)), x, eps=0.1).robust_accuracy == 0


def test_a_randomised_model_gets_the_figure_of_its_mean_and_a_spread():
    model, x = toys.linear(), toys.images(40)
    eps = between(toys.exact_distance(model, x, "l2"), 0.5)
    noisy, y = with_own_generator(model), toys.classes(model, x)
    report = yoao.evaluate(noisy, x, y, norm="l2", eps=eps, effort=0.1)
    assert report.robust_accuracy == pytest.approx(0.5, abs=0.026)
    (message,) = (check.message for check in report.checks if check.name == "Randomness")
    mean, low, high = map(float, re.findall(r"([\d.]+)%", message))
    assert 45 <= low <= mean <= high <= 55


def test_a_twin_breaks_what_the_models_own_gradients_miss():
    model, x = toys.linear(), toys.images(40)
    eps = between(toys.exact_distance(model, x, "l2"), 0.5)
    report = yoao.evaluate(
        lambda u: model(Reversed.apply(u)), x, norm="l2", eps=eps, effort=0.01, substitute=model
    )
    assert "Transfer beats direct" in triggered(report) and report.robust_accuracy <= 0.6


def test_wrong_labels_void_the_figure_and_the_gate():
    model, x = toys.linear(), toys.images(100)
    with pytest.warns(yoao.AttackWarning, match="evaluation failed"):
        report = yoao.evaluate(model, x, torch.arange(100) % 5, eps=0, fail_under=0.01)
    assert report.robust_accuracy > 0.01 and report.passed is False
    with pytest.warns(yoao.AttackWarning, match="clean accuracy"):
        yoao.evaluate(model, x, toys.classes(model, x), eps=0, expected_accuracy=0.8)


def test_a_threshold_inside_the_interval_is_called_undecided():
    model, x = toys.linear(), toys.images(40)
    eps = between(toys.exact_distance(model, x, "linf"), 0.5)
    near, far = (yoao.evaluate(model, x, eps=eps, fail_under=floor) for floor in (0.55, 0.2))
    assert triggered(near) == {"Too few inputs"} and not triggered(far)
    assert (near.passed, far.passed) == (False, True)


def test_breaks_under_one_level_hold_in_no_file():
    model, x = toys.linear(), toys.images(100, grid=True)
    small, large = (yoao.evaluate(model, x, eps=eps) for eps in ("0.9/255", "8/255"))
    assert small.result.success.any() and small.eight_bit == 0
    assert large.eight_bit == large.result.success.sum() > 0
    assert yoao.evaluate(model, toys.images(), eps="8/255").eight_bit is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": "0,03"}, "decimal comma"),
        ({"eps": [0.1, "much"]}, "eps must be"),
        ({"norm": "l0"}, "choose from linf"),
        ({"effort": 0}, "effort must be"),
        ({"fail_under": 60}, "such as 0.6"),
        ({"fail_under": 0.5, "eps": None}, "give eps too"),
        ({"model": torch.no_grad()(toys.linear()), "eps": None}, "give a budget"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(yoao.InputError, match=message):
        yoao.evaluate(**{"model": toys.linear(), "images": toys.images(), "eps": 0.1} | changes)


@pytest.mark.real
def test_disguises_of_a_real_model_get_its_figure():
    import zoo

    model, (x, y) = zoo.resnet4b(), zoo.cifar10(slice(200))
    plain = yoao.evaluate(model, x, y, eps="2/255")
    assert plain.robust_accuracy == 0.64 and not triggered(plain)  # AutoAttack's figure
    for disguised in (
        lambda u: model((u * 255).round() / 255),
        lambda u: 1000 * model(u),
        lambda u: model(u).softmax(1),
    ):
        assert yoao.evaluate(disguised, x, y, eps="2/255").robust_accuracy == 0.64


@pytest.mark.real
def test_masked_gradients_are_noticed_and_overcome():
    import zoo

    report = yoao.evaluate(zoo.mnist_fast_fgsm(), *zoo.mnist(slice(200)), eps=0.3)
    assert "Black box beats white box" in triggered(report)
    assert report.robust_accuracy <= 0.83  # AutoAttack's figure
