"""python write.py FOLDER: the installed yoao writes a run of each command, and a cache.

Run it in this folder, once for each release that changes a stored format, and never edit what it
wrote. `1/` is by commit 36600fc. Reports are left out, since they are made from the rest.
"""

import errno
import json
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import matplotlib
import nets
import numpy as np
import torch
from PIL import Image
from yoao.reproduction import models
from yoao.runner import Runner

import yoao
from yoao.cli import reproduce
from yoao.cli.app import main
from yoao.training.loop import Schedule


def run(words, out):
    sys.argv = ["yoao", *words.split(), "--out", str(out)]
    with suppress(SystemExit):
        main()


def write_data():
    random = np.random.default_rng(0)
    for name, count in ("set", 6), ("training", 48):
        images = random.integers(64, 192, (count, 4, 4, 3), np.uint8)
        labels = nets.classifier()(torch.tensor(images).permute(0, 3, 1, 2) / 255).argmax(1)
        np.savez_compressed(name, images=images, labels=labels)
    Path("scenes").mkdir()
    names = [{"id": label, "name": name} for label, name in enumerate(nets.Halves.class_names)]
    coco = {"images": [], "annotations": [], "categories": names}
    for number in range(3):
        image, left = np.full((4, 8, 3), 107, np.uint8), 4 * (number % 2)
        image[:, left : left + 4, number] = 147
        Image.fromarray(image).save(f"scenes/{number}.png")
        coco["images"].append({"id": number, "file_name": f"{number}.png", "width": 8, "height": 4})
        box = {"bbox": [left, 0, 4, 4], "area": 16, "iscrowd": 0}
        coco["annotations"].append(
            {"id": number + 1, "image_id": number, "category_id": number} | box
        )
    Path("scenes.json").write_text(json.dumps(coco) + "\n")


def full_disk_after_one_piece():
    rename, stored = Path.replace, []

    def until_full(draft, path):
        if stored:
            raise OSError(errno.ENOSPC, "No space left on device")
        if path.parent.name == "pools" or path.name == "checkpoint.safetensors":
            stored.append(path)
        return rename(draft, path)

    return patch.object(Path, "replace", until_full)


def write_reproduction(out):
    """On noise, with tiny models and thumbnails for figures."""
    for name in "RESNET", "VGG", "LENET":
        setattr(
            models, name, replace(getattr(models, name), width=8, schedule=Schedule(16, 8, 1e-3))
        )
    reproduce.QUICK_COUNT, reproduce.IMAGENET_MODEL = 3, "none"
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for name, shape in {"cifar10": (32, 32, 3), "mnist": (28, 28, 1)}.items():
            Path(name).mkdir()
            for split in "test", "train":
                images = random.integers(0, 256, (40, *shape), np.uint8)
                np.savez(f"{name}/{split}.npz", images=images, labels=np.arange(40) % 10)
        with matplotlib.rc_context({"savefig.dpi": 20}):
            run("reproduce --quick --data . --cache models", "reproduce")
        shutil.move("reproduce", out)


folder = Path(sys.argv[1])
if not Path("set.npz").exists():
    write_data()
usual = Runner.pool_size
with patch.object(Runner, "pool_size", lambda runner, entries: min(usual(runner, entries), 3)):
    for name, words in json.loads(Path("commands.json").read_text()).items():
        run(words, folder / name)
        with full_disk_after_one_piece():
            run(words, folder / f"{name}-stopped")
inputs = torch.tensor(np.load("set.npz")["images"]).permute(0, 3, 1, 2) / 255
with patch("yoao.store.cache.SECONDS_PER_ENTRY", 0):
    for model in nets.classifier(), nets.Slow():
        yoao.attack(model, inputs, cache=folder / "cache")
write_reproduction(folder.resolve())
for path in *folder.rglob("report.html"), *folder.rglob(".lock"):
    path.unlink()
