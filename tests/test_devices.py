"""Every feature on each device that is at hand. A verdict must hold on the CPU too."""

import copy

import pytest
import torch
from torch import nn

import detectors
import toys
import yoao
from yoao.core import fitting
from yoao.tasks import Embedding, Multilabel, Regression, Segmentation

pytestmark = pytest.mark.filterwarnings("ignore::yoao.AttackWarning")
MODEL, X = toys.network(), toys.images(40, grid=True)
LABELS = toys.classes(MODEL, X)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def holds_as_saved(result, model=MODEL):
    saved = (255 * result.adversarial).round() / 255
    fooled = toys.classes(model, saved) != result.label
    return torch.equal(saved, result.adversarial) and torch.equal(fooled, result.success)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"method": "tight", "norm": norm} for norm in ("l2", "linf", "l1", "l0")),
        {"method": "apgd", "eps": 0.1},
        {"method": "transfer", "eps": 0.2, "substitute": copy.deepcopy(MODEL)},
        {"method": "decision", "queries": 60},
        {"method": "score", "eps": 0.2, "queries": 60},
        {"norm": "linf", "eps": 0.2, "survive": "jpeg:90,draws:4"},
    ],
)
def test_attacks(device, options, monkeypatch):
    monkeypatch.setattr(fitting, "WORTH_TUNING_BYTES", 0)
    result = yoao.attack(MODEL, X, LABELS, device=device, **options)
    fooled = toys.classes(MODEL, (255 * result.adversarial).round() / 255) != LABELS
    assert result.success_rate > 0.5 and fooled[result.success].all()
    assert "survive" in options or holds_as_saved(result)


def test_a_repeat_and_a_run_folder_give_the_same_examples(device, tmp_path):
    first, second = (
        yoao.attack(MODEL, X, LABELS, method="pgd", eps=0.1, device=device, out=out)
        for out in (None, tmp_path / "run")
    )
    assert torch.equal(first.adversarial[first.success], second.adversarial[:][first.success])


def test_evaluate_gives_the_closed_form(device):
    model, x = toys.linear(), toys.images(200)
    exact = (toys.exact_distance(model, x, "linf") > 0.005).float().mean()
    found = yoao.evaluate(model, x, toys.classes(model, x), eps=0.005, device=device)
    assert 0.1 < exact < 0.9 and abs(found.robust_accuracy - exact) <= 0.0051


def test_a_recurrent_model(device):
    class Reader(nn.GRU):
        def forward(self, x):
            return super().forward(x.flatten(1, 2) - 0.5)[0].sum(1)

    torch.manual_seed(0)
    result = yoao.attack(model := Reader(8, 4, batch_first=True).eval(), X, device=device)
    assert result.success.all() and holds_as_saved(result, model)


@pytest.mark.parametrize(
    ("task", "model", "is_fooled"),
    [
        (Multilabel(), MODEL, lambda a, b: ((a > 0) != (b > 0)).any(1)),
        (Regression(tolerance=0.3), MODEL, lambda a, b: (a - b).abs().amax(1) > 0.3),
        (Embedding(cosine=0.5), MODEL, lambda a, b: torch.cosine_similarity(a, b) < 0.5),
        (
            Segmentation(share=0.5), MODEL[:2],
            lambda a, b: (a.argmax(1) != b.argmax(1)).float().mean((1, 2)) >= 0.5,
        ),
    ],
)  # fmt: skip
def test_tasks(device, task, model, is_fooled):
    result = yoao.attack(model, X[:8], task=task, device=device)
    assert result.success.all() and is_fooled(model(X[:8]), model(result.adversarial)).all()


def test_a_detector(device):
    model, images = detectors.Quarters(), [detectors.scene({n: 1}) for n in range(4)]
    done = yoao.detect(model, images, goal="vanish", device=device)
    assert done.success.all() and not any(detectors.seen(model, x) for x in done.adversarial)


@pytest.mark.parametrize("options", [{"eps": 0.2}, {"patch": 0.3, "targets": 1}])
def test_universal(device, options):
    fitted = yoao.universal(MODEL, toys.images(200, grid=True), device=device, **options)
    assert (toys.classes(MODEL, fitted.apply(X)) != LABELS).float().mean() > 0.3


def test_training_learns_and_hands_the_model_back(device):
    x, model = toys.images(600, grid=True), toys.linear(seed=3)
    labels = toys.classes(toys.linear(), x)

    def loss():
        return nn.functional.cross_entropy(model(x), labels).item()

    before = loss()
    yoao.train(model, x, labels, eps=0.001, epochs=3, device=device)
    assert loss() < before
