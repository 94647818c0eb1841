"""`survive`, against closed forms and against pipelines that the tests build from Pillow."""

import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import detectors
import toys
import yoao
from runs import rows, summary
from yoao.attacks import METHODS, outlasting
from yoao.data.processing import KINDS, Processing
from yoao.tasks import Regression, Segmentation

SURVIVE, PUSH = "jpeg:50-95,resize:0.7-1.15", 0.4
WEIGHT = F.normalize(torch.linspace(-1, 2, 12), dim=0)


def photos(count=12, side=32, seed=0, channels=3):
    coarse = torch.rand(count, channels, 5, 5, generator=torch.Generator().manual_seed(seed))
    return (255 * (0.3 + 0.4 * F.interpolate(coarse, side, mode="bilinear"))).round() / 255


def through_jpeg(image, quality, factor=1):
    picture = to_pil_image((255 * image).round().byte())
    smaller = picture.resize([round(factor * side) for side in picture.size])
    smaller.save(file := io.BytesIO(), "JPEG", quality=quality)
    return pil_to_tensor(Image.open(file).resize(picture.size)) / 255


def plane(x):
    """Class 0 leads by an input's L2 distance from the boundary."""
    return torch.stack([x @ WEIGHT, 0 * x[:, 0]], 1)


def pushed_back(x):
    """A change of `distance + share · PUSH` outlasts that share of the draws."""
    return x + PUSH * torch.rand(len(x), 1) * WEIGHT


def points_at(distances):
    return distances[:, None] * WEIGHT


def on_plane(job, distances, **options):
    labels = torch.zeros(len(distances), dtype=torch.long)
    return job(plane, points_at(distances), labels, bounds=None, norm="l2", **options)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_draw_is_pillows_own_file(channels):
    x = photos(1, 21, channels=channels)
    drawn = Processing.parse("jpeg:60").draw(x, [0.3], (0, 1))
    assert torch.equal(drawn.value[0], through_jpeg(x[0], 60))
    assert drawn.pull(x).shape == x.shape
    in_levels = Processing.parse("JPG: 40-80").draw(255 * x, [0.5], (0, 255))
    assert torch.allclose(in_levels.value / 255, drawn.value)


@pytest.mark.parametrize("name", KINDS)
def test_a_pull_predicts_what_the_real_treatment_lets_through(name):
    x, processing = photos(1, 64), Processing.parse(name)
    change = (255 * 0.4 * (photos(1, 64, seed=1) - 0.5)).round() / 255

    def drawn(image):
        random.seed(0)
        return processing.draw(image, [0.9], (0, 1))

    effect = drawn(x + change).value - drawn(x).value
    assert not torch.equal(drawn(x).value, x)
    predicted = (drawn(x).pull(effect) * change).sum()
    assert predicted / effect.square().sum() == pytest.approx(1, abs=0.25)


def test_no_budget_goes_to_detail_that_jpeg_rounds_away():
    grey, stripes = torch.full((1, 3, 16, 16), 128 / 255), (torch.arange(16) % 2 * 2.0 - 1) / 255
    processing = Processing.parse("jpeg:50")
    assert torch.equal(processing.draw(grey + stripes, [0], (0, 1)).value, grey)
    pulled = processing.draw(grey, [0], (0, 1)).pull(stripes.expand_as(grey))
    assert pulled.norm() < 0.02 * stripes.expand_as(grey).norm()


def test_survival_is_the_share_of_the_draws_and_a_success_reaches_the_floor():
    def step(model, x, labels):
        return x - (0.1 + PUSH) * WEIGHT

    shares = torch.tensor([1.0, 0.9, 0.65, 0.35, 0.1])
    options = {"method": step, "survive": [pushed_back, "draws:400"]}
    result = on_plane(yoao.attack, 0.099 + PUSH * (1 - shares), **options)
    assert torch.allclose(result.survival, shares, atol=0.06)
    assert result.status == ["fooled"] * 2 + ["not_fooled"] * 3
    options["survive"] = [pushed_back, "draws:100,floor:0.5"]
    assert on_plane(yoao.attack, 0.099 + PUSH * (1 - shares), **options).success.sum() == 3


@pytest.mark.parametrize("method", ["once", "tight", "deepfool"])
@pytest.mark.parametrize("floor", [0.5, 0.8])
def test_the_least_change_that_lasts_is_found(method, floor):
    distances = torch.linspace(0.05, 1, 12)
    survive = [pushed_back, f"floor:{floor}"]
    result = on_plane(yoao.attack, distances, method=method, survive=survive)
    true = ((result.distance - distances) / PUSH).clamp(max=1)
    assert result.success.all() and (true > floor).float().mean() > 0.9
    assert (result.distance / (distances + floor * PUSH)).median() < 1.25
    assert result.survival.mean() == pytest.approx(float(true.mean()), abs=0.06)


def test_examples_outlast_a_pipeline_that_plain_ones_do_not():
    torch.manual_seed(0)
    model, x = toys.linear(shape=(3, 32, 32)), photos()
    labels, draw = toys.classes(model, x), random.Random(0)

    def still_fool(examples):
        pipelines = [(draw.randint(50, 95), draw.uniform(0.7, 1.15)) for _ in range(8)]
        seen = [torch.stack([through_jpeg(one, *how) for one in examples]) for how in pipelines]
        return float(torch.stack([toys.classes(model, s) != labels for s in seen]).float().mean())

    states = random.getstate(), torch.get_rng_state()
    result = yoao.attack(model, x, labels, norm="linf", eps=6 / 255, survive=SURVIVE)
    assert states[0] == random.getstate() and torch.equal(states[1], torch.get_rng_state())
    assert still_fool(yoao.attack(model, x, labels).adversarial) < 0.5
    assert (rate := still_fool(result.adversarial)) > 0.9
    assert result.survival.mean() == pytest.approx(rate, abs=0.05)
    assert (result.adversarial - x).abs().max() < 6.001 / 255 and result.backwards.max() <= 20
    assert torch.equal((255 * result.adversarial).round() / 255, result.adversarial)


@pytest.mark.parametrize(
    ("method", "norm"),
    [
        (name, norm)
        for name, norm in toys.METHODS_AND_NORMS
        if METHODS[name].needs == "gradients" and not METHODS[name].transfers
    ],
)
def test_every_gradient_method_goes_through_the_processing(method, norm):
    """Only the second channel reaches the model after it, and there the weights are small."""
    weights = torch.tensor([1.0, 0.3])[:, None, None].expand(2, 4, 4)

    def model(x):
        lead = ((x - 0.5) * weights).sum((1, 2, 3)) + 0.2
        return torch.stack([lead, 0 * lead], 1)

    def second_only(x):
        return torch.stack([0 * x[:, 0] + 0.5, x[:, 1]], 1)

    x = torch.full((2, 2, 4, 4), 0.5)
    steps = {"steps": 20} if method.startswith("apgd") else {}
    result = toys.attack(method, norm, model, x, survive=[second_only, "draws:2"], **steps)
    if method not in ("yoao", "yoao-released", "ffgsm"):  # Their one step may fall short.
        assert result.success.all()
    lasts = toys.classes(model, second_only(result.adversarial)) == 1
    assert torch.equal(result.survival == 1, lasts) and not (result.success & ~lasts).any()


def test_an_example_also_works_as_it_is():
    model, x = toys.linear(), toys.images(8, grid=True)
    labels = toys.classes(model, x)
    for options in {}, {"norm": "linf", "eps": 0.1}:
        result = yoao.attack(model, x, labels, survive=v2.RandomHorizontalFlip(1), **options)
        assert result.success.all()
        for seen in result.adversarial, result.adversarial.flip(3):
            assert (toys.classes(model, seen) != labels).all()


def test_a_function_may_leave_torch_and_change_the_size():
    model, x = toys.linear(shape=(3, 32, 32)), photos(4)

    def thumbnail(batch):
        return pil_to_tensor(to_pil_image(batch[0]).resize((24, 24)))[None] / 255

    assert yoao.attack(model, x, norm="linf", eps=0.05, survive=thumbnail).success.all()

    def mirrored(batch):
        return np.ascontiguousarray(batch.numpy()[..., ::-1])

    with pytest.warns(yoao.AttackWarning, match="blind to it"):
        report = yoao.evaluate(toys.linear(), toys.images(8), eps=0.02, survive=mirrored)
    assert not report.reliable


def test_an_evaluation_counts_the_inputs_that_no_lasting_example_breaks():
    distances, budgets = torch.tensor([0.05, 0.1, 0.55, 0.6, 0.95, 1.0, 1.2, 1.5]), [0.5, 1.01]
    report = on_plane(yoao.evaluate, distances, eps=budgets, survive=[pushed_back, "draws:60"])
    exact = {eps: float((distances + PUSH / 2 > eps).float().mean()) for eps in budgets}
    assert report.budgets == exact != on_plane(yoao.evaluate, distances, eps=budgets).budgets
    assert "survive pushed_back,floor:0.5" in report.verdict
    assert (report.result.survival[:4] >= 0.5).all() and report.result.survival[4:].isnan().all()
    with pytest.raises(yoao.InputError, match="Nothing was searched"):
        report.accuracy_at(0.3)
    curve = on_plane(yoao.evaluate, distances, survive=pushed_back)
    assert 0.9 < curve.median_distance / (distances.quantile(0.5) + PUSH / 2) < 1.25


def test_a_model_without_gradients_is_attacked_through_a_substitute_and_not_evaluated():
    model, x = toys.linear(shape=(3, 32, 32)), photos(4)
    options = {"norm": "linf", "eps": 0.05, "survive": SURVIVE, "substitute": model}

    def service(batch):
        return model(batch).detach().numpy()

    assert yoao.attack(service, x, **options).success.all()
    with pytest.raises(yoao.InputError, match="needs the model's gradients"):
        yoao.evaluate(service, x, **options)


class Blob(nn.Module):
    """Finds the bright blob wherever it is, as surely as it is bright."""

    def forward(self, images):
        return [self.detect(image) for image in images]

    def detect(self, image):
        y, x = (image.detach()[0] > 0.3).nonzero().T.float()
        box = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1])[None]
        score = (20 * (image[image > 0.3].mean() - 0.5)).sigmoid()[None]
        return {"boxes": box, "labels": torch.zeros(1, dtype=torch.long), "scores": score}


def test_a_box_that_only_moved_with_the_picture_is_not_lost():
    image = torch.zeros(1, 96, 96)
    image[:, 22:32, 64:74] = 170 / 255
    moving = "rotate:15-20,crop:0.9-1,perspective:0.1"
    weak, strong = (
        yoao.detect(Blob(), [image], eps=eps, steps=4, survive=moving) for eps in (2 / 255, 0.25)
    )
    assert (weak.survival, strong.survival, strong.status) == (0, 1, ["fooled"])


def test_objects_stay_hidden_after_compression(tmp_path):
    model, images = detectors.Quarters(), [detectors.scene({0: 1, 3: 2}, 32, 48)]
    found = yoao.detect(model, images, goal="vanish", survive="jpeg:60-90,noise", out=tmp_path)
    assert found.success.all() and yoao.load_run(tmp_path).survival >= 0.8
    assert not detectors.seen(model, through_jpeg(found.adversarial[0], 75))


def test_other_tasks_survive_too():
    model, x = toys.linear(2, (3, 32, 32)), photos(4)
    result = yoao.attack(model, x, task=Regression(tolerance=0.2), survive="jpeg:70")
    seen = torch.stack([through_jpeg(image, 70) for image in result.adversarial])
    assert result.success.all() and ((model(seen) - model(x)).abs().amax(1) > 0.2).all()
    with pytest.raises(yoao.InputError, match="away from their labels"):
        yoao.attack(nn.Conv2d(3, 2, 1), x, task=Segmentation(), survive="rotate")


def test_the_command_stores_survival_and_binds_the_run_to_it(command):
    Path("own.py").write_text("def dim(x):\n    return 0.95 * x\n")
    options = "--norm", "linf", "--eps", "0.1", "--survive"
    status, printed = command(*options, "jpeg:90,own.py:dim")
    assert status == 0 and "jpeg:90,dim,floor:0.8,draws:16" in printed
    shares = [float(row["survival"]) for row in rows() if row["status"] == "fooled"]
    assert summary()["survival"] == pytest.approx(np.mean(shares)) and min(shares) >= 0.8
    result = yoao.load_run("run")
    assert result.survival[result.success].tolist() == shares and result.survival[:3].isnan().all()
    assert result[result.success].to_pandas()["survival"].tolist() == shares
    assert command(*options, "jpeg:90,own.py:dim")[0] == 0
    assert "survive was" in command(*options, "jpeg:80,own.py:dim")[1]
    Path("own.py").write_text("def dim(x):\n    return 0.5 * x + 0\n")
    assert "function in survive is not the same" in command(*options, "jpeg:90,own.py:dim")[1]
    status, printed = command(*options, "jpeg:90", "--limit", "8", name="evaluate", out="robust")
    assert status == 0 and all(row["image"][-3:] in ("", "png") for row in rows("robust"))


def test_a_report_says_how_many_examples_outlast_common_treatments(tmp_path):
    model, x, passes = toys.linear(shape=(3, 32, 32)), photos(8), []
    model.register_forward_hook(lambda module, inputs, output: passes.append(len(output)))
    held = yoao.attack(model, x)
    assert sum(passes) == held.forwards.sum() and held.survival is None
    assert "not measured" in held._repr_html_()
    result = yoao.attack(model, x, out=tmp_path)
    seen = torch.stack([through_jpeg(image, 75) for image in result.adversarial])
    count = int((toys.classes(model, seen) != result.label).sum())
    sample = json.loads((tmp_path / "summary.json").read_text())["outlasting"]
    assert (sample["size"], sample["outlast"]["JPEG at quality 75"]) == (8, count)
    page = (tmp_path / "report.html").read_text()
    assert f"{count} of 8" in page and "survive" in page
    assert torch.equal(result.forwards, held.forwards)


def test_the_reports_sample_is_bounded_and_asks_nothing_of_a_queried_model(tmp_path, monkeypatch):
    monkeypatch.setattr(outlasting, "MOST", 10)
    yoao.attack(toys.linear(), toys.images(300, grid=True), method="fgsm", out=tmp_path / "a")
    assert summary(tmp_path / "a")["outlasting"]["size"] == 10
    options = {"method": "square", "eps": 0.1, "queries": 30, "out": tmp_path / "b"}
    assert yoao.attack(toys.linear(), toys.images(4, grid=True), **options).success.any()
    assert "outlasting" not in summary(tmp_path / "b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"survive": "gif"}, "no treatment 'gif'"),
        ({"survive": ""}, "names no treatment"),
        ({"survive": True}, "must be text"),
        ({"survive": "jpeg:95-50"}, "rising range"),
        ({"survive": "resize:224"}, "a factor on each side"),
        ({"survive": "noise:4"}, "4/255"),
        ({"survive": "jpeg:50,jpeg:90"}, "twice"),
        ({"survive": "jpeg,floor:80"}, "floor is a share"),
        ({"survive": "jpeg", "bounds": None}, "needs images"),
        ({"survive": abs, "bounds": (torch.zeros(3, 8, 8), torch.ones(3, 8, 8))}, "of their own"),
        ({"survive": "jpeg", "method": "square"}, "needs gradients"),
        ({"survive": "jpeg", "queries": 50}, "cannot keep to a cap"),
        ({"survive": lambda x: x.no_such_step()}, "function in survive fails"),
        ({"survive": lambda x: (255 * x).byte()}, "in the same units"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(yoao.InputError, match=message):
        yoao.attack(toys.linear(), toys.images(2), **options)
