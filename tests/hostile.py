"""Small files, sound and damaged, and command lines that are drawn at random."""

import gzip
import io
import json
import random
import shutil
import struct
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers as hf
import typer.main
from PIL import Image
from safetensors.torch import save_file

import detectors
import toys
from yoao.attacks import METHODS
from yoao.cli import options
from yoao.cli.app import app
from yoao.losses import RECIPES

COMMANDS = typer.main.get_command(app).commands
NAMES = [
    ":", "-a", "=1+1", "a b", "é", "猫", "\x1b[31mred\x1b]0;title\x07", "a\nb", "\udcff", "[bold]",
    "[/x]", "{0}%s", "'\"", "<b>", "$x$^_", "a,b", "a\\b", "*?", ".hidden", "a.", "x" * 240,
    "0", "-1", "²", "\u202e", "a#b", "~nobody-here",
]  # fmt: skip
NUMBERS = [
    "0", "-1", "1", "2", "0.5", "255", "1e-320", "1e-30", "1e30", "1e400", "1e99999999", "nan",
    "inf", "-inf", "1/0", "0/0", "-1/255", "9" * 30, "9" * 5000, "-" + "9" * 30, "²", "1,", "1_0",
    "",
]  # fmt: skip
MODELS = """import sys, torch, detectors, toys
from torch import nn
def linear(): return toys.linear()
def any_size(): return nn.Sequential(nn.AdaptiveAvgPool3d((3, 8, 8)), toys.linear())
def naming(*names): model = linear(); model.class_names = names; return model
def named(): return naming("\\x1b[31m", "=1", "", "$x^$", "[/b]")
def few_names(): return naming("a")
def flat(): return toys.linear(shape=(6,))
def single(): return toys.linear(classes=1)
def two(): return toys.linear(classes=2)
def half(): return linear().bfloat16()
def double(): return linear().double()
def frozen(): return linear().requires_grad_(False)
def through(change): model = linear(); return lambda x: change(model(x))
def function(): return through(lambda z: z)
def nan(): return through(lambda z: z * torch.nan)
def infinite(): return through(lambda z: z / 0)
def constant(): return through(lambda z: 0 * z)
def detached(): return through(lambda z: z.detach())
def decisions(): return through(lambda z: z.argmax(1))
def nothing(): return through(lambda z: None)
def no_classes(): return through(lambda z: z[:, :0])
def identity(): return nn.Identity()
def boxes(**changes):
    model = detectors.Quarters()
    return lambda images: [found | changes for found in model(images)]
def nan_boxes(): return boxes(candidate_boxes=torch.full((4, 4), torch.nan))
def one_box(**changes):
    usual = dict(boxes=torch.ones(1, 4), labels=torch.ones(1), scores=torch.ones(1))
    return lambda images: [usual | changes for _ in images]
def negative_label(): return one_box(labels=torch.tensor([-1]))
def huge_label(): return one_box(labels=torch.tensor([2**40]))
def nan_score(): return one_box(scores=torch.tensor([torch.nan]))
def infinite_box(): return one_box(boxes=torch.tensor([[0, 0, torch.inf, -1]]))
def listed_logits(): return boxes(candidate_logits=[[0.0] * 3] * 4)
def few_logits(): return boxes(candidate_logits=torch.zeros(4, 1))
def no_logits(): return boxes(candidate_logits=torch.zeros(4, 0))
def exits(): sys.exit(1)
def fails(): raise ValueError("\\x1b[31m\\nred")
"""
SOUND_MODELS = ["net.py:linear", "net.py:any_size", "net.py:named", "hf:vit"]
ODD_MODELS = [
    *(f"net.py:{line[4 : line.index('(')]}" for line in MODELS.splitlines() if line[:3] == "def"),
    "net.py", "net.py:", "w.pt", "none.pt2", "timm:", "timm:none", "torchvision:none", "hf:classes",
    "torchvision:resnet18.none", "detectors:Quarters", "toys:ORDERS",
]  # fmt: skip
DATA = [
    "set.npz", "set.npy", "classes", "loose", "loose/0.png", "table.csv", "set.parquet",
    "t10k-images-idx3-ubyte.gz", "splits", "keras.npz",
]  # fmt: skip
OPTIONS = {name for method in METHODS.values() for name in method.options} | {"beta", "weight"}
# Values that users mean, by the option's name. Any other option gets those of its type.
SOUND = {
    "model": SOUND_MODELS, "substitute": SOUND_MODELS, "transfer": SOUND_MODELS,
    "data": DATA, "test": DATA, "labels": ["labels.npy", "table.csv"],
    "annotations": ["coco.json"], "test_annotations": ["coco.json"], "mask": ["mask.png"],
    "weights": ["w.pt", "w.safetensors"], "perturbation": ["v.npy"], "cache": ["cache"],
    "out": ["run"], "eps": ["8/255", "0.1", "2/255", "0"], "norm": ["linf", "l2", "l1", "l0"],
    "method": list(METHODS), "methods": ["once,tight", "fgsm,pgd", "yoao"], "recipe": list(RECIPES),
    "goal": ["untargeted", "vanish", "mislabel", "fabricate"], "box": ["top", "0,0,6,4"],
    "targets": ["1", "red"], "classes": ["2", "red"], "levels": ["256", "none"],
    "bounds": ["0,1", "0,255", "-1,1"], "normalize": [".5:.2", ".5,.5,.5:.2,.2,.2"],
    "size": ["8", "1", "12"], "device": ["cpu"], "precision": ["auto", "full"],
    "augment": ["auto", "shift", "shift-flip", "none"], "image_column": ["path"],
    "label_column": ["label"], "label_offset": ["0", "-1", "1"], "effort": ["0.1"],
    "workers": ["1"], "accept": ["noise"],
}  # fmt: skip
# The sound jobs are short, and these would rightly make them long.
NEVER = {"workers": ["2", "255", "1_0"], "effort": ["255", "1_0"], "epochs": ["255"]}
CELLS = [None, -1, 0.5, 10**30, float("nan"), True, "", "a", "\x1b[31m", [], [1], {}, [[1, 2]]]


def png(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_files():
    """One sound input of each kind, in the present folder."""
    x = toys.images(10, grid=True)
    labels, pixels = toys.classes(toys.linear(), x).numpy(), (255 * x).round().byte()
    images = pixels.permute(0, 2, 3, 1).numpy()
    np.savez("set.npz", images=images, labels=labels)
    halves = {"x_train": images[:6], "y_train": labels[:6], "x_test": images[6:]}
    np.savez("keras.npz", **halves, y_test=labels[6:])
    for name, values in {"set": images, "labels": labels, "v": x[0].numpy() / 50}.items():
        np.save(f"{name}.npy", values)
    for place, (image, label) in enumerate(zip(images, labels, strict=True)):
        split = Path("splits", "train" if place % 3 else "test", str(place % 2))
        for folder in Path("loose"), Path("classes", str(label)), split:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{place}.png").write_bytes(png(image))
    lines = (f"loose/{place}.png,{label}\n" for place, label in enumerate(labels))
    Path("table.csv").write_text("path,label\n" + "".join(lines))
    cells = [{"bytes": png(image), "path": None} for image in images]
    pq.write_table(pa.table({"image": cells, "label": labels}), "set.parquet")
    for name, values in ("images-idx3", images[..., 0]), ("labels-idx1", labels.astype("u1")):
        header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
        Path(f"t10k-{name}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))
    Path("mask.png").write_bytes(png(images[0, ..., 0]))
    torch.save(toys.linear().state_dict(), "w.pt")
    save_file(toys.linear().state_dict(), "w.safetensors")
    config = hf.ViTConfig(
        hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4,
        image_size=8, patch_size=4, num_labels=5, initializer_range=0.3,
    )  # fmt: skip
    hf.ViTForImageClassification(config).save_pretrained("vit")
    hf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("vit")
    Path("net.py").write_text(MODELS)
    truth = [{"boxes": torch.tensor([[0.0, 0, 6, 4]]), "labels": torch.tensor([1])}] * 4
    scenes = [detectors.scene({0: 1})] * 4
    detectors.write_coco("coco", scenes, truth, list(enumerate(detectors.Quarters.class_names)))


class Generator(random.Random):
    def command_line(self, name):
        """A sound job, with a few options added or made wild, and perhaps a file spoilt."""
        if name == "report":
            folders = self.choices(
                ["run", "run", "run", "classes", self.name()], k=self.randint(1, 2)
            )
            return [name, *folders, *["--out", self.name() + ".html"] * (self.random() < 0.2)]
        parameters = {parameter.name: parameter for parameter in COMMANDS[name].params}
        hints = get_type_hints(getattr(options, f"{name.title()}Options"))
        self.types = {key: {hint, *get_args(hint)} for key, hint in hints.items()}
        usual = ["out", "model", "data", "methods", "eps", "effort", "epochs", "steps"]
        given = {key: self.sound(parameters[key]) for key in usual if key in parameters}
        if "norm" in parameters:
            given["norm"] = "linf"
        if name == "detect" or (name == "train" and self.random() < 0.2):
            model = self.choice(["detectors:Quarters", "detectors:fcos"][name == "train" :])
            given |= {"model": model, "data": "coco", "annotations": "coco.json"}
        for key in self.sample(list(parameters), min(self.randint(0, 3), len(parameters))):
            given[key] = self.sound(parameters[key])
        for key in self.sample(list(parameters), self.choice([0, 1, 1, 2])):
            if (value := self.wild(parameters[key])) not in NEVER.get(key, ()):
                given[key] = value
        named = (value.removeprefix("hf:") for value in given.values())
        files = [file for file in named if file in map(str, Path().iterdir()) and file != "net.py"]
        if files and self.random() < 0.45:
            self.spoil(Path(self.choice(files)))
        words = [name]
        for key, value in given.items():
            flag = parameters[key].opts[0]
            words += [flag] if bool in self.types[key] else [f"{flag}={value}"]
        return words + [self.choice(["--", ""]) + self.name()] * (self.random() < 0.02)

    def name(self):
        return self.choice(NAMES)

    def file_name(self):
        return self.name().replace("/", "")

    def sound(self, parameter):
        if parameter.name == "options":
            return f"{self.choice(sorted(OPTIONS))}={self.choice(['1', '2', '0.5', 'true'])}"
        usual = ["0.5", "0.99"] if float in self.types[parameter.name] else ["1", "2", "3"]
        return self.choice(SOUND.get(parameter.name, usual))

    def wild(self, parameter):
        key, number = parameter.name, lambda: self.choice(NUMBERS)
        if key in ("model", "substitute", "transfer"):
            return self.choice([self.choice(ODD_MODELS)] * 3 + [f"{self.name()}.py:{self.name()}"])
        if key == "options":
            return f"{self.choice(sorted(OPTIONS))}={self.choice([*NUMBERS, '[]', '{}', 'null'])}"
        if Path in self.types[key]:
            there = sorted(map(str, Path().iterdir()))
            odd = self.name(), "x" * 300, "set.npz/a", ".", ""
            return self.choice([self.choice(there), self.choice(odd)])
        several = f"{number()},{number()}", f"{number()}:{number()}", ",".join([number()] * 4)
        words = ["meta", "cuda:99", "mps", "xla"] if key == "device" else []
        plain = {int, float} & self.types[key]
        return number() if plain else self.choice([number(), self.name(), *several, *words])

    def spoil(self, path):
        if path.is_dir():
            files = sorted(file for file in path.rglob("*") if file.is_file())
            if not files:
                return
            path, kind = self.choice(files), self.random()
            if kind < 0.35:
                path.rename(path.with_name(self.file_name() + path.suffix))
                return
            if kind < 0.45:
                shutil.copytree("loose", path.with_name(self.file_name()), dirs_exist_ok=True)
                return
            if kind < 0.5:
                path.unlink()
                return
        rewrite = getattr(self, f"odd_{path.suffix[1:]}", None)
        if rewrite and self.random() < 0.7:
            rewrite(path)
            return
        content = path.read_bytes()
        cut = self.randrange(len(content) + 1)
        changed = content[:cut] + self.randbytes(2) + content[cut + 2 :]
        path.write_bytes(self.choice([b"", content[:cut], changed, changed, self.randbytes(64)]))

    def array(self):
        shapes = [
            (),
            (0,),
            (10,),
            (10, 1),
            (10, 6),
            (0, 8, 8, 3),
            (1, 8, 8, 3),
            (10, 8, 8),
            (3, 8, 8),
        ]
        shape = self.choice([*shapes, (10, 0, 8, 3), (10, 8, 8, 4), *[(10, 3, 8, 8), (10,)] * 4])
        kind = self.choice(
            ["u1", "u2", "u8", "i8", "f2", "f4", ">f8", "g", "?", "c8", "U2", "S2", "O"]
        )
        values = np.random.default_rng(0).integers(2, size=shape).astype(kind)
        if values.dtype.kind == "f" and values.size:
            values.flat[0] = self.choice([0.5, -1, np.nan, np.inf, 6e4])
        return values

    def odd_npy(self, path):
        np.save(path, self.array())

    def odd_npz(self, path):
        arrays = {"images": np.full((10, 8, 8, 3), 99, "u1"), "labels": np.arange(10) % 5}
        arrays[self.choice(["images", "labels", "x_test", "\x1b[31m"])] = self.array()
        np.savez(path, **arrays)

    def odd_png(self, path):
        mode = self.choice(["1", "L", "LA", "P", "RGBA", "I;16", "I", "F", "CMYK", "RGB"])
        size = self.choice([(8, 8), (8, 8), (1, 1), (12, 8), (300, 1)])
        Image.new(mode, size).save(path, "TIFF" if mode in ("I", "F", "CMYK") else "PNG")

    def odd_csv(self, path):
        rows = [line.split(",") for line in path.read_text(errors="replace").splitlines()] or [[""]]
        row = self.choice(rows)
        row[self.randrange(len(row))] = self.choice([self.name(), self.choice(NUMBERS), "\0"])
        text = "\n".join(map(",".join, rows[: self.choice([1, 99, 99, 99])]))
        path.write_bytes(text.encode(self.choice(["utf-8", "utf-8", "utf-16"]), "replace"))

    def odd_parquet(self, path):
        columns = {"image": [png(np.zeros((8, 8, 3), "u1"))] * 3, "label": [0, 1, 2]}
        cells = [cell for cell in CELLS if cell not in ({}, 10**30)] + [{"bytes": None}, b"x"]
        columns[self.choice(list(columns))] = [self.choice(cells)] * 2 + [None]
        pq.write_table(pa.table(columns).slice(0, self.choice([0, 2, 3])), path)

    def odd_json(self, path):
        try:
            part = whole = {"": json.loads(path.read_bytes())}
        except ValueError:  # spoilt before
            return
        while True:
            key = self.choice(list(part) if isinstance(part, dict) else range(len(part)))
            if not (isinstance(part[key], dict | list) and part[key] and self.random() < 0.9):
                break
            part = part[key]
        part[key] = self.choice(CELLS)
        if part is not whole and self.random() < 0.2:
            del part[key]
        path.write_text(json.dumps(whole[""]))

    def odd_pt(self, path):
        state = toys.linear().state_dict()
        odd = [torch.zeros(()), torch.full((5,), torch.nan), torch.zeros(5).to_sparse(), *CELLS]
        state[self.choice(["1.bias", "model", 3, self.name().replace("\udcff", "")])] = self.choice(
            odd
        )
        torch.save(self.choice([state, state, torch.zeros(1)]), path)
