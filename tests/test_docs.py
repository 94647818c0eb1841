"""The manual's examples, run as written. Small stand-ins replace whatever would be downloaded."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from torch import nn
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import detectors
import service
import task_files
import toys
import yoao
from yoao.attacks import METHODS
from yoao.cli.app import app
from yoao.core.preprocessing import Preprocessing
from yoao.data import named
from yoao.models import load
from yoao.models.pretrained import Pretrained

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore::yoao.AttackWarning")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    text = "\n".join(blocks(page, "sh")).replace("\\\n", "")
    text += "\n" + "\n".join(" ".join(block.split()) for block in blocks(page, "yaml"))
    found = re.findall(r"\byoao ((?:[a-z]+) .*?)(?: > .*)?$", re.sub(r" # .*", "", text), re.M)
    return [shlex.split(line) for line in found]


def hub_classifier(name, weights, purpose=None):
    resize = Preprocessing((3, 8, 8), lambda picture: pil_to_tensor(picture.resize((8, 8))), "")
    names = ["tench", "goldfish", "cat", "dog", "bird"]
    return Pretrained(toys.linear(), ([0.0] * 3, [1.0] * 3), resize, names)


def hub_detector(name, weights, purpose=None):
    model = detectors.of_family("FCOS")
    model.class_names = ["nothing", "person", "cat", "dog"]
    return model


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """The files and variables that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    model, images = toys.linear(), toys.images(12, grid=True)
    labels, pixels = toys.classes(model, images), (255 * images).round().byte()
    for name in "net", "other":
        Path(f"{name}.py").write_text("from toys import linear as build")
    for name in "train", "test":
        np.savez(name, images=pixels, labels=labels)
    for row, (image, label) in enumerate(zip(pixels, labels.tolist(), strict=True)):
        for folder in "photos", "nips2017", f"flowers/{label}", f"test/{label}":
            Path(folder).mkdir(parents=True, exist_ok=True)
            to_pil_image(image).save(f"{folder}/{row}.png")
    Image.open("photos/0.png").save("cat.jpg")
    Path("truth.csv").write_text("pic,kind\n" + "\n".join(f"{n}.png,1" for n in range(12)))
    Path("nips2017/images.csv").write_text("id,label\n" + "\n".join(f"{n},1" for n in range(12)))
    task_files.write(model(images))
    layers = {"segmenter": "Conv2d(3, 4, 1)", "encoder": "Flatten(), Linear(192, 16)"}
    for name, body in layers.items():
        Path(f"{name}.py").write_text(f"from torch.nn import *\nbuild = Sequential({body})")
    shutil.copytree("photos", "scenes/images")
    Path("scenes/masks").mkdir()
    for row, image in enumerate(pixels):
        to_pil_image(image[0] // 64).save(f"scenes/masks/{row}.png")
    Path("pairs.csv").write_text("photos/0.png,cat.jpg,1\nphotos/1.png,photos/2.png,0")
    Path("coco").mkdir()
    truth = [{"boxes": torch.tensor([[1.0, 1, 6, 6]]), "labels": torch.tensor([0])}] * 4
    detectors.write_coco("coco/images", images[:4], truth, [(1, "person")])
    Path("coco/images.json").rename("coco/annotations.json")
    monkeypatch.setattr(
        named, "read_named", lambda _, train: (pixels.numpy() + train, labels.numpy())
    )
    hubs = {"timm": hub_classifier, "hf": hub_detector, "torchvision": hub_detector}
    monkeypatch.setattr(load, "HUBS", hubs)
    head = nn.Linear(192, 2)
    return {
        "yoao": yoao, "model": model, "images": images, "labels": labels, "other_images": images,
        "loader": [(images, labels)], "optimizer": torch.optim.SGD(model.parameters(), 0.01),
        "network": lambda image: (torch.tensor([[0.0, 0, 8, 8]]), head(image.flatten())[None] + 1),
    }  # fmt: skip


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p)], ids=lambda page: page.name)
def test_the_commands_run(page, workplace):
    if "net.onnx" in page.read_text():
        service.export(workplace["model"], workplace["images"])
    for words in commands(page):
        # These need a cluster, CI or hours, so only their options are checked.
        if re.search("/shared/|--fail-under|zoo.py|^reproduce|--workers", " ".join(words)):
            typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
            continue
        for folder in words[1:] * (words[0] == "report"):
            shutil.copytree("runs/robust", folder)
        assert app(words, standalone_mode=False) == 0, words


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.real] * (page.name == "moving.md"))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_the_python_runs(page, workplace, monkeypatch):
    for block in blocks(page, "python"):
        names = workplace if page.name == "detectors.md" else dict(workplace)
        if "CLASSIFIER_URL" not in block:
            exec(block, names)
            continue
        with service.serving(workplace["model"], monkeypatch) as answered:
            exec(block, names)
        assert names["result"].success.all() and names["result"].forwards.sum() == len(answered)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_method_and_option_is_described():
    text = (ROOT / "docs/methods.md").read_text() + (ROOT / "docs/baselines.md").read_text()
    for name, method in METHODS.items():
        rows = "".join(line for line in text.splitlines() if line.startswith(f"| `{name}` |"))
        assert rows and all(f"`{option}" in rows for option in method.options.keys() - {"steps"})


def test_a_new_attack_takes_one_file_and_one_line(workplace):
    shutil.copytree(ROOT / "src/yoao", "yoao")
    (source,) = blocks(ROOT / "docs/architecture.md", "python")
    Path("yoao/attacks/signs.py").write_text(source)
    table = Path("yoao/attacks/__init__.py")
    table.write_text(table.read_text().replace("FILES = [", 'FILES = [\n    "signs",'))
    compare = "compare --model net.py:build --data test.npz --out run --methods signs"
    grid = "pytest", ROOT / "tests/test_every_method.py", "-k", "signs", "-p", "no:cacheprovider"
    for words in ("yoao", *compare.split(), "--option", "signs.stride=1"), grid:
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        subprocess.run([sys.executable, "-m", *words], check=True, env=environment)
    assert "signs," in Path("run/compare.csv").read_text()
