"""Every task under every method, and the closed forms of tags, values and a margin of one's own."""

import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import toys
import yoao
from yoao.tasks import Classification, Custom, Embedding, Multilabel, Regression, Segmentation

PAGE = (Path(__file__).parent.parent / "docs/tasks.md").read_text()
(SOURCE,) = re.findall(r"^```python\n(# drift.py.*?)^```", PAGE, re.M | re.S)
exec(SOURCE, NAMES := {"__name__": __name__, "model": toys.linear(), "images": toys.images(2)})
Drift = NAMES["Drift"]
FIRST_NORMS = list(dict(reversed(toys.WITH_EVALUATE)).items())


def segmenter():
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 3, 1)
    layer.bias.data = -0.5 * layer.weight.data.sum((1, 2, 3))
    return layer


# Each has a model, and says from its outputs before and after which inputs are fooled.
TASKS = {
    "own": (Drift(0.05), toys.linear, lambda a, b: (b - a).amax(1) > 0.05),
    "tags": (Multilabel(), toys.linear, lambda a, b: ((a > 0) != (b > 0)).any(1)),
    "values": (Regression(0.05), toys.linear, lambda a, b: (b - a).abs().amax(1) > 0.05),
    "margin": (
        Custom(lambda output, clean: 0.05 - (output - clean).norm(dim=1)),
        toys.linear,
        lambda a, b: (b - a).norm(dim=1) > 0.05,
    ),
    "maps": (
        Segmentation(share=0.1),
        segmenter,
        lambda a, b: (a.argmax(1) != b.argmax(1)).float().mean((1, 2)) >= 0.1,
    ),
    "embeddings": (
        Embedding(cosine=0.9),
        lambda: toys.linear(classes=8),
        lambda a, b: F.cosine_similarity(a, b) < 0.9,
    ),
}


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize(("method", "norm"), FIRST_NORMS)
def test_every_method_tells_the_truth_of_every_task(method, norm, name):
    (task, build, fooled), x = TASKS[name], toys.images(6, grid=True)
    result = toys.attack(method, norm, model := build(), x, task=task, steps=10)
    assert torch.equal(result.success, fooled(model(x), model(result.adversarial)))
    if method in ("once", "tight", "pgd", "apgd", "margin-pgd", "evaluate"):
        assert result.success.all()
    assert torch.equal((result.adversarial * 255).round() / 255, result.adversarial)
    assert (result.predicted == -1).all()


def uneven(outputs):
    """A linear model whose outputs have unlike slopes, so the least gap is not the nearest."""
    model = toys.linear(classes=outputs)
    scales = (2 * torch.rand(outputs)).exp()
    model[-1].weight.data *= scales[:, None]
    model[-1].bias.data *= scales
    return model


@pytest.mark.parametrize("norm", ["l2", "linf", "l1"])
@pytest.mark.parametrize("outputs", [1, 5, 30])
@pytest.mark.parametrize("name", ["tags", "values", "own values", "margin"])
def test_tight_is_within_two_percent_of_the_closed_form(name, outputs, norm):
    model, x = uneven(outputs), toys.images(16)
    z = model(x).detach()
    y = z + 0.08 * (2 * torch.rand_like(z) - 1)
    task, truth, gaps = {
        "tags": (Multilabel(0.6, "logits"), None, (z - math.log(1.5)).abs()),
        "values": (Regression(0.1), y, 0.1 - (z - y).abs()),
        "own values": (Regression(0.1), None, 0.1 + 0 * z),
        "margin": (Custom(lambda output, floors: output - floors), y - 0.1, z - y + 0.1),
    }[name]
    slopes = model[-1].weight.detach().norm(p=toys.DUALS[norm], dim=1)
    result = yoao.attack(model, x, truth, task=task, method="tight", norm=norm, bounds=None)
    assert (result.distance >= (exact := (gaps / slopes).amin(1))).all()
    assert (result.distance <= 1.02 * exact + 3e-5 / slopes.min()).all()  # the guard


def test_the_worst_case_of_a_linear_regressor_is_its_closed_form():
    model, x = toys.linear(classes=1), toys.images(30)
    errors = torch.linspace(-0.3, 0.3, 30)
    y, slope = model(x)[:, 0].detach() + errors, float(model[-1].weight.detach().abs().sum())
    found = yoao.evaluate(model, x, y, task=Regression(0.2), eps=[0.005, 0.01])
    assert found.clean_metrics["mae"] == pytest.approx(float(errors.abs().mean()), rel=1e-4)
    for eps, metrics in found.metrics_by_budget.items():
        worst = errors.abs() + eps * slope
        assert metrics["mae"] == pytest.approx(float(worst.mean()), rel=1e-3)
        assert found.budgets[eps] == pytest.approx(float((worst <= 0.2).float().mean()))
    # The examples are the very points of the metrics, also where the input was wrong already.
    again = (model(found.result.adversarial)[:, 0] - y).detach().abs().mean()
    assert found.metrics["mae"] == pytest.approx(float(again), rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*No gradient at all")
@pytest.mark.parametrize("queries", [None, 200])
def test_the_worst_case_is_searched_for_without_gradients_too(queries):
    model, x = toys.linear(classes=1, shape=(10,)), toys.images(8, shape=(10,))
    found = yoao.evaluate(toys.in_numpy(model), x, task=Regression(9), eps=0.1, queries=queries)
    worst = 0.1 * float(model[-1].weight.detach().abs().sum())
    assert found.metrics["mae"] == pytest.approx(worst, rel=0.05)
    assert found.result.forwards.max() <= (queries or math.inf)


def test_the_worst_case_of_separate_tags_turns_all_that_can_be_turned():
    x = toys.images(20, shape=(12,))

    def model(u):
        return 10 * (u - 0.5)

    tags = (x > 0.5).float()
    tags[0, 0], tags[1, 1] = 1 - tags[0, 0], torch.nan
    found = yoao.evaluate(model, x, tags, task=Multilabel(), eps=0.05)
    holding = ((x - 0.5).abs() > 0.05) & ((x > 0.5) == tags)
    assert found.metrics["tag_accuracy"] == pytest.approx(int(holding.sum()) / 239)
    assert found.clean_metrics["tag_accuracy"] == pytest.approx(238 / 239)
    assert found.result.status[0] == "already_wrong"


@pytest.mark.parametrize(
    "squash", [torch.sigmoid, lambda z: 1 / (1 + (-z).exp())], ids=["seen", "hidden"]
)
def test_probabilities_of_tags_give_the_distances_of_their_logits(squash):
    model, x, task = toys.linear(classes=8), toys.images(), Multilabel([0.3, 0.55] * 4)
    plain, squashed = (yoao.attack(m, x, task=task) for m in (model, lambda u: squash(model(u))))
    torch.testing.assert_close(squashed.distance, plain.distance, rtol=0.05, atol=0)
    cuts = torch.tensor(task.threshold)
    assert ((squash(model(squashed.adversarial)) > cuts) != (squash(model(x)) > cuts)).any(1).all()


def test_targets_are_arrived_at():
    model, x = toys.linear(), toys.images()
    with pytest.warns(yoao.AttackWarning, match="at their target already"):
        tags = yoao.attack(model, x, task=Multilabel(), targets=[1, 0, *[math.nan] * 3])
    z = model(tags.adversarial)
    assert "not_fooled" not in tags.status and (z[:, 0] > 0).all() and (z[:, 1] < 0).all()
    wanted = model(x).detach() + torch.tensor([0.1, -0.1, 0, 0, 0.05])
    values = yoao.attack(model, x, task=Regression(0.02), targets=wanted)
    assert values.success.all() and (model(values.adversarial) - wanted).abs().max() < 0.02


def test_a_tolerance_that_no_input_can_exceed_is_no_failure_of_the_attack():
    found = yoao.evaluate(toys.linear(), toys.images(4), task=Regression(50), eps=0.01)
    assert found.reliable and found.robust_accuracy == 1


def test_a_small_tolerance_on_a_large_value_is_not_swallowed():
    model, x = toys.linear(classes=1), toys.images()
    result = yoao.attack(lambda u: 5000 + 50 * model(u), x, task=Regression(2), method="tight")
    assert (result.distance < 1.02 * 2 / (50 * model[-1].weight.norm())).all()


def test_a_margin_gets_the_output_in_its_own_form_and_its_rows_of_the_truth():
    layer, x = segmenter(), toys.images()

    def model(u):
        return {"map": layer(u), "mean": (u.mean((1, 2, 3)), "note")}

    def margin(output, corner):
        assert output["map"].shape[1:] == (3, 8, 8) and corner.dtype == torch.long
        return 1000 * (0.05 + model(x)["mean"][0][corner] - output["mean"][0])

    result = yoao.attack(model, x, torch.arange(11), task=Custom(margin), norm="linf")
    torch.testing.assert_close(result.distance, torch.full((11,), 0.05), rtol=0.02, atol=0)
    torch.testing.assert_close(result.figures["clean_margin"], torch.full((11,), 50.0))


def test_the_truth_comes_alike_from_tensors_arrays_and_loaders(tmp_path):
    model, x = toys.linear(), toys.images()
    tags = (model(x) > 0.02).long()
    usual = yoao.attack(model, x, tags)  # They show the task.
    assert "tag_accuracy" in usual.metrics and {"fooled", "already_wrong"} == {*usual.status}

    class Listed(TensorDataset):
        def __getitem__(self, row):
            return {"image": x[row], "labels": tags[row].tolist()}

    pairs = TensorDataset(x, tags.bool())
    for n, data in enumerate([(x.numpy(), tags.numpy()), (Listed(x),), (DataLoader(pairs, 4),)]):
        for out in None, tmp_path / str(n):
            other = yoao.attack(model, *data, out=out)
            assert (other.status, other.metrics) == (usual.status, usual.metrics)


def test_a_model_that_names_its_task_is_taken_so():
    model, x = toys.linear(), toys.images()
    model.task = "multilabel"
    assert "micro_f1" in yoao.attack(model, x).metrics
    assert (yoao.attack(model, x, task=Classification()).predicted >= 0).all()
    model.task = "regression"
    with pytest.raises(yoao.InputError, match="needs its tolerance"):
        yoao.evaluate(model, x, eps=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": torch.rand(11)}, "Regression"),
        ({"labels": torch.eye(5)[torch.arange(11) % 5]}, "one-hot.*Multilabel"),
        ({"model": lambda x: 40 + x.mean((1, 2, 3))}, "like a value"),
        ({"model": lambda x: x.flatten(1).repeat(1, 2)}, "features after a ReLU"),
        ({"model": segmenter()}, "name its `task`"),
        ({"task": "multilabel"}, "one of yoao.tasks"),
        ({"task": Multilabel(), "labels": torch.arange(11)}, "rows of 0 and 1"),
        ({"task": Multilabel(), "labels": torch.ones(11, 4)}, "4 tags, but the model has 5"),
        ({"task": Multilabel([0.5, 0.5])}, "2 thresholds"),
        ({"task": Multilabel(), "confidence": 0.9}, "class's probability"),
        ({"task": Multilabel(), "model": lambda x: x.mean((2, 3))}, "probabilities or logits"),
        ({"task": Regression(1), "labels": torch.rand(11)}, "5 outputs, but there are 1"),
        ({"task": Regression(1), "targets": torch.rand(3, 5)}, "3 targets for 11"),
        ({"task": Custom(lambda z, _: z.mean())}, "take no mean"),
        ({"task": Custom(lambda z, _: z[:, 0] < 0)}, "True and False"),
        ({"task": Custom(lambda z, _: z[:, 9])}, "margin function fails"),
        ({"task": Custom(lambda z: z), "targets": 1}, "has no targets"),
    ],
)
def test_what_is_unclear_is_asked(changes, message):
    with pytest.raises(yoao.InputError, match=message):
        yoao.attack(**{"model": toys.linear(), "images": toys.images()} | changes)
