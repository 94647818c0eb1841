"""Whatever the caller passed as data, as chunks of samples."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from yoao.core.errors import InputError, brief
from yoao.core.samples import ReadTruth, Samples
from yoao.core.threads import background
from yoao.data.imageset import ImageSet
from yoao.data.pictures import as_shares, as_shown

ChunkSize = Callable[[int], int]  # from the entries of one input to the rows of a chunk
KEYS = ("pixel_values", "image", "images", "img", "x"), ("label", "labels", "target", "y")


def count_inputs(data: Any) -> int | None:
    """How many inputs to expect, where that is known in advance."""
    if isinstance(data, DataLoader):
        data = data.dataset if isinstance(data.dataset, IterableDataset) else data.sampler
    elif isinstance(data, Tensor | np.ndarray) and not data.ndim:
        return None
    return len(data) if isinstance(data, Sized) else None


def chunks(
    data: Any, labels: Any, size: ChunkSize, starts: Iterable[int] | None = None,
    truth: ReadTruth | None = None,
) -> Iterator[Samples]:  # fmt: skip
    """`starts` chooses among the chunks of an ImageSet. Without `truth`, labels are classes."""
    if isinstance(data, Tensor | np.ndarray):
        return regrouped([Samples.checked(data, labels, truth)], size)
    # Such as a Hugging Face data set, which is no subclass of torch's.
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if not isinstance(data, Dataset | DataLoader) and (
        not indexed or isinstance(data, Sequence | Mapping)
    ):
        raise InputError(
            f"The data is a {type(data).__name__}; pass a tensor, a Dataset, a DataLoader, "
            "or what yoao.load_data returns for a path."
        )
    if labels is not None:
        raise InputError("A Dataset or DataLoader carries its own labels; leave `labels` out.")
    if isinstance(data, ImageSet):
        rows = size(math.prod(data.shape))
        return read_ahead(data, rows, range(0, len(data), rows) if starts is None else starts)
    loader = data if isinstance(data, DataLoader) else DataLoader(data, 32, collate_fn=collated)
    return regrouped(unpacked(loader, truth), size)


def read_ahead(data: ImageSet, size: int, starts: Iterable[int]) -> Iterator[Samples]:
    """Decodes the next chunk while the caller works on this one."""

    def read(start: int) -> Samples:
        return replace(data.read(slice(start, start + size)), start=start)

    if data.loader:  # A photo at full size is slow to attack, and too large to hold in advance.
        yield from map(read, starts)
        return
    with background() as reader:
        coming = None
        for start in starts:
            ready, coming = coming, reader.submit(read, start)
            if ready:
                yield ready.result()
        if coming:
            yield coming.result()


def inputs_and_labels(item: Any) -> tuple[Any, Any]:
    """Of a batch or a single item: a tensor, a pair, or a dictionary with the usual keys."""
    if not isinstance(item, Mapping):
        inputs, *rest = item if isinstance(item, tuple | list) else [item]
        return inputs, rest[0] if rest else None
    inputs, labels = (next((key for key in keys if key in item), None) for keys in KEYS)
    # Another key may hold the labels, and to ignore it would report the wrong accuracy.
    if inputs is None or (labels is None and len(item) > 1):
        raise InputError(
            f"The data's items have the keys {', '.join(map(str, item))}; "
            "name them `image` and `label`, or give (image, label) pairs."
        )
    return item[inputs], item.get(labels)


def collated(items: list[Any]) -> Any:
    pairs = [inputs_and_labels(item) for item in items]
    images = [as_shares(as_shown(x)) if isinstance(x, Image) else x for x, _ in pairs]
    if pairs[0][1] is None:
        return default_collate(images)
    # A list of numbers, such as a row of tags, would be collated column by column.
    labels = [np.array(y) if isinstance(y, list | tuple | Image) else y for _, y in pairs]
    return default_collate(images), default_collate(labels)


def unpacked(loader: Iterable[Any], truth: ReadTruth | None) -> Iterator[Samples]:
    try:
        for batch in loader:
            yield Samples.checked(*inputs_and_labels(batch), truth)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The data cannot be read in batches ({brief(error)}); each item must be a tensor, "
            "or a (tensor, label) pair, and all of one size."
        ) from error


def regrouped(batches: Iterable[Samples], size: ChunkSize) -> Iterator[Samples]:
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
            yield (chunk := replace(Samples.joined([*waiting, batch[:missing]]), start=start))
            waiting, batch, start = [], batch[missing:], chunk.places.stop
        if len(batch):
            waiting.append(batch)
    if waiting:
        yield replace(Samples.joined(waiting), start=start)
    elif shape is None:
        raise InputError("The data is empty; pass at least one input.")
