"""Training for tags, regression, segmentation and encoders."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import runs
import yoao
from yoao.losses import RECIPES, for_task
from yoao.tasks import Custom, Embedding, Multilabel, Regression, Segmentation

pytestmark = pytest.mark.filterwarnings("ignore::yoao.AttackWarning")
EPS = 0.1


def two_cues(count, *size, seed=0):
    """Inputs and their sides. One channel shows the side robustly but noisily, and two show it
    exactly, by less than the budget."""
    generator = torch.Generator().manual_seed(seed)
    sides = torch.randint(2, (count, 1, *size), generator=generator)
    noise = 0.11 * torch.randn(count, 1, *size, generator=generator)
    cues = [(2 * sides - 1) * 0.3 + noise, *[(2 * sides - 1) * 0.05] * 2]
    return (0.5 + torch.cat(cues, 1)).clamp(0, 1), sides


class Centred(nn.Module):
    def __init__(self, outputs, maps=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Conv2d(3, outputs, 1) if maps else nn.Linear(3, outputs)

    def forward(self, x):
        gains = torch.tensor([8, 20, 20]).view(3, *[1] * (x.ndim - 2))
        return self.layer(gains * (x - 0.5))


CASES = {
    "tags": (Multilabel(), lambda: Centred(2), (), lambda s: torch.cat([s, 1 - s], 1)),
    "values": (Regression(0.5), lambda: Centred(1), (), lambda s: s[:, 0] - 0.5),
    "maps": (Segmentation(), lambda: Centred(2, maps=True), (4, 4), lambda s: s[:, 0]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_hardened_model_leaves_the_fragile_cue(case):
    task, build, size, truth_of = CASES[case]
    images, sides = two_cues(360, *size)
    options = {"epochs": 8, "batch_size": 16, "learning_rate": 0.05, "held_out": 100, "eps": EPS}
    plain, hardened = (
        yoao.train(build(), images, truth_of(sides), task=task, recipe=recipe, **options)
        for recipe in ("standard", "once")
    )
    assert hardened.evaluation.robust_accuracy > max(0.9, plain.evaluation.robust_accuracy + 0.1)
    watched = hardened.history[hardened.best_epoch - 1]["robust_accuracy"]
    assert watched == pytest.approx(hardened.evaluation.robust_accuracy, abs=0.03)


def test_each_loss_is_the_usual_one():
    images, sides = two_cues(6, 4, 4)
    maps, model = sides[:, 0].index_fill(1, torch.tensor([0]), 255), Centred(2, maps=True)
    loss = yoao.losses.standard(for_task(model, Segmentation()), images, maps)
    assert_close(loss, F.cross_entropy(model(images), maps, ignore_index=255))
    (x, sides), model = two_cues(6), Centred(2)
    output, rows = model(x), torch.cat([sides, sides], 1).float()
    for task, expected in [
        (Multilabel(), F.binary_cross_entropy_with_logits(output, rows)),
        (Regression(1), F.mse_loss(output, rows)),
    ]:
        assert_close(yoao.losses.standard(for_task(model, task), x, rows), expected)
    loss = yoao.losses.standard(for_task(model, Embedding()), x, 2 * output.detach())
    assert_close(loss, torch.tensor(0.25))
    with pytest.raises(yoao.InputError, match="no training loss"):
        for_task(model, Custom(lambda output, truth: output[:, 0]))


@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"standard", "yoao"}))
@pytest.mark.parametrize("case", CASES)
def test_each_recipe_adds_to_the_tasks_clean_loss(case, recipe):
    task, build, size, truth_of = CASES[case]
    (images, sides), model = two_cues(16, *size), build()
    batch = for_task(model, task), images, truth_of(sides)
    loss = RECIPES[recipe](*batch, eps=EPS)
    assert loss > yoao.losses.standard(*batch) and model.layer.weight.grad is None
    loss.backward()
    assert model.layer.weight.grad.any()


def test_maps_move_with_their_images(tmp_path):
    """A pixel's class is told by its colour alone, so only a map that slips can be wrong."""
    images, sides = two_cues(72, 16, 16)
    model = Centred(2, maps=True)
    model.layer.weight.data = torch.tensor([[0.0, -40, 0], [0, 40, 0]]).view(2, 3, 1, 1)
    done = yoao.train(model, images, sides[:, 0], recipe="standard", epochs=1, out=tmp_path / "run")
    summary = runs.summary(tmp_path / "run")
    assert summary["augment"] == "shift-flip" and done.history[0]["loss"] < 1e-3
    assert summary["learning_rate"] < 1e-3  # It was found to be trained already.


def test_an_encoder_is_held_to_its_original_embeddings(tmp_path):
    images, model = two_cues(400)[0], Centred(8)
    original = deepcopy(model)
    options = {"epochs": 6, "batch_size": 32, "learning_rate": 0.05, "held_out": 50, "eps": EPS}
    test, task = two_cues(50, seed=1)[0], Embedding(0.9)
    done = yoao.train(model, images, task=task, test=test, out=tmp_path / "run", **options)
    references = original(test).detach()
    before = yoao.evaluate(original, test, references, task=task, eps=EPS).metrics["cosine"]
    after = yoao.evaluate(model, test, references, task=task, eps=EPS)
    assert done.evaluation.metrics == pytest.approx(after.metrics, abs=1e-3)
    assert done.evaluation.clean_metrics == pytest.approx(after.clean_metrics, abs=1e-3)
    assert after.metrics["cosine"] > before + 0.05 and 0.9 < after.clean_metrics["cosine"] < 0.999
    assert "Cosine" in Path(tmp_path, "run", "report.html").read_text()
    again = deepcopy(original)
    yoao.train(again, images, task=task, test=test, out=tmp_path / "run", **options)
    assert_close(again.state_dict(), model.state_dict())


@pytest.mark.parametrize("task", [None, Regression(0.5)])
def test_a_budget_is_a_share_of_each_features_range(task, tmp_path):
    shares, sides = two_cues(200)
    lows, widths = torch.tensor([-4.0, 0, 64]), torch.tensor([8.0, 0.5, 32])
    truth, outputs = (sides[:, 0] - 0.5, 1) if task else (sides[:, 0], 2)

    class Scaled(Centred):
        def forward(self, x):
            return super().forward((x - lows) / widths)

    options = {"task": task, "eps": EPS, "epochs": 2, "batch_size": 32, "precision": "full"}
    yoao.train(plain := Centred(outputs), shares, truth, **options)
    options |= {"bounds": (lows, lows + widths), "out": tmp_path / "run"}
    done = yoao.train(scaled := Scaled(outputs), lows + shares * widths, truth, **options)
    assert_close(scaled.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)
    assert done.evaluation.result.distance.nan_to_num(posinf=0).max() <= EPS * 1.001
