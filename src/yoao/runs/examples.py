"""A run folder's examples, which are read only when they are asked for."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.store.finished import Images

ReadInputs = Callable[[Sequence[int]], Tensor]  # the clean inputs at these places


def places_of(index: Any, count: int) -> list[int]:
    """The places that an integer, a slice, a list of places or a Boolean mask picks."""
    if isinstance(index, slice):
        return list(range(count)[index])
    chosen = np.asarray(index.cpu() if isinstance(index, Tensor) else index)
    if chosen.dtype == bool and chosen.shape == (count,):
        return np.flatnonzero(chosen).tolist()
    if (
        isinstance(index, tuple)
        or chosen.ndim > 1
        or (chosen.size and chosen.dtype.kind not in "iu")
    ):
        raise InputError(
            f"An index of shape {chosen.shape} and type {chosen.dtype} picks none of {count} "
            "inputs; give an integer, a slice, a list of places or a mask with an entry for each."
        )
    return [range(count)[place] for place in chosen.reshape(-1).tolist()]


@dataclass(frozen=True, repr=False, eq=False)
class Examples:
    """Stands in for a tensor: an index reads just those files, and any other use reads them all.

    An input that has no file gives NaN, or the input itself where the data is at hand.
    """

    images: Images
    files: Sequence[str]
    places: Sequence[int]  # among the run's inputs
    blank: Tensor  # one input's shape and type
    inputs: ReadInputs | None = None
    stacked: bool = True  # A detector's images have sizes of their own, and come as a list.

    def __len__(self) -> int:
        return len(self.places)

    def __repr__(self) -> str:
        return f"Examples({len(self)} inputs, read from their files when indexed)"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"inputs": None}  # The data stays behind.

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), *self.blank.shape])

    @property
    def dtype(self) -> torch.dtype:
        return self.blank.dtype

    def at(self, rows: Sequence[int]) -> "Examples":
        return replace(self, places=[self.places[row] for row in rows])

    def _read(self, place: int) -> Tensor:
        if self.files[place]:
            return self.images[self.files[place]]
        if self.inputs:
            return self.inputs([place])[0].to("cpu", self.dtype, copy=True)
        return torch.full_like(self.blank, math.nan)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self._read, self.places)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if first is None or first is Ellipsis:
            return self[:][index]
        chosen = self.at(places_of(first, len(self)))
        if not isinstance(first, slice | list) and not np.ndim(first):
            return next(iter(chosen))[(*rest,)]
        if not self.stacked:
            return list(chosen)
        batch = self.blank.new_empty(chosen.shape)
        for row, example in enumerate(chosen):
            if example.shape != self.blank.shape:
                raise InputError("These examples have sizes of their own; index one at a time.")
            batch[row] = example
        return batch[(slice(None), *rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self[:], dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self[:], name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def read(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(read, value))
            return value[:] if isinstance(value, cls) else value

        return func(*read(args), **{name: read(value) for name, value in (kwargs or {}).items()})


def on_the_tensor(operator: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self[:], operator)(*others)


# Python looks for operators on the class, where __getattr__ is not asked.
for name in "add radd sub rsub mul rmul truediv neg eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Examples, f"__{name}__", on_the_tensor(f"__{name}__"))
