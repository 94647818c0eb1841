"""Patches: where they lie, that they work on held-out images, and their files."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import detectors
import yoao
from yoao.cli.app import app
from yoao.data.patches import AREAS, applied
from yoao.runs import universal as job
from yoao.training.patch import PatchFitter

SPEC = f"{__file__}:Brightest"


class Brightest(nn.Module):
    """The class is the colour with the highest mean, so a pure patch of 20% turns any of these."""

    def forward(self, x):
        return 50 * x.mean((2, 3))


def images(count=30, side=20, seed=0):
    generator = torch.Generator().manual_seed(seed)
    levels = torch.randint(100, 140, (count, 3, side, side), generator=generator)
    levels[torch.arange(count), torch.arange(count) % 2] += 10
    return levels / 255


def scenes(count=6):
    return [detectors.scene({n % 4: n % 3, (n + 1) % 4: 0}, 32 + 2 * n, 40) for n in range(count)]


def fit(model=None, data=None, **options):
    options = {"patch": 0.2, "targets": 2, "epochs": 4} | options
    return yoao.universal(model or Brightest(), images() if data is None else data, **options)


def test_a_patch_covers_its_share_wholly_inside_the_image_at_many_places_and_angles():
    x = torch.zeros(200, 1, 60, 90)
    covered = applied(x, torch.ones(1, 12, 12), 0.1, (0, 1), 256, None, 0)[:, 0] > 0
    shares = covered.float().mean((1, 2)) / 0.1
    assert AREAS[0] - 0.07 < shares.min() < 0.9 and 1.1 < shares.max() < AREAS[1] + 0.07
    assert covered.any(0)[2:-2, 2:-2].float().mean() > 0.97
    # A square that is turned by t has a bounding box of 1 + sin 2t times its area.
    boxes = covered.any(1).sum(1) * covered.any(2).sum(1) / covered.sum((1, 2))
    assert boxes.min() < 1.05 and boxes.max() == pytest.approx(1 + math.sin(0.698), abs=0.12)


def test_the_best_patch_is_found_and_scored_beside_noise():
    fitted = fit()
    pure = torch.tensor([0.0, 0, 1])[:, None, None]
    assert (fitted.perturbation - pure).abs().mean() < 0.02
    assert (fitted.fooling_rate, fitted.noise_rate, fitted.count) == (1, 0, 6)
    others = images(8, 50, seed=1)
    patched = fitted.apply(others)
    assert (Brightest()(patched).argmax(1) == 2).all()
    assert torch.equal((255 * patched).round() / 255, patched)
    assert 0.16 < (patched != others).any(1).float().mean() < 0.24
    assert not torch.equal(patched, fitted.apply(others, seed=1))
    assert fitted.apply(others[0]).equal(patched[0]) and len(fitted.apply(list(others))) == 8


def test_the_rate_is_that_of_fresh_placings():
    test = images(300, seed=1)
    fitted = fit(patch=0.04, targets=None, test=test)
    changed = Brightest()(fitted.apply(test)).argmax(1) != Brightest()(test).argmax(1)
    assert fitted.noise_rate + 0.05 < fitted.fooling_rate < 0.9
    assert fitted.fooling_rate == pytest.approx(float(changed.float().mean()), abs=0.08)


@pytest.mark.parametrize("one_size", [False, True])
def test_windows_serve_only_a_model_that_takes_them(one_size):
    sides = []

    def model(x):
        assert x.shape[2] == 20 or not one_size
        sides.append(x.shape[2])
        return Brightest()(x)

    assert fit(model).fooling_rate == 1
    assert (sides.count(20) < len(sides) / 2) != one_size


def test_the_png_is_the_patch_and_can_be_scored_on_other_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in ("a", images()), ("b", images(5, 32, seed=1)):
        np.savez(f"{name}.npz", images=(255 * data).round().byte().permute(0, 2, 3, 1).numpy())
    shared = ["universal", "--model", SPEC, "--patch", "0.2", "--targets", "2"]
    app([*shared, "--data", "a.npz", "--epochs", "4", "--out", "one"], standalone_mode=False)
    fitted = yoao.load_run("one")
    assert torch.equal(pil_to_tensor(Image.open("one/perturbation.png")) / 255, fitted.perturbation)
    again = ["--data", "b.npz", "--perturbation", "one/perturbation.png", "--out", "two"]
    app([*shared, *again], standalone_mode=False)
    assert (yoao.load_run("two").fooling_rate, yoao.load_run("two").count) == (1, 5)
    saved = [pil_to_tensor(Image.open(file)) / 255 for file in tmp_path.glob("two/images/**/*.png")]
    assert len(saved) == 5 and (Brightest()(torch.stack(saved)).argmax(1) == 2).all()
    assert "a patch on 17% to 23% of the image" in (tmp_path / "two/report.html").read_text()
    assert app([*shared, *again, "--patch", "0.3"], standalone_mode=False) == 2  # another run


def test_a_stopped_fit_goes_on_to_the_same_patch(tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    whole, step, taken = fit(model, targets=None), PatchFitter.step, []

    def stopping(fitter, problem):
        taken.append(fitter.done)
        if len(taken) == 13:
            raise KeyboardInterrupt
        return step(fitter, problem)

    monkeypatch.setattr(job, "STEPS_BETWEEN_CHECKPOINTS", 5)
    monkeypatch.setattr(PatchFitter, "step", stopping)
    with pytest.raises(KeyboardInterrupt):
        fit(model, targets=None, out=tmp_path)
    assert torch.equal(fit(model, targets=None, out=tmp_path).perturbation, whole.perturbation)
    assert taken[13] == 10


def test_a_patch_makes_a_detectors_objects_vanish(tmp_path):
    model, test = detectors.Quarters(), scenes(9)[6:]
    options = {"goal": "vanish", "targets": None, "classes": "red", "epochs": 3, "test": test}
    fitted = fit(model, scenes(), **options, out=tmp_path)
    before = [detectors.seen(model, image) for image in test]
    assert fitted.count == sum(label == 0 for found in before for _, label in found)
    assert (fitted.fooling_rate, fitted.noise_rate) == (1, 0)
    after = [detectors.seen(model, image) for image in fitted.apply(test)]
    assert after == [{pair for pair in found if pair[1]} for found in before]
    assert json.loads((tmp_path / "summary.json").read_text())["vanished"] == fitted.count
    for alone in yoao.load_run(tmp_path), pickle.loads(pickle.dumps(fitted)):
        with pytest.raises(yoao.InputError, match="give each image's boxes"):
            alone.apply(test)
        changed = (alone.apply(test[0], [[0, 0, 20, 20]]) != test[0]).any(0)
        assert changed.sum() == changed[:20, :20].sum() == pytest.approx(80, abs=20)


def test_the_command_knows_a_detector(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number, image in enumerate(images(3, 48)):
        to_pil_image(image).save(photos / f"{number}.png")
    model = detectors.SPEC.replace("Quarters", "fcos")
    options = [
        "--patch",
        "0.3",
        "--epochs",
        "1",
        "--threshold",
        "0.3",
        "--out",
        str(tmp_path / "r"),
    ]
    app(["universal", "--model", model, "--data", str(photos), *options], standalone_mode=False)
    assert yoao.load_run(tmp_path / "r").count > 0
    assert "objects vanish" in (tmp_path / "r/report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patch": 10}, "share of the area"),
        ({"patch": torch.ones(3, 4, 4)}, "given as `perturbation`"),
        ({"eps": 0.1}, "leave out eps"),
        ({"classes": "red"}, "for a detector"),
        ({"data": torch.rand(9, 5)}, "needs images"),
        ({"perturbation": -torch.ones(3, 4, 4), "epochs": None}, "within bounds"),
        ({"perturbation": torch.ones(1, 4, 4), "epochs": None}, "has 1 channels"),
        ({"perturbation": "missing.png", "epochs": None}, "is not a patch"),
        ({"perturbation": "a.png", "patch": None, "epochs": None}, "give its share"),
        ({"model": detectors.Quarters(), "goal": "vanish"}, "leave out eps and targets"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(yoao.InputError, match=message):
        fit(**options)
