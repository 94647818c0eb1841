"""The reproduction job: the paper's Table 1 and Figures 6 to 9."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from yoao.core.errors import InputError
from yoao.core.network import Model
from yoao.core.progress import progress_bar
from yoao.data.arrays import from_arrays
from yoao.data.encoded import Request
from yoao.data.imageset import ImageSet
from yoao.data.load import load_data
from yoao.data.named import CIFAR10_CLASSES, downloads, read_named
from yoao.data.photos import sample_photos
from yoao.models.load import load_model, on_device
from yoao.report.pages import write_report
from yoao.runs.devices import Device, usable_device
from yoao.runs.manifest import environment
from yoao.runs.reading import files_opened, keep_apart, taken
from yoao.runs.reproduction import figures, models
from yoao.runs.reproduction.experiments import MAX_ITERS, ONE_STEP, PRINTED, Subject, table_line
from yoao.store.files import write_whole
from yoao.store.identity import model_identity
from yoao.store.run_folder import RunFolder
from yoao.tasks.classification.classifier import Classifier

IMAGENET_MODEL = "timm:resnet18.tv_in1k"
# Test images for each measurement. An accurate model is large, so a quick run gives it fewer.
COUNT, QUICK_COUNT, QUICK_ACCURATE_COUNT = 500, 100, 40
PICTURES = 3  # the rows of Figures 8 and 9


@dataclass(frozen=True, kw_only=True)
class ReproductionConfig:
    out: Path
    overwrite: bool
    device: Device
    seed: int
    progress: bool | None
    data: Path | None  # holds the data sets, or will
    model: str | None  # the SPEC of an accurate CIFAR-10 model
    cache: Path | None  # for the trained models
    quick: bool
    arguments: Sequence[str]


def run_reproduction(options: ReproductionConfig, named: Sequence[Path]) -> RunFolder:
    """`named` are the files that the options name."""
    folder = RunFolder(options.out.expanduser())
    with taken(folder, "reproduce", options.model or "", named):
        reproduction = Reproduction(options, folder)
        folder.open(reproduction.manifest(), options.overwrite)
        if not folder.finished:
            folder.finish(reproduction.run())
        write_report(folder)
    return folder


class Reproduction:
    """Loads all that can be refused, before any model is trained."""

    def __init__(self, options: ReproductionConfig, folder: RunFolder) -> None:
        self.options, self.folder, self.device = options, folder, usable_device(options.device)
        self.root = options.data.expanduser() if options.data else downloads()
        self.count = QUICK_COUNT if options.quick else COUNT
        self.tests = {name: self.read(name, False, self.count) for name in PRINTED}
        self.training = cache(lambda name: self.read(name, True, None))
        self.notes: list[str] = []
        self.accurate = None
        if options.model:
            count = QUICK_ACCURATE_COUNT if options.quick else COUNT
            self.accurate = self.subject(options.model, self.load(options.model), "cifar10", count)
            if (accuracy := self.accurate.accuracy(self.accurate.images)) < 0.7:
                raise InputError(
                    f"{options.model} gets {accuracy:.0%} of CIFAR-10 right; name an accurate "
                    "model that takes pixels in [0, 1]."
                )

    def manifest(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"data": [data.digest() for data in self.tests.values()]}
        if self.accurate:
            classifier = Classifier(self.accurate.model, None, self.device)
            identity["model"] = model_identity(classifier, self.tests["cifar10"])
        return {
            "command": "reproduce",
            "model": "the paper's models",
            "settings": {"quick": self.options.quick, "seed": self.options.seed},
            "identity": identity,
            **environment(self.device, self.options.arguments),
        }

    def run(self) -> dict[str, Any]:
        resnet, vgg, lenet = map(self.train, (models.RESNET, models.VGG, models.LENET))
        accurate = self.accurate or lenet
        if not self.accurate:
            self.notes.append(
                "Figure 7 shows the MNIST model as the accurate one; give an accurate CIFAR-10 "
                "model with --model SPEC."
            )
        tabled = {"cifar10": resnet, "mnist": lenet}
        rows = [(data, m) for data in PRINTED for m in (*PRINTED[data], "yoao-released", "once")]
        curves = [(s, m, k) for s in (resnet, vgg, accurate) for m in ONE_STEP for k in MAX_ITERS]
        runs = [(tabled[data], m, 1 if m in ONE_STEP else None) for data, m in rows] + curves
        measured = self.measure(runs)

        table = [table_line(*row, found) for row, found in zip(rows, measured, strict=False)]
        points = [
            {"model": subject.title, "method": method, "max_iter": steps, **found}
            for (subject, method, steps), found in zip(curves, measured[len(rows) :], strict=True)
        ]
        self.folder.write_table("table1.csv", table)
        self.folder.write_table("curves.csv", points)
        self.save(6, figures.against_max_iter(points, [resnet.title, vgg.title]))
        self.save(7, figures.against_max_iter(points, [resnet.title, accurate.title]))
        self.save(8, figures.examples(resnet, CIFAR10_CLASSES, PICTURES))
        self.draw_imagenet()
        return {
            "count": self.count,
            "clean_accuracy": resnet.accuracy(resnet.images),
            "models": list(dict.fromkeys(s.title for s in (resnet, vgg, lenet, accurate))),
            "table": table,
            "clamp": resnet.clamp_alone(),
            "notes": self.notes,
        }

    def measure(self, runs: Sequence[tuple[Subject, str, int | None]]) -> list[dict[str, Any]]:
        measured, titles = [], [subject.title for subject, _, _ in runs]
        with progress_bar("Attacking", len(runs), self.options.progress) as advance:
            for subject, method, steps in runs:
                name = f"{titles.index(subject.title)}-{method}-{steps}"
                measured.append(
                    self.folder.remembered(name, partial(subject.measure, method, steps))
                )
                advance(1)
        return measured

    def draw_imagenet(self) -> None:
        try:
            model = self.load(IMAGENET_MODEL)
        except InputError as error:
            self.notes.append(f"Figure 9 was left out. {error}")
            return
        # ImageNet itself cannot be downloaded without an account.
        own = self.root / "imagenet"
        with nullcontext(own) if own.is_dir() else sample_photos() as path:
            data = load_data(path, model)
            images = data.read(slice(0, None, max(len(data) // PICTURES, 1))).inputs.to(self.device)
        mean, std = (torch.tensor(v).view(-1, 1, 1).to(images) for v in models.IMAGENET_STATISTICS)
        subject = Subject(IMAGENET_MODEL, model, images, None, mean, std, self.options.seed)
        self.save(9, figures.examples(subject, getattr(model, "class_names", ()), PICTURES))

    def train(self, architecture: models.Architecture) -> Subject:
        options = self.options
        architecture = (
            architecture.narrow()
            if options.quick and architecture.data == "cifar10"
            else architecture
        )
        folder = options.cache.expanduser() if options.cache else downloads()
        data = self.training(architecture.data)
        model = models.trained(
            architecture, data, folder, self.device, options.seed, options.progress
        )
        return self.subject(architecture.title, model, architecture.data, self.count)

    def subject(self, title: str, model: Model, data: str, count: int) -> Subject:
        samples = self.tests[data].read(slice(count))
        assert samples.labels is not None
        images, labels = samples.inputs.to(self.device), samples.labels.to(self.device)
        mean, std = (torch.tensor(v).view(-1, 1, 1).to(images) for v in models.STATISTICS[data])
        subject = Subject(title, model, images, labels, mean, std, self.options.seed)
        return replace(subject, title=f"{title}, {subject.accuracy(images):.1%} accurate")

    def read(self, name: str, train: bool, limit: int | None) -> ImageSet:
        images, labels = read_named(name, train, self.root)
        if labels is None:
            raise InputError(f"{self.root / name} has no labels; give the whole data set.")
        return from_arrays(Path(name), images, labels, Request(limit=limit))

    def load(self, spec: str) -> Model:
        with files_opened() as opened:
            model = load_model(spec)
        keep_apart(map(Path, opened), self.folder, "reproduce")
        return on_device(model, self.device)

    def save(self, number: int, png: bytes) -> None:
        write_whole(self.folder.path / f"figure{number}.png", png)
