"""A command's model and data, and what its run folder says of them."""

import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from yoao.attacks.config import AttackConfig
from yoao.attacks.runner import Runner
from yoao.cli import values
from yoao.cli.inputs import read_images
from yoao.cli.options import InputOptions, JobOptions, RunOptions, TrainOptions
from yoao.cli.reading import files_opened, keep_apart, taken
from yoao.core.classifier import Classifier, Model
from yoao.core.errors import InputError
from yoao.data.imageset import ImageSet
from yoao.models.detectors import is_detector
from yoao.models.load import load_model, on_device, renew
from yoao.runs.distributed import Group, joined
from yoao.store.identity import model_identity, tensor_digest
from yoao.store.run_folder import RunFolder

J = TypeVar("J", bound="Job")


def model_settings(options: InputOptions) -> dict[str, Any]:
    return {
        "bounds": values.parse_bounds(options.bounds),
        "normalize": values.parse_normalize(options.normalize),
        "precision": options.precision,
        "seed": options.seed,
    }


def shared_settings(options: RunOptions) -> dict[str, Any]:
    return model_settings(options) | {
        "levels": values.parse_levels(options.levels),
        "mask": values.read_mask(options.mask),
        "batch_size": options.batch_size,
    }


@contextmanager
def started(options: JobOptions, command: str, kind: type[J]) -> Iterator[J]:
    """Whatever can be refused without the model is refused before it is fetched."""
    folder = RunFolder(options.out.expanduser())
    with joined() as group, ExitStack() as stack:
        if group.leads:
            stack.enter_context(taken(options, command, folder))
        yield kind(options, command, folder, group)


class Job:
    def __init__(self, options: Any, command: str, folder: RunFolder, group: Group) -> None:
        self.options, self.command, self.folder, self.group = options, command, folder, group
        self.device = values.parse_device(options.device)
        self.model = self.load(options.model, options.weights)
        if isinstance(options, TrainOptions) and (options.from_scratch or options.classes):
            renewed = renew(
                self.model, options.model, options.classes, options.from_scratch, options.seed
            )
            self.model = on_device(renewed, self.device)
        self.data_title = str(options.data)
        self._read(options.data, self.label_file, options.limit)
        names = getattr(self.model, "class_names", None) or self.data.class_names or ()
        self.names = [str(name) for name in names]

    @property
    def label_file(self) -> Path | None:
        return self.options.labels

    def on(self, path: Path, labels: Path | None = None) -> Self:
        """The same model on other data, which is read in the same way."""
        (other := self._titled(str(path)))._read(path, labels, None)
        return other

    def on_rows(self, rows: Sequence[int]) -> Self:
        return self.with_data(self.data.subset(rows), f"{len(rows)} held out of {self.data_title}")

    def with_data(self, data: ImageSet, title: str | None = None) -> Self:
        (other := self._titled(title or self.data_title)).data = data
        return other

    def _titled(self, title: str) -> Self:
        other = copy(self)
        other.data_title = title
        vars(other).pop("data_digest", None)
        return other

    def _read(self, path: Path, labels: Path | None, limit: int | None) -> None:
        options = self.options
        if is_detector(self.model):
            raise InputError(
                f"{options.model} is an object detector; use yoao detect, or yoao train with "
                "--annotations."
            )
        self.data = read_images(self.model, options, path, labels, limit)

    def load(self, spec: str, weights: Path | None = None) -> Model:
        with files_opened() as opened:
            model = load_model(spec, weights)
        self.reads(map(Path, opened))
        return on_device(model, self.device)

    def reads(self, paths: Iterable[Path]) -> None:
        """Refuses files that this run would remove. A new folder has none."""
        if self.group.leads and self.folder.is_run():
            keep_apart(paths, self.folder, self.command, self.options.model)

    def open(self, manifest: Callable[[], dict[str, Any]]) -> bool:
        """Whether the run is finished already. All call this, and the leader calls `manifest`."""

        def lead() -> tuple[bool, bool]:
            self.folder.open(manifest(), self.options.overwrite)
            return self.folder.replaces, self.folder.finished

        self.folder.replaces, finished = self.group.share(lead)
        return finished

    def on_grid(self, settings: AttackConfig) -> AttackConfig:
        """By default, examples lie on the grid of the data's own files."""
        return replace(settings, levels=self.data.levels) if settings.levels == "auto" else settings

    def class_index(self, text: str | None) -> int | None:
        return values.parse_target(text, self.names, getattr(self.model, "class_ids", None))

    def identify(self, classifier: Classifier) -> dict[str, Any]:
        return model_identity(classifier, self.data)

    @cached_property
    def data_digest(self) -> str:
        """Every data set of a run passes through here before the folder is opened."""
        self.reads(self.data.files())
        return self.data.digest()

    def manifest(self, classifier: Classifier, settings: dict[str, Any]) -> dict[str, Any]:
        statistics = classifier.normalize or classifier.own_normalization
        return {
            "command": self.command,
            "model": self.options.model,
            "weights": self.options.weights and str(self.options.weights),
            "data": self.data.titled(self.data_title),
            "limit": self.options.limit,
            "preprocessing": self.data.preprocessing,
            "normalization": "mean {}, deviation {}".format(*statistics)
            if statistics
            else "none declared: the model is given plain pixels",
            "settings": settings,
            "identity": {"model": self.identify(classifier), "data": self.data_digest},
            **environment(classifier.device),
        }

    def manifest_of(self, runner: Runner, **more_settings: Any) -> dict[str, Any]:
        settings, mask = runner.settings, getattr(self.options, "mask", None)
        plain = "eps", "options", "targets", "confidence", "levels", "bounds", "normalize"
        described = {
            "method": settings.name,
            "norm": settings.norm.name,
            "mask": mask and str(mask),
            **{n: getattr(settings, n) for n in (*plain, "precision", "batch_size", "seed")},
        }
        manifest = self.manifest(runner.classifier, described | more_settings)
        if settings.mask is not None:
            manifest["identity"]["mask"] = tensor_digest(settings.mask)
        if runner.substitute:
            manifest["identity"]["substitute"] = self.identify(runner.substitute)
        return manifest


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "arguments": sys.argv[1:],
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type}, {torch.get_num_threads()} threads",
        "versions": {
            **{name: version(name) for name in ("yoao", "torch", "timm", "pillow")},
            "python": platform.python_version(),
        },
    }
