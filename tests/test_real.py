"""Published weights, real images and the peers."""

import csv
import json

import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import measure
import peers
import toys
import yoao
import zoo
from yoao.cli import commands
from yoao.cli.options import AttackOptions, DemoOptions

pytestmark = pytest.mark.real


@pytest.mark.parametrize(("build", "median"), [(zoo.resnet20, 0.165), (zoo.mnist_lenet, 1.85)])
def test_once_fools_every_saved_image_with_about_one_gradient(build, median):
    model, x, y = zoo.correctly_classified(build, 500)
    result = yoao.attack(model, x, y)
    score = measure.score(model, x, result.adversarial, y, "l2")
    assert score["saved"] == 1 and score["median"] <= median
    assert result.backwards.float().mean() <= 1.2


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("build", [zoo.resnet4b, zoo.mnist_lenet])
def test_deepfool_gives_the_images_of_foolbox(build, norm):
    model, x, y = zoo.correctly_classified(build, 40)
    theirs = peers.foolbox({"l2": "L2DeepFoolAttack", "linf": "LinfDeepFoolAttack"}[norm])(
        model, x, y
    )
    ours = yoao.attack(model, x, y, method="deepfool", norm=norm, levels=None, precision="full")
    apart = toys.size(ours.adversarial - theirs, "l2") / toys.size(theirs - x, "l2")
    # Rounding can tip a ReLU, or the last step's verdict, on a rare image.
    assert (apart < 0.01).float().mean() >= 0.85
    torch.testing.assert_close(ours.distance, toys.size(theirs - x, norm), rtol=0.03, atol=0)


@pytest.mark.parametrize(
    ("path", "reference"), [("cifar10/test.npz", zoo.cifar10), ("mnist", zoo.mnist)]
)
def test_data_sets_load_as_published(path, reference):
    data = yoao.load_data(zoo.data_root() / path)
    samples, (images, labels) = data.read(slice(9990, None)), reference(slice(9990, None))
    assert torch.equal(samples.inputs, images) and torch.equal(samples.labels, labels)


def test_imagenet_photos_from_the_command(tmp_path):
    spec = "timm:resnet18.tv_in1k"
    commands.attack(
        AttackOptions(model=spec, data=zoo.data_root() / "imagenet", out=tmp_path, limit=10)
    )
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    model, (images, labels) = zoo.resnet18(), zoo.imagenet(slice(None))
    # The folders are sorted by class, and each has one photo.
    chosen = torch.isin(labels, torch.tensor([int(row["label"]) for row in rows]))
    images, labels = images[chosen], labels[chosen]
    assert [int(row["label"]) for row in rows] == labels.tolist() and labels.max() > 800
    for row, right in zip(rows, toys.classes(model, images) == labels, strict=True):
        assert row["status"] == ("fooled" if right else "already_wrong")
        if right:
            saved = to_tensor(Image.open(tmp_path / row["image"]))
            assert toys.classes(model, saved[None]) == int(row["predicted"]) != int(row["label"])


def test_the_demo_never_overwrites_its_last_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "yoao-demo").mkdir()
    commands.demo(DemoOptions())
    assert json.loads((tmp_path / "yoao-demo-2/summary.json").read_text())["fooled"] == 3
    assert "SpaceX" in (tmp_path / "yoao-demo-2/report.html").read_text()


def test_superdeepfool_gives_the_distances_of_adv_lib():
    model, x, y = zoo.correctly_classified(zoo.resnet4b, 80)
    theirs = toys.size(peers.PEERS["adv-lib SuperDeepFool"](model, x, y) - x, "l2")
    ours = yoao.attack(model, x, y, method="superdeepfool", levels=None, precision="full")
    assert (ours.distance / theirs - 1).abs().median() < 0.005


@pytest.mark.parametrize(
    ("build", "peer", "options"),
    [
        (zoo.resnet4b, "DDN-100", {}),
        (zoo.resnet4b, "DDN-100, rounded", {"levels": 256}),
        (zoo.mnist_trades, "FMN-100", {}),
        (zoo.resnet4b, "FMN-100, Linf", {"norm": "linf", "steps": 20}),
        (zoo.resnet4b, "PDPGD-500, L1", {"norm": "l1", "steps": 50}),
        (zoo.resnet4b, "sigma-zero-1000", {"norm": "l0", "steps": 100}),
    ],
)
def test_tight_is_as_tight_as_a_peer_with_many_more_gradients(build, peer, options):
    model, x, y = zoo.correctly_classified(build, 60, start=1000)
    norm = options.get("norm", "l2")
    torch.manual_seed(0)
    theirs = measure.score(model, x, peers.PEERS[f"adv-lib {peer}"](model, x, y), y, norm)
    ours = yoao.attack(model, x, y, method="tight", **{"levels": None} | options)
    assert ours.success.all()
    assert (ours.distance / theirs["distances"]).clamp(min=0.5).mean() <= 1.01
