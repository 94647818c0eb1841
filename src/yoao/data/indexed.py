"""Whatever the caller passed as data, for work that draws its rows in any order."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from yoao.core.samples import ReadTruth, Samples
from yoao.data.imageset import ImageSet
from yoao.data.stream import chunks, collated, inputs_and_labels

COPIED_AT_ONCE = 4096  # rows of a stream; any number gives the same result


@dataclass(frozen=True)
class Indexed:
    count: int
    read: Callable[[Sequence[int]], Samples]

    @classmethod
    def of(cls, data: Any, labels: Any, truth: ReadTruth | None = None) -> "Indexed":
        """Only what cannot be indexed, a DataLoader or a stream, is copied into memory."""
        # It refuses what is no data.
        stream = chunks(data, labels, lambda entries: COPIED_AT_ONCE, truth=truth)
        if isinstance(data, ImageSet):
            return cls(len(data), data.read)
        if isinstance(data, Tensor | np.ndarray):
            whole = Samples.checked(data, labels, truth)
        elif (
            isinstance(data, DataLoader | IterableDataset)
            or not isinstance(data, Sized)
            or not data
        ):
            whole = Samples.joined(list(stream))
        else:
            items: Any = data

            def read(rows: Sequence[int]) -> Samples:
                batch = collated([items[row] for row in rows])
                return Samples.checked(*inputs_and_labels(batch), truth)

            return cls(len(data), read)
        return cls(len(whole), lambda rows: whole[list(rows)])

    def inputs(self, rows: Sequence[int]) -> DataLoader[Any]:
        """Those rows in batches, without their labels."""
        places: Any = rows
        return DataLoader(places, 64, collate_fn=lambda batch: self.read(batch).inputs)


def random_split(count: int, held: int, seed: int) -> tuple[list[int], list[int]]:
    """The rows to use, and those held out. At random, since data is often sorted by class."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(int(seed))).tolist()
    return order[held:], sorted(order[:held])
