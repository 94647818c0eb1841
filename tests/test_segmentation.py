"""Segmentation, against closed forms and against plain counts on the model's own maps."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import runs
import toys
import yoao
from yoao.cli.app import app
from yoao.core.preprocessing import Preprocessing
from yoao.tasks import Segmentation

pytestmark = pytest.mark.filterwarnings("ignore::yoao.AttackWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_pixel(classes=3):
    """Each pixel's logits are linear in its own colour, and centred on mid-grey."""
    torch.manual_seed(0)
    layer = nn.Conv2d(3, classes, 1)
    layer.bias.data = -0.5 * layer.weight.data.sum((1, 2, 3))
    return layer.eval().requires_grad_(False)


def pixel_distances(model, images, norm):
    """How far each pixel has to move on its own."""
    logits, weight = model(images), model.weight[..., 0, 0]
    top, maps = logits.max(1)
    slopes = (weight[maps][..., None, :] - weight).norm(toys.DUALS[norm], dim=-1)
    return (
        ((top[..., None] - logits.movedim(1, 3)) / slopes).nan_to_num(math.inf).amin(3).flatten(1)
    )


def counted(found, maps):
    valid = maps != 255
    ious = [
        ((found == c) & (maps == c)).sum() / (valid & ((found == c) | (maps == c))).sum()
        for c in maps[valid].unique()
    ]
    accuracy = (found == maps)[valid].float().mean()
    return {"pixel_accuracy": float(accuracy), "miou": float(torch.stack(ious).mean())}


def noisy_maps(model, images):
    maps = toys.classes(model, images)
    maps[:, 0], maps[:, 1] = 255, 0
    return maps


@pytest.mark.parametrize("share", [0.5, 0.99])
@pytest.mark.parametrize(("norm", "slack"), [("linf", 1.05), ("l2", 1.1)])
def test_tight_is_near_the_closed_form(norm, slack, share):
    model, images = by_pixel(), toys.images(6)
    result = yoao.attack(model, images, task=Segmentation(share), norm=norm, bounds=None)
    nearest = pixel_distances(model, images, norm).sort().values[:, : math.ceil(64 * share)]
    ratios = result.distance / nearest.norm(toys.ORDERS[norm], dim=1)
    assert result.success.all() and ratios.min() > 0.999 and ratios.median() < slack


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
def test_a_success_has_its_share_of_the_pixels_that_count(norm):
    model, images = by_pixel(), toys.images(4, grid=True)
    maps = noisy_maps(model, images)
    result = yoao.attack(model, images, maps, task=Segmentation(0.75), norm=norm, steps=40)
    wrong = (toys.classes(model, result.adversarial) != maps)[:, 1:].flatten(1).sum(1)
    assert result.success.all() and (wrong >= 42).all() and (wrong < 56).any()
    assert_close(result.adversarial, (255 * result.adversarial).round() / 255, rtol=0, atol=0)


def test_evaluate_leaves_nearly_only_the_pixels_that_are_out_of_reach():
    model, images = by_pixel(), toys.images(8)
    maps = toys.classes(model, images)
    evaluation = yoao.evaluate(model, images, maps, eps=[0.02, 0.05])  # The maps show the task.
    least = (pixel_distances(model, images, "linf") > 0.05).float().mean()
    assert least > 0.2 and least <= evaluation.robust_accuracy < least + 0.01
    found = toys.classes(model, evaluation.result.adversarial)
    assert evaluation.metrics == pytest.approx(counted(found, maps))


def test_the_figures_leave_ignored_pixels_out():
    model, images = by_pixel(), toys.images(5)
    maps = noisy_maps(model, images)
    maps[4] = 255
    result = yoao.attack(model, images, maps, task=Segmentation(), eps=0.03)
    assert result.clean_metrics == pytest.approx(counted(toys.classes(model, images), maps))
    assert result.metrics == pytest.approx(counted(toys.classes(model, result.adversarial), maps))
    assert result.status[4] == "no_objects" and result.adversarial[4].equal(images[4])
    other = yoao.attack(
        model, images, maps.where(maps != 255, 9), task=Segmentation(ignore=9), eps=0.03
    )
    assert other.metrics == result.metrics


@pytest.mark.parametrize("budget", [None, 0.5])
def test_targets_are_a_class_or_a_region(budget):
    model, images = by_pixel(), toys.images(3)
    options = {"task": Segmentation(1), "norm": "linf", "eps": budget}
    whole = yoao.attack(model, images, targets=2, **options)
    assert whole.success.all() and (toys.classes(model, whole.adversarial) == 2).all()
    region = torch.full((8, 8), 255).index_fill(0, torch.tensor([2, 3]), 1)
    part = yoao.attack(model, images, targets=region, **options)
    assert part.metrics["target_rate"] == 1
    assert (toys.classes(model, part.adversarial)[:, 2:4] == 1).all()
    by_text = yoao.attack(model, images, targets="2", **options)
    assert by_text.adversarial.equal(whole.adversarial)
    assert part.adversarial[:, :, 4:].equal(images[:, :, 4:])


FORMS = {
    "torchvision": lambda z: {"out": z, "aux": -z},
    "tuple": lambda z: (z, -z),
    "channels last": lambda z: z.movedim(1, 3),
    "steep softmax": lambda z: (2000 * z).softmax(1),
    "one logit": lambda z: z[:, 1] - z[:, 0],
    "steep sigmoid": lambda z: (2000 * (z[:, 1:] - z[:, :1])).sigmoid(),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_output_gives_the_same_figures(form):
    model, images = by_pixel(2), toys.images(3)
    options = {"task": Segmentation(), "eps": 0.05, "steps": 5}
    plain = yoao.attack(model, images, **options).metrics
    assert 0.1 < plain["pixel_accuracy"] < 0.9
    found = yoao.attack(lambda x: FORMS[form](model(x)), images, **options).metrics
    assert found == pytest.approx(plain, abs=0.01)


def test_small_maps_are_interpolated():
    model, images = nn.Sequential(nn.AvgPool2d(2), by_pixel()), toys.images(3)
    maps = toys.classes(by_pixel(), images)
    result = yoao.attack(model, images, maps, eps=0.02, steps=3)
    found = F.interpolate(model(result.adversarial), 8, mode="bilinear").argmax(1)
    assert result.metrics == pytest.approx(counted(found, maps))


@pytest.mark.parametrize(
    ("model", "maps", "message"),
    [
        (by_pixel(), torch.full((2, 8, 8), 3), "has 3 classes"),
        (by_pixel(), torch.zeros(2, 4, 4), "each of its pixels"),
        (by_pixel(), torch.zeros(2), "are maps"),
        (by_pixel(), torch.full((2, 8, 8), 1 / 255), "ToTensor"),
        (by_pixel(2), 255 * torch.eye(8).expand(2, 8, 8), "only 0 and 255"),
        (toys.linear(), torch.zeros(2, 8, 8), "to segment"),
    ],
)
def test_what_does_not_fit_is_refused(model, maps, message):
    with pytest.raises(yoao.InputError, match=message):
        yoao.attack(model, toys.images(2), maps, task=Segmentation(), eps=0.01)


def save(images, maps, ending=""):
    for folder in "data/images", "data/masks":
        Path(folder).mkdir(parents=True)
    for row, (image, classes) in enumerate(zip(images, maps, strict=True)):
        to_pil_image((255 * image).round().byte()).save(f"data/images/{row}.png")
        picture = Image.fromarray(classes.byte().numpy())
        picture.putpalette([(37 * value) % 256 for value in range(768)])
        picture.save(f"data/masks/{row}{ending}.png")


def test_the_command_saves_the_images_that_its_figures_are_of():
    model, images = by_pixel(), toys.images(4, grid=True)
    save(images, maps := noisy_maps(model, images), "_mask")
    words = (
        f"attack --model {__file__}:by_pixel --data data --task segmentation --eps 8/255 --out run"
    )
    assert app(words.split(), standalone_mode=False) == 0
    saved = torch.stack([pil_to_tensor(Image.open(f"run/{row['image']}")) for row in runs.rows()])
    assert runs.summary()["metrics"] == pytest.approx(
        counted(toys.classes(model, saved / 255), maps)
    )
    assert "Attacked map" in Path("run/report.html").read_text()
    Image.new("L", (8, 8)).save("data/masks/0_mask.png")
    with pytest.raises(yoao.InputError, match="data"):  # Other maps make another run.
        data = yoao.load_data("data", model, task=Segmentation())
        yoao.attack(model, data, eps=8 / 255, out="run")


@pytest.mark.parametrize("way", ["size", "crop", "squash"])
def test_a_map_follows_its_image_through_the_resize(way):
    maps = F.interpolate(torch.arange(35.0).view(1, 1, 5, 7) % 3, (150, 210))[0]
    save(F.one_hot(maps.long()).movedim(3, 1), maps)
    model = by_pixel()
    steps = {
        "crop": [transforms.Resize(90), transforms.CenterCrop(64)],
        "squash": [transforms.Resize((64, 64))],
    }
    if way in steps:
        resize = transforms.Compose([*steps[way], pil_to_tensor])
        model.preprocessing = Preprocessing((3, 64, 64), resize, "")
    size = 64 if way == "size" else None
    image, classes = yoao.load_data("data", model, size=size, task=Segmentation())[0]
    pure = image.amax(0) > 0.7
    assert pure.float().mean() > 0.85 and (image.argmax(0) == classes)[pure].all()


def test_black_and_white_maps_are_two_classes_and_colours_are_refused():
    save(toys.images(2), 255 * (diagonal := torch.eye(8).long()).expand(2, 8, 8))
    read = {"labels": "data/masks", "task": Segmentation()}
    assert yoao.load_data("data/images", **read)[1][1].equal(diagonal)
    Image.new("RGB", (8, 8), "red").save("data/masks/0.png")
    with pytest.raises(yoao.InputError, match="as colours"):
        yoao.load_data("data/images", **read)
    Image.new("L", (9, 8)).save("data/masks/0.png")
    with pytest.raises(yoao.InputError, match="one size"):
        yoao.load_data("data/images", **read, size=4)
    Path("data/masks/0.png").unlink()
    with pytest.raises(yoao.InputError, match=r"no map for 0\.png"):
        yoao.load_data("data/images", **read)


@pytest.mark.parametrize(
    ("names", "classes", "ground", "couch", "cat"),
    [
        (["background", "cat", "sofa"], 3, 0, 2, 1),
        (["cat", "tree"], 2, 255, 255, 0),
        (None, 3, 0, 2, 1),
        (None, 8, 0, 7, 3),
    ],
)
def test_cocos_outlines_become_the_models_classes(names, classes, ground, couch, cat):
    save(toys.images(1), torch.zeros(1, 8, 8))
    shapes = [
        (3, 0, [[2, 2, 4, 2, 4, 4, 2, 4]]),
        (7, 0, [[1, 1, 6, 1, 6, 6, 1, 6]]),
        (3, 1, {"size": [8, 8], "counts": [56, 8]}),
    ]
    content = {
        "images": [{"id": 1, "file_name": "0.png", "height": 8, "width": 8}],
        "categories": [{"id": 3, "name": "cat"}, {"id": 7, "name": "couch"}],
        "annotations": [
            {"image_id": 1, "category_id": key, "iscrowd": crowd, "segmentation": drawn}
            | {"bbox": [n, 1, 3, 3]}
            for n, (key, crowd, drawn) in enumerate(shapes)
        ],
    }  # fmt: skip
    Path("coco.json").write_text(json.dumps(content))
    model, expected = by_pixel(classes), np.full((8, 8), ground)
    model.class_names = names
    expected[1:6, 1:6], expected[2:4, 2:4], expected[:, 7] = couch, cat, 255
    _, found = yoao.load_data("data/images", model, labels="coco.json", task=Segmentation())[0]
    assert found.tolist() == expected.tolist()
