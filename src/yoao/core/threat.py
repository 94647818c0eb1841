"""What an attack may change."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.norms import L0, L1, L2, Linf, Norm, SmoothNorm
from yoao.core.rows import where

# Single-precision error that a value may carry and still count as on the grid, in levels.
GRID_TOLERANCE = 1e-3


def span_of(bounds: tuple[float, float] | None) -> float:
    """The width of the valid range: the unit of lengths that papers give for [0, 1]."""
    return bounds[1] - bounds[0] if bounds else 1.0


@dataclass(frozen=True)
class Threat:
    """The points allowed around each row of `x`, which is flat: (rows, entries)."""

    x: Tensor
    norm: Norm
    eps: float | None = None
    bounds: tuple[float, float] | None = (0.0, 1.0)
    levels: int | None = None
    mask: Tensor | None = None
    limit: Tensor | None = None  # for each row, the furthest that a ray may move any entry
    # Inputs such as k·(1/255) miss k/255 by a rounding error, which must not count as a change.
    nearly_on_grid: bool = False
    radii: Tensor | None = None  # a budget for each row, in place of `eps`, which is their largest
    spacing: Tensor | None = None  # for each entry, the step of a whole number, or 0 if continuous

    def __getitem__(self, rows: Tensor) -> "Threat":
        per_row = self.mask, self.limit, self.radii
        mask, limit, radii = (None if values is None else values[rows] for values in per_row)
        return replace(self, x=self.x[rows], mask=mask, limit=limit, radii=radii)

    @property
    def radius(self) -> float | Tensor:
        """The budget, in a form that broadcasts against points."""
        assert self.eps is not None
        return self.eps if self.radii is None else self.radii[:, None]

    @property
    def span(self) -> float:
        return span_of(self.bounds)

    @property
    def range(self) -> tuple[float, float]:
        if self.bounds is None:
            raise InputError("This method draws values from the valid range; give bounds.")
        return self.bounds

    @property
    def level(self) -> float:
        """The spacing of the grid, or 0 without one."""
        return self.span / (self.levels - 1) if self.levels else 0.0

    @property
    def is_discrete(self) -> bool:
        return bool(self.levels) or self.spacing is not None

    @property
    def has_whole_distances(self) -> bool:
        """Distances count entries or levels. A ray's t, rounded up, is then that count."""
        return isinstance(self.norm, L0) or (isinstance(self.norm, Linf) and bool(self.levels))

    def distance(self, points: Tensor) -> Tensor:
        return self.norm.size(points - self.x)

    def masked(self, gradients: Tensor) -> Tensor:
        """Gradients, (rows, entries) or (rows, k, entries), without what may not change."""
        if self.mask is None:
            return gradients
        return gradients * (self.mask if gradients.ndim == 2 else self.mask[:, None])

    def room(self, direction: Tensor) -> Tensor:
        """How far each entry may move with the sign of `direction`, the budget aside."""
        if self.bounds:
            low, high = self.bounds
            # Arithmetic, as it runs several times faster than `where` on a CPU.
            room = direction.sign().clamp_(min=0).mul_(high - low).add_(low).sub_(self.x).abs_()
        elif isinstance(self.norm, SmoothNorm):
            room = torch.full_like(self.x, math.inf)
        else:  # The sparse norms fill one entry after another, so each needs an end.
            room = (100 * (self.x.abs().amax(-1, keepdim=True) + 1)).expand_as(self.x).clone()
        if self.limit is not None:
            room = room.minimum(self.limit[:, None])
        return room if self.mask is None else room.masked_fill_(~self.mask, 0)

    def project(self, points: Tensor) -> Tensor:
        """Allowed points close to `points`. Allowed points are returned as they are."""
        if boxed := self.eps is not None and isinstance(self.norm, Linf):
            points = points.maximum(self._box[0]).clamp_(max=self._box[1])
        points = self._make_valid(points)
        if self.eps is None or (boxed and not self.is_discrete):
            return points
        over = where(~self._within_budget(points))
        if len(over):
            points = points.index_copy(0, over, self[over]._shrink(points[over]))
        return points

    def nearest(self, points: Tensor) -> Tensor:
        """As `project`, for the iterates of a search. In L1 it wastes no budget on the range."""
        if self.eps is None or not isinstance(self.norm, L1 | L2):
            return self.project(points)
        if isinstance(self.norm, L1):
            delta = points - self.x
            delta = self.norm.shrink_within(delta, self.radius, self.room(delta))
        else:
            delta = self.norm.shrink(self._make_valid(points) - self.x, self.radius)
        # Off the grid, only rounding can leave that outside, and the verifier sees to it.
        return (self.project if self.is_discrete else self._make_valid)(self.x + delta)

    @cached_property
    def continuous(self) -> "Threat":
        return replace(self, levels=None, spacing=None)

    def scaled(self, factor: float) -> "Threat":
        """With another budget, and off the grid of levels."""
        assert self.eps is not None
        radii = None if self.radii is None else factor * self.radii
        return replace(self, eps=factor * self.eps, radii=radii, levels=None)

    def allows(self, points: Tensor) -> Tensor:
        return (self._make_valid(points) == points).all(-1) & self._within_budget(points)

    def snap(self, points: Tensor) -> Tensor:
        """The nearest grid values, bit for bit what `pixels / 255` gives for a saved image."""
        assert self.bounds and self.levels
        low, steps = self.bounds[0], self.levels - 1
        divisor = points.new_full((), steps)  # CUDA would multiply by a reciprocal.
        if self.bounds == (0, 1):
            return (points * steps).round_().div_(divisor)
        return (
            (points - low).mul_(steps / self.span).round_().mul_(self.span).div_(divisor).add_(low)
        )

    def _make_valid(self, points: Tensor) -> Tensor:
        if self.bounds:
            points = points.clamp(*self.bounds)
        if self.levels:
            points = self.snap(points)
            if self.nearly_on_grid:
                points = self.x.where(points == self.snap(self.x), points)
        if self.spacing is not None:
            whole = self.spacing > 0
            moved = (
                self.x + ((points - self.x) / self.spacing.where(whole, 1)).round() * self.spacing
            )
            points = (moved.clamp(*self.bounds) if self.bounds else moved).where(whole, points)
        return points if self.mask is None else points.where(self.mask, self.x)

    def _within_budget(self, points: Tensor) -> Tensor:
        distance = self.distance(points)
        return distance.isfinite() if self.eps is None else distance <= self._reach

    @cached_property
    def _box(self) -> tuple[Tensor, Tensor]:
        return self.x - self.radius, self.x + self.radius

    @cached_property
    def _reach(self) -> Tensor:
        """The budget, and the rounding from adding a perturbation to x and taking x away again."""
        largest = self.x.abs().amax(-1, keepdim=True)
        return (self.radius + torch.finfo(self.x.dtype).eps * (4 * self.radius + largest))[:, 0]

    def _shrink(self, points: Tensor) -> Tensor:
        delta = points - self.x
        if isinstance(self.norm, Linf):  # Only rounding to the grid can have left the box.
            excess = delta.abs() > self._reach[:, None]
            step = self.level if self.spacing is None else self.spacing
            return self._make_valid(points - delta.sign() * excess * step)
        delta = self.norm.shrink(delta, self.radius)
        # Rounding can undo the projection: find the largest share of it that still fits.
        fits = self._within_budget(points := self._make_valid(self.x + delta))
        if fits.all():
            return points
        share = fits.to(delta.dtype)
        for halving in range(1, 15):
            trial = (share + 0.5**halving).clamp(max=1)
            fits = self._within_budget(self._make_valid(self.x + trial[:, None] * delta))
            share = trial.where(fits, share)
        return self._make_valid(self.x + share[:, None] * delta)
