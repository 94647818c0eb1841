"""Selecting rows, so that an attack can drop the finished ones in one line."""

from typing import Any, Self

from torch import Tensor


def where(condition: Tensor) -> Tensor:
    """The indices of the rows for which `condition` holds. A GPU has to wait for this."""
    return condition.nonzero()[:, 0]


def choose(condition: Tensor, chosen: Any, otherwise: Any) -> Any:
    """Row by row, without a wait. A task's own type of output needs `ndim` and `where`."""
    return chosen.where(condition.view(-1, *[1] * (chosen.ndim - 1)), otherwise)


class Rows:
    """A base for dataclasses whose fields are tensors, or other such records."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(*(values[rows] for values in vars(self).values()))

    def __setitem__(self, rows: Tensor, other: Self) -> None:
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            ours[rows] = theirs

    def where(self, condition: Tensor, other: Self) -> Self:
        """A record with the entries of `other` where `condition` holds."""
        pairs = zip(vars(other).values(), vars(self).values(), strict=True)
        return type(self)(*(choose(condition, theirs, ours) for theirs, ours in pairs))
