"""A job's model and data, and where its results go. Python and the command both start one here."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from yoao.attacks.build import all_targets
from yoao.attacks.config import AttackConfig
from yoao.attacks.runner import Runner
from yoao.core.ensemble import models_in
from yoao.core.errors import InputError
from yoao.core.features import Features
from yoao.core.network import Model, Normalize
from yoao.core.samples import ReadTruth, as_tensor
from yoao.core.seeds import own_random_numbers
from yoao.core.task import Task
from yoao.data.arrays import read_npy
from yoao.data.classes import is_index, look_up
from yoao.data.coco import Annotations
from yoao.data.encoded import Request
from yoao.data.given import all_on_grid, as_image_set, from_frame, is_shuffled, refuse_shuffling
from yoao.data.imageset import ImageSet, class_names_of
from yoao.data.indexed import Indexed
from yoao.data.load import load_for
from yoao.data.numbering import in_models_order
from yoao.data.scenes import scenes_of
from yoao.data.stream import count_inputs
from yoao.data.tables import Columns
from yoao.models.detectors import adapted, is_detector
from yoao.models.load import load_model, on_device, renew
from yoao.models.purpose import PROMPT
from yoao.models.transformers_hub import has_settings_files
from yoao.report.pages import write_report
from yoao.runs.devices import Device, usable_device, visiting
from yoao.runs.distributed import Group, joined
from yoao.runs.reading import files_opened, keep_apart, taken
from yoao.store.run_folder import RunFolder
from yoao.tasks.choice import shown_task

R = TypeVar("R", bound=Runner)


@dataclass(frozen=True, kw_only=True)
class Files:
    """How to read a job that names its models by SPEC and its data by path, as the command does."""

    arguments: Sequence[str] = ()
    named: Sequence[Path] = ()  # all that the arguments name
    weights: Path | None = None
    classes: int | None = None  # of a new head
    from_scratch: bool = False
    limit: int | None = None
    size: int | None = None
    full_size: bool = False
    method: str | None = None  # which decides how large a photo fits in memory
    columns: Columns = field(default_factory=Columns)
    mask: Path | None = None
    class_names: Sequence[str] | None = None  # of a zero-shot classifier
    prompt: str | None = None


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    command: str
    out: str | os.PathLike[str] | None = None
    overwrite: bool = False
    device: Device = None
    progress: bool | None = None
    seed: int = 0
    bounds: tuple[float, float] | None = (0, 1)
    normalize: Normalize | None = None
    task: Task | None = None  # By default, what the model or the labels show.
    detects: bool = False
    rereads: bool = False  # whether the data is read more than once, even without a folder
    files: Files | None = None


@contextmanager
def started(config: JobConfig, model: Any, data: Any, labels: Any) -> Iterator["Job"]:
    """Whatever can be refused without the model is refused before it is fetched."""
    files, out = config.files, config.out
    if not isinstance(out, str | os.PathLike | None) or out == "":
        raise InputError(f"out must be the path of a folder, not {out!r}.")
    # As in a shell, ~name is an ordinary name if it is nobody's home.
    folder = None if out is None else RunFolder(Path(os.path.expanduser(out)))  # noqa: PTH111
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(own_random_numbers(config.seed, torch.device("cpu")))
        # A script under torchrun may call Python on one rank alone, which must not wait for others.
        group = stack.enter_context(joined()) if files else Group()
        if folder and group.leads:
            named = files.named if files else ()
            stack.enter_context(taken(folder, config.command, title_of(model), named))
        yield Job(config, folder, group, stack, model, data, labels)
        if folder and group.leads:
            write_report(folder)


def has_rows_of_its_own(settings: AttackConfig, data: Any) -> bool:
    """Whether some setting is given input by input."""
    mask = torch.empty(0) if settings.mask is None else as_tensor(settings.mask, "mask's entries")
    targets, masks = all_targets(settings), mask.ndim > 1 and 1 < len(mask) == count_inputs(data)
    return bool(settings.extras) or masks or (targets is not None and len(targets) > 1)


def title_of(model: Any) -> str:
    """A SPEC, or a name for the caller's own model."""
    if isinstance(model, str):
        return model
    name = getattr(model, "__name__", type(model).__name__)
    return f"hf:{name}" if has_settings_files(model) else str(name)


class Job:
    """`data` is an ImageSet if there is a folder, and otherwise perhaps as the caller gave it."""

    data: Any
    annotations: Annotations | None = None
    _columns: Sequence[str] = ()  # of a DataFrame
    _ids: Sequence[str] = ()  # of inputs that were picked from others

    def __init__(
        self, config: JobConfig, folder: RunFolder | None, group: Group, cleanup: ExitStack,
        model: Any, data: Any, labels: Any,
    ) -> None:  # fmt: skip
        self.config, self.folder, self.group, self._cleanup = config, folder, group, cleanup
        self.model_title, files = title_of(model), config.files
        self._outermost = folder, config.command  # also for a `part` of this job
        self.device = usable_device(config.device) if files or config.device is not None else None
        self.task = config.task
        self.model = self.load(model, files.weights if files else None)
        if files and self.device and (files.from_scratch or files.classes):
            renewed = renew(self.model, model, files.classes, files.from_scratch, config.seed)
            self.model = on_device(renewed, self.device)
        if config.command == "universal" and is_detector(self.model):
            self.config = config = replace(config, detects=True)
        if config.detects:
            self.model = adapted(self.model)
        elif files and is_detector(self.model):
            raise InputError(
                f"{model} is an object detector; use yoao detect, or yoao train with --annotations."
            )
        # A function has no weights to tell where it runs.
        self.input_device = data.device if isinstance(data, Tensor) else None
        if config.device is not None:
            self.input_device = self.device
        if not (self.task or config.detects or config.command == "universal"):
            self.task = shown_task(self.model, data, labels)
        self._shuffled = is_shuffled(data)
        learning = config.command in ("train", "universal")
        self._read(data, labels, files.limit if files else None, learning)
        self.names = class_names_of(self.model, self.data)

    @property
    def truth(self) -> ReadTruth | None:
        """What reads the labels, if they are no classes."""
        return self.task.read_truth if self.task and not self.task.classifies else None

    def _read(self, data: Any, labels: Any, limit: int | None, learning: bool = False) -> None:
        config, files = self.config, self.config.files
        is_path = isinstance(data, str | os.PathLike)
        self.data_title = str(data) if is_path else f"{type(data).__name__}, from Python"
        self.label_source, self.labels = labels, None
        if config.detects:
            self.data, self.annotations = scenes_of(data, labels, self.model, limit)
            return
        bounds = config.bounds or (0, 1)
        if files and is_path:
            request = Request(self.model, files.size, limit, files.full_size, method=files.method)
            data, labels = load_for(self.task, Path(data), labels, files.columns, request), None
            data = data.mapped(lambda part: replace(part, bounds=bounds))
        if hasattr(data, "columns") and hasattr(data, "to_numpy"):
            data, self._columns = from_frame(data)
        if (self.folder or config.rereads) and not (isinstance(data, ImageSet) and labels is None):
            if self.folder and not learning:
                refuse_shuffling(data)
            scratch = self.folder.home if self.folder else None
            data, labels = as_image_set(data, labels, bounds, scratch, learning, self.truth), None
        self.labels = labels
        self.data = data if self.truth else in_models_order(data, self.model, config.normalize)

    def on(self, data: Any, labels: Any = None) -> Self:
        """The same model on other data, which is read in the same way."""
        (other := self._copy())._read(data, labels, None)
        return other

    def on_rows(self, rows: Sequence[int]) -> Self:
        if isinstance(self.data, ImageSet) and not self.data.given:
            annotations = self.annotations and self.annotations.subset(rows)
            other = self.with_data(self.data.subset(rows), annotations)
        else:  # Read once, since a Dataset for training may have random transforms.
            samples = self.indexed.read(rows)
            other = self.on(samples.inputs, samples.labels)
            other._ids = [str(row) for row in rows]
            if isinstance(other.data, ImageSet):
                other.data = replace(other.data, ids=other._ids)
        other.data_title = f"{len(rows)} held out of {self.data_title}"
        return other

    def ids_at(self, places: slice) -> Sequence[str]:
        ids = self.data.ids if isinstance(self.data, ImageSet) else self._ids
        return ids[places] or [str(place) for place in range(places.start, places.stop)]

    def with_data(self, data: ImageSet, annotations: Annotations | None = None) -> Self:
        other = self._copy()
        other.data, other.annotations = data, annotations
        return other

    def part(self, command: str, folder: RunFolder | None) -> Self:
        """A job within this one, such as a training's closing evaluation."""
        other = copy(self)
        other.config, other.folder = replace(self.config, command=command, overwrite=False), folder
        return other

    def _copy(self) -> Self:
        other = copy(self)
        for name in "data_digest", "indexed":
            vars(other).pop(name, None)
        return other

    @cached_property
    def indexed(self) -> Indexed:
        return Indexed.of(self.data, self.labels, self.truth)

    @cached_property
    def data_digest(self) -> str:
        """Every data set of a run passes through here before the folder is opened."""
        self.reads(self.data.files())
        return self.data.digest()

    @property
    def has_pictures(self) -> bool:
        """Whether an input can be shown, and saved as an image file."""
        data, bounds = self.data, self.config.bounds
        shaped = len(data.shape) == 3 and (data.shape[0] in (1, 3) or not data.given)
        return shaped and bounds is not None and tuple(bounds) == tuple(data.bounds)

    @property
    def progress(self) -> bool | None:
        return self.config.progress if self.group.leads else False

    def load(self, model: Any, weights: Path | None = None) -> Model:
        """On the job's device, from which a caller's own model goes back at the end."""
        if not (self.config.files and self.device):
            return self._cleanup.enter_context(visiting(model, self.device))
        with files_opened() as opened:
            names, prompt = self.config.files.class_names, self.config.files.prompt or PROMPT
            model = load_model(model, weights, task=self.task, classes=names, prompt=prompt)
        self.reads(map(Path, opened))
        return on_device(model, self.device)

    def reads(self, paths: Iterable[Path]) -> None:
        """Refuses files that this run would remove. A new folder has none."""
        folder, command = self._outermost
        if self.group.leads and folder and folder.is_run():
            keep_apart(paths, folder, command, self.model_title)

    def open(self, manifest: Callable[[], dict[str, Any]]) -> bool:
        """Whether the run is finished already. All call this, and the leader calls `manifest`."""
        if not (folder := self.folder):
            return False

        def lead() -> tuple[bool, bool]:
            folder.open(manifest(), self.config.overwrite)
            return folder.replaces, folder.finished

        folder.replaces, finished = self.group.share(lead)
        return finished

    def resolved(self, settings: AttackConfig) -> AttackConfig:
        """With what only the model and the data can settle: a class's name, and the grid."""
        settings = self._with_features(settings if settings.task else settings.for_task(self.task))
        substitute = [self.load(model) for model in models_in(settings.substitute)] or None
        levels, data = settings.levels, self.data
        # The command's examples are files by default, so they lie on the grid of the data's own.
        if levels == "auto" and self.folder and settings.bounds:
            same_range = tuple(settings.bounds) == tuple(data.bounds)
            if self.config.files or (same_range and all_on_grid(data)):
                levels = data.levels
        targets = (self._targets if self.truth else self.class_index)(settings.targets)
        settings = replace(settings, targets=targets, substitute=substitute, levels=levels)
        if self._shuffled and has_rows_of_its_own(settings, self.data):
            raise InputError(
                "A shuffled DataLoader would meet the extras, targets or masks of other inputs; "
                "pass its dataset, or a loader with shuffle=False."
            )
        return settings.for_features()

    def _with_features(self, settings: AttackConfig) -> AttackConfig:
        """What a table tells of its features, where the caller has not said otherwise."""
        data, stated = self.data, settings.features or Features()
        if self._columns:
            return replace(settings, features=replace(stated, names=self._columns))
        if not isinstance(data, ImageSet) or not data.features:
            return settings
        own, usual = data.features, settings.bounds is not None and tuple(settings.bounds) == (0, 1)
        features = replace(
            stated, names=own.names, ranges=stated.ranges or (own.ranges if usual else None),
            whole=own.whole if stated.whole is None else stated.whole,
        )  # fmt: skip
        extras = {**data.extras, **(settings.extras or {})}
        return replace(settings, features=features, levels=None, extras=extras)

    def _targets(self, targets: Any) -> Any:
        """Of a task other than classification, which may be given as text."""
        if not isinstance(targets, str):
            return targets
        assert self.task
        if (own := self.task.read_targets(targets, self.data, self.model)) is not None:
            return own
        if targets.endswith(".npy"):
            self.reads([path := Path(targets).expanduser()])
            return np.array(read_npy(path))
        try:
            return [[float(part) for part in targets.split(",")]]
        except ValueError:
            raise InputError(
                f"The targets cannot be read from {targets!r}; give numbers, or a .npy file."
            ) from None

    def class_index(self, target: Any) -> Any:
        """Of a class that is given as text."""
        if not isinstance(target, str):
            return target
        for table in self.names, getattr(self.model, "class_ids", None) or ():
            if index := look_up([target], table):
                return index[target]
        if is_index(target):
            return int(target)
        raise InputError(
            f"The model has no single class named {target!r}; give the target's index."
        )

    def placed(self, runner: R) -> R:
        for classifier in filter(None, (runner.network, runner.substitute)):
            if classifier.dtype is None and self.input_device:
                classifier.device = self.input_device
        return runner
