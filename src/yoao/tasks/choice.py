"""Which task a job has: the one that is named, or that the model or the labels show."""

import inspect
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from yoao import tasks
from yoao.core.errors import InputError
from yoao.core.other_tasks import task_named_by
from yoao.core.samples import as_tensor
from yoao.core.seeds import own_random_numbers
from yoao.core.task import Task
from yoao.data.arrays import first_labels
from yoao.data.imageset import ImageSet
from yoao.data.stream import collated, inputs_and_labels
from yoao.models.pretrained import Pretrained

ROWS_SEEN = 32  # of a data set, to tell tags from one-hot classes


def class_named(name: str) -> Any:
    if (place := tasks.TASKS.get(name.lower())) is None:
        raise InputError(
            f"There is no task {name!r}; choose from {', '.join(tasks.TASKS)}, or name your own "
            "as FILE.py:CLASS."
        )
    return getattr(tasks, place.rpartition(".")[2])


def with_settings(kind: Any, settings: Mapping[str, Any]) -> Task:
    known, name = inspect.signature(kind).parameters, kind.__name__
    if unknown := [setting for setting in settings if setting not in known]:
        raise InputError(
            f"{name} has no setting {unknown[0]!r}; it has {', '.join(known) or 'none'}."
        )
    if missing := [n for n, p in known.items() if p.default is p.empty and n not in settings]:
        raise InputError(
            f"The task is {name.lower()}, which needs its {missing[0]}; give "
            f"task={name}({missing[0]}=X), or --task {name.lower()} --task-option {missing[0]}=X."
        )
    return kind(**settings)


def shown_task(model: Any, data: Any, labels: Any) -> Task | None:
    """None where neither shows one, which leaves classification."""
    if isinstance(data, ImageSet) and data.task:
        return data.task
    own = getattr(model, "task", None)
    if isinstance(own, Task):
        return own
    if not (isinstance(own, str) and own in tasks.TASKS):
        loaded = isinstance(model, Pretrained)
        own = task_named_by(model.network if loaded else model)
        # A loaded encoder names its task. Any other has put classes on its network's features.
        own = None if loaded and own == "embedding" else own
    if own:
        return with_settings(class_named(own), {})
    if isinstance(labels, Path) and labels.expanduser().is_dir():  # a map for each image
        return tasks.Segmentation()
    truth = first_truth(data, labels)
    if truth is None or truth.ndim < 2 or truth.numel() == len(truth):
        return None
    kind = next((kind for kind in known_tasks() if kind.is_shown_by(truth)), None)
    return kind and with_settings(kind, {})


def known_tasks() -> Iterator[Any]:
    return map(class_named, tasks.TASKS)


def first_truth(data: Any, labels: Any) -> Tensor | None:
    """Some of the labels as they are given. A stream is left unread, and faults to the reader."""
    with suppress(InputError, TypeError, RuntimeError, LookupError):
        if isinstance(data, str | Path):
            labels = first_labels(Path(data), labels)
        elif isinstance(data, ImageSet):
            labels = data.truth and data.truth.read(range(min(len(data), ROWS_SEEN)))
        elif labels is None:
            labels = first_items_labels(data.dataset if isinstance(data, DataLoader) else data)
        return None if labels is None else as_tensor(labels, "labels")
    return None


def first_items_labels(items: Any) -> Any:
    indexed = isinstance(items, Sized) and not isinstance(items, IterableDataset)
    if not indexed or hasattr(items, "ndim"):
        return None
    with own_random_numbers(0, torch.device("cpu")):
        first = inputs_and_labels(collated([items[0]]))[1]
        if first is None or first.ndim != 2:
            return first
        rows = range(min(len(items), ROWS_SEEN))
        return inputs_and_labels(collated([items[row] for row in rows]))[1]
