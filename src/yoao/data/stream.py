"""Whatever the caller passed as data, as pools of samples."""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from yoao.core.samples import Samples
from yoao.data.imageset import ImageSet
from yoao.errors import InputError, brief

PoolSize = Callable[[int], int]  # from the entries of one input to the rows of a pool


def count_inputs(data: Any) -> int | None:
    """How many inputs to expect, where that is known in advance."""
    if isinstance(data, DataLoader):
        data = data.dataset if isinstance(data.dataset, IterableDataset) else data.sampler
    elif isinstance(data, Tensor | np.ndarray) and not data.ndim:
        return None
    return len(data) if isinstance(data, Sized) else None


def pools(
    data: Any, labels: Any, size: PoolSize, starts: Iterable[int] | None = None
) -> Iterator[Samples]:
    """`starts` chooses among the pools of an ImageSet."""
    if isinstance(data, Tensor | np.ndarray):
        return regrouped([Samples.checked(data, labels)], size)
    if not isinstance(data, Dataset | DataLoader):
        raise InputError(
            f"The data is a {type(data).__name__}; pass a tensor, a Dataset, a DataLoader, "
            "or what yoao.load_data returns for a path."
        )
    if labels is not None:
        raise InputError("A Dataset or DataLoader carries its own labels; leave `labels` out.")
    if isinstance(data, ImageSet):
        rows = size(math.prod(data.shape))
        return read_ahead(data, rows, range(0, len(data), rows) if starts is None else starts)
    loader = data if isinstance(data, DataLoader) else DataLoader(data, batch_size=32)
    return regrouped(unpacked(loader), size)


def read_ahead(data: ImageSet, size: int, starts: Iterable[int]) -> Iterator[Samples]:
    """Decodes the next pool while the caller works on this one."""

    def read(start: int) -> Samples:
        return replace(data.read(slice(start, start + size)), start=start)

    with ThreadPoolExecutor(1) as reader:
        coming = None
        for start in starts:
            ready, coming = coming, reader.submit(read, start)
            if ready:
                yield ready.result()
        if coming:
            yield coming.result()


def unpacked(loader: Iterable[Any]) -> Iterator[Samples]:
    try:
        for batch in loader:
            inputs, *rest = batch if isinstance(batch, tuple | list) else [batch]
            yield Samples.checked(inputs, rest[0] if rest else None)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The data cannot be read in batches ({brief(error)}); each item must be a tensor, "
            "or a (tensor, label) pair, and all of one size."
        ) from error


def regrouped(batches: Iterable[Samples], size: PoolSize) -> Iterator[Samples]:
    waiting: list[Samples] = []
    shape, start = None, 0
    for batch in batches:
        shape = shape or batch.inputs.shape[1:]
        if batch.inputs.shape[1:] != shape:
            raise InputError(
                f"The inputs change shape from {tuple(shape)} to {tuple(batch.inputs.shape[1:])}; "
                "resize them to one size."
            )
        while len(batch) >= (missing := size(math.prod(shape)) - sum(map(len, waiting))):
            yield (pool := replace(Samples.joined([*waiting, batch[:missing]]), start=start))
            waiting, batch, start = [], batch[missing:], pool.places.stop
        if len(batch):
            waiting.append(batch)
    if waiting:
        yield replace(Samples.joined(waiting), start=start)
    elif shape is None:
        raise InputError("The data is empty; pass at least one input.")
