"""Entries that are not pixels: each has a range of its own, and may be whole or fixed."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.samples import as_tensor

RANGE_TOLERANCE = 1e-6  # of a range's ends, which single precision may have rounded


@dataclass(frozen=True, eq=False)
class Features:
    """Each tensor has the shape of one input, or broadcasts to it."""

    ranges: tuple[Tensor, Tensor] | None = None  # the lows and the highs, in double precision
    whole: Any = None  # as the caller chose them: a mask, or a list of indices or names
    fixed: Any = None
    names: Sequence[str] = ()

    def name(self, entry: int) -> str:
        return str(self.names[entry]) if self.names else f"feature {entry}"

    def ends(self, shape: Sequence[int]) -> tuple[Tensor, Tensor] | None:
        """The low and the high of each entry."""
        if self.ranges is None:
            return None
        low, high = (for_each_entry(end, shape, "bounds") for end in self.ranges)
        return low, high

    def chosen(self, kind: str, shape: Sequence[int]) -> Tensor:
        """For each entry, whether it is among the "whole" or the "fixed" ones."""
        given, found = getattr(self, kind), torch.zeros(tuple(shape), dtype=torch.bool).flatten()
        if given is None:
            return found
        if not isinstance(given, Tensor):
            listed = [given] if isinstance(given, str | Integral) else given
            given = np.array([self._index(name, kind) for name in listed])
        picked = as_tensor(given, f"{kind} features").cpu()
        if picked.dtype == torch.bool:
            return for_each_entry(picked, shape, kind)
        places = picked.flatten().tolist()
        fitting = all(isinstance(p, int) and -len(found) <= p < len(found) for p in places)
        if not fitting or len(set(places)) < len(places):
            raise InputError(
                f"{kind} lists {places[:8]}, but an input has {len(found)} features; give each "
                "feature's index or name once, or a mask of True and False."
            )
        found[places] = True
        return found

    def _index(self, name: Any, kind: str) -> Any:
        names = list(map(str, self.names))
        if not isinstance(name, str):
            return name
        if name not in names and name.isdecimal() and not names:  # from the command
            return int(name)
        if name not in names:
            known = f"choose from {', '.join(names[:30])}" if names else "give its index"
            raise InputError(f"There is no feature named {name!r} to be {kind}; {known}.")
        return names.index(name)

    def check(self, x: Tensor, ends: tuple[Tensor, Tensor] | None, whole: Tensor) -> None:
        """`x` has flat inputs. Entries that are not finite pass, as their rows are invalid."""
        x = x.cpu().double()
        if len(odd := (whole & x.isfinite() & (x != x.round())).nonzero()):
            row, entry = odd[0].tolist()
            raise InputError(
                f"{self.name(entry)} is declared whole, but an input has {x[row, entry]:.7g}; "
                "round it, or leave it out of the whole features."
            )
        if ends is None:
            return
        low, high = ends
        slack = RANGE_TOLERANCE * low.abs().maximum(high.abs())
        if len(outside := (x.isfinite() & ((x < low - slack) | (x > high + slack))).nonzero()):
            row, entry = outside[0].tolist()
            raise InputError(
                f"{self.name(entry)} is {x[row, entry]:.7g} in an input, outside its range of "
                f"{low[entry]:.7g} to {high[entry]:.7g}; widen that range."
            )
        if len(odd := (whole & ((low != low.round()) | (high != high.round()))).nonzero()):
            entry = int(odd[0])
            raise InputError(
                f"{self.name(entry)} is declared whole, but its range is {low[entry]:.7g} to "
                f"{high[entry]:.7g}; give whole numbers for its ends."
            )


def own_ranges(bounds: Any) -> tuple[Tensor, Tensor] | None:
    """The lows and the highs, if `bounds` has more than one of either."""
    if not hasattr(bounds, "__len__") or isinstance(bounds, str) or len(bounds) != 2:
        return None
    if not any(hasattr(end, "__len__") and getattr(end, "ndim", 1) for end in bounds):
        return None
    low, high = (as_tensor(end, "bounds").cpu().double() for end in bounds)
    try:
        ordered = bool((low <= high).all()) and bool((high - low).isfinite().all())
    except RuntimeError:  # Their shapes differ.
        ordered = False
    if not ordered:
        raise InputError(
            "bounds must be (lows, highs), with a finite low and a high that is no lower for each "
            "feature, since budgets are shares of each range."
        )
    return low, high


def for_each_entry(values: Tensor, shape: Sequence[int], name: str) -> Tensor:
    if len(shape) == 3 and values.shape == (shape[0],):  # one for each channel
        values = values.view(-1, 1, 1)
    try:
        return values.expand(1, *shape).flatten()
    except RuntimeError as error:
        raise InputError(
            f"{name} has shape {tuple(values.shape)}, but an input has shape {tuple(shape)}; "
            "give an entry for each feature."
        ) from error
