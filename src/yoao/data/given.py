"""The caller's tensors, Dataset or DataLoader as data that a stored run can name and read again."""

import hashlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading

from yoao.core.errors import InputError
from yoao.core.samples import ReadTruth, Samples
from yoao.core.seeds import random_state
from yoao.core.threat import GRID_TOLERANCE
from yoao.data.imageset import ImageSet, Truth
from yoao.data.indexed import Indexed
from yoao.data.stream import chunks, inputs_and_labels

SCAN_ENTRIES = 2**20  # read at a time: 4 MB, which is enough to hide the cost of a read
SHUFFLERS = loading.RandomSampler, loading.SubsetRandomSampler, loading.WeightedRandomSampler
Read = Callable[[Sequence[int]], Tensor]


def as_image_set(
    data: Any, labels: Any, bounds: tuple[float, float], scratch: Path | None, learning: bool,
    truth: ReadTruth | None = None,
) -> ImageSet:  # fmt: skip
    """Reads the data once, for its labels and each input's digest, and keeps no input in memory.

    What cannot be read twice alike is copied to a nameless file in `scratch`. For `learning`, a
    Dataset's random transforms are drawn afresh at each read, unless they may move a `truth` too.
    """
    if (
        isinstance(data, np.ndarray) and data.ndim > 1 and data.size
    ):  # It may be mapped from a file.
        stand_in = Samples.checked(torch.zeros(()).expand(data.shape), labels, truth)
        step = max(SCAN_ENTRIES // data[0].size, 1)
        starts = range(0, len(data), step)
        stream: Any = (Samples.checked(data[start : start + step], None) for start in starts)
        classes = [] if stand_in.labels is None else [stand_in.labels]
    else:
        stream = chunks(data, labels, lambda size: max(SCAN_ENTRIES // size, 1), truth=truth)
        classes = []
    read = reader(data, learning and not truth, truth) or Spool(scratch)
    spooled = Spool(scratch) if truth and labels is None else None
    digests, on_grid = bytearray(), True
    for samples in stream:
        inputs = samples.inputs.cpu().contiguous()
        rows = inputs.flatten(1).view(torch.uint8).numpy()
        kind = f"{inputs.dtype}{tuple(inputs.shape[1:])}".encode()
        for row in rows:
            digests += hashlib.sha256(kind + row.tobytes()).digest()
        on_grid = on_grid and lie_on_grid(inputs, bounds, ImageSet.levels)
        if samples.labels is not None:
            (classes if spooled is None else spooled).append(samples.labels.cpu().contiguous())
        if isinstance(read, Spool):
            read.append(inputs)
    size = hashlib.sha256().digest_size
    data = ImageSet(
        [str(row) for row in range(len(digests) // size)], torch.cat(classes) if classes else None,
        tuple(inputs.shape[1:]), read, lambda row: bytes(digests[size * row : size * (row + 1)]),
        "none", bounds=bounds, given=True, on_grid=on_grid,
    )  # fmt: skip
    if spooled is not None and spooled.filled:
        return replace(data, truth=Truth.reading(spooled))
    if truth and data.labels is not None:
        return replace(data, labels=None, truth=Truth.of(data.labels))
    return data


def from_frame(frame: Any) -> tuple[Tensor, list[str]]:
    """A DataFrame's rows, and its columns' names."""
    if texts := [str(name) for name, kind in frame.dtypes.items() if kind.kind not in "biuf"]:
        raise InputError(
            f"The column {texts[0]!r} holds no numbers; encode it for the model, or drop it."
        )
    values = frame.to_numpy(np.float32, na_value=np.nan)
    return torch.tensor(values), list(map(str, frame.columns))


def lie_on_grid(inputs: Tensor, bounds: tuple[float, float], levels: int) -> bool:
    """Entries that are not finite do not count, since their inputs are not attacked."""
    steps = (inputs.double() - bounds[0]) * ((levels - 1) / (bounds[1] - bounds[0]))
    return not ((steps - steps.round()).abs() > GRID_TOLERANCE).any()


def all_on_grid(data: ImageSet) -> bool:
    if data.on_grid is not None:
        return data.on_grid
    stream = (data.read([row]).inputs for row in range(len(data)))
    whole_levels = not data.pixels([0]).is_floating_point()
    return whole_levels or all(lie_on_grid(x, data.bounds, data.levels) for x in stream)


def is_shuffled(data: Any) -> bool:
    return isinstance(data, loading.DataLoader) and any(
        isinstance(sampler, SHUFFLERS)
        for sampler in (data.sampler, getattr(data.batch_sampler, "sampler", None))
    )


def refuse_shuffling(data: Any) -> None:
    if is_shuffled(data):
        raise InputError(
            "A shuffled DataLoader gives its inputs in a new order each time, so the run could "
            "not be resumed; pass its dataset, or a loader with shuffle=False."
        )


def reader(data: Any, learning: bool, truth: ReadTruth | None) -> Read | None:
    """Reads any rows of the data itself, if it gives them alike each time."""
    read: Callable[[Sequence[int]], Samples]
    if isinstance(data, np.ndarray):
        return lambda rows: torch.from_numpy(np.asarray(data[list(rows)]))
    if isinstance(data, loading.DataLoader):
        in_order = type(data.sampler) is loading.SequentialSampler and data.batch_size
        if not (in_order and len(data)):
            return None

        def read(rows: Sequence[int]) -> Samples:
            batch = data.collate_fn([data.dataset[row] for row in rows])
            return Samples.checked(*inputs_and_labels(batch), truth)

    elif isinstance(data, loading.IterableDataset) or not isinstance(data, Sized):
        return None
    else:
        read = Indexed.of(data, None, truth).read
    before = random_state(cpu := torch.device("cpu"))
    try:
        single = len(read([0])) == 1
    except (TypeError, RuntimeError):  # The scan says what is wrong with the items.
        return None
    steady = learning or random_state(cpu) == before
    return (lambda rows: read(rows).inputs.cpu()) if single and steady else None


def as_bytes(rows: Tensor) -> Any:
    return rows.reshape(len(rows), -1).view(torch.uint8).numpy()


class Spool:
    """Rows of one shape, in a file that the system removes when the process ends."""

    filled = False

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()  # The next chunk is read in a thread.
        weakref.finalize(self, self._file.close)

    def append(self, inputs: Tensor) -> None:
        if not self.filled:
            self._like, self.filled = inputs[:0].clone(), True
        self._file.write(as_bytes(inputs.to(self._like.dtype)).data)

    def __call__(self, rows: Sequence[int]) -> Tensor:
        inputs = self._like.new_empty(len(rows), *self._like.shape[1:])
        with self._lock:
            for row, place in zip(rows, as_bytes(inputs), strict=True):
                self._file.seek(row * len(place))
                self._file.readinto(place.data)
        return inputs
