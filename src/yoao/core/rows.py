"""Selecting rows, so that an attack can drop the finished ones in one line."""

from typing import Self

from torch import Tensor


def where(condition: Tensor) -> Tensor:
    """The indices of the rows for which `condition` holds."""
    return condition.nonzero()[:, 0]


class Rows:
    """A base for dataclasses whose fields are tensors, or other such records."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(*(values[rows] for values in vars(self).values()))

    def __setitem__(self, rows: Tensor, other: Self) -> None:
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            ours[rows] = theirs

    def where(self, condition: Tensor, other: Self) -> Self:
        """A record with the entries of `other` where `condition` holds."""

        def choose(ours: Tensor, theirs: Tensor) -> Tensor:
            return theirs.where(condition.view(-1, *[1] * (ours.ndim - 1)), ours)

        return type(self)(*map(choose, vars(self).values(), vars(other).values()))
