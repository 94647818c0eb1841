"""The cheapest allowed points that climb a linear function, from nothing to saturation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from yoao.core.norms import TINY, dot
from yoao.core.rows import where
from yoao.core.threat import Threat


@dataclass(frozen=True)
class Ray:
    """The path p(t) from x up a gradient g. For L2 it is clip(x + t·g), rounded on the grid.

    The gain ⟨g, p(t) − x⟩ grows with t, and p(t) has the least norm for its gain.
    Lengths are held in grid levels where there is a grid, so that rounding is one operation.
    """

    threat: Threat
    sign: Tensor
    slope: Tensor
    speed: Tensor
    head_start: Tensor | None
    room: Tensor

    @classmethod
    def up(cls, gradient: Tensor, threat: Threat, softness: Tensor | None = None) -> "Ray":
        unit = threat.level or 1.0
        room = threat.room(gradient).div_(unit)
        if threat.levels:
            room.round_()
        slope = threat.masked(gradient).abs().mul_(unit)
        speed, head_start = threat.norm.schedule(slope, room, bool(threat.levels), softness)
        return cls(threat, gradient.sign().mul_(unit), slope, speed, head_start, room)

    def __getitem__(self, rows: Tensor) -> "Ray":
        if len(rows) == len(self.slope):
            return self
        slope = self.slope[rows]
        speed = slope if self.speed is self.slope else self.speed[rows]
        head_start = None if self.head_start is None else self.head_start[rows]
        return Ray(self.threat[rows], self.sign[rows], slope, speed, head_start, self.room[rows])

    def at(self, t: Tensor) -> Tensor:
        return self.threat.project(self._moves(t).mul_(self.sign).add_(self.threat.x))

    def gain(self, t: Tensor) -> Tensor:
        return self._moves(t).mul_(self.slope).sum(-1)

    def length(self, t: Tensor) -> Tensor:
        """The distance of p(t) from x."""
        return self.threat.norm.size(self._moves(t).mul_(self.sign))

    def reach(
        self, gain: Tensor, guess: Tensor | None = None, tolerance: float = 0.004
    ) -> tuple[Tensor, Tensor]:
        """The t that gains `gain` or a little more, and what it gains. No model is called."""
        guess = self._first_guess(gain * (1 + tolerance / 2)) if guess is None else guess
        return self._solve(Ray.gain, gain, guess, tolerance)

    def go(self, distance: Tensor, guess: Tensor, tolerance: float = 0.01) -> Tensor:
        """The t at `distance` from x, or a little further."""
        return self._solve(Ray.length, distance, guess, tolerance)[0]

    def _solve(
        self,
        measure: Callable[["Ray", Tensor], Tensor],
        wanted: Tensor,
        t: Tensor,
        tolerance: float,
    ) -> tuple[Tensor, Tensor]:
        """A safeguarded secant search on the logarithms, in which both measures are near a line.

        A ray that saturates before it has what is `wanted` gives its far end.
        """
        wanted, t = wanted.clamp(min=TINY), t.nan_to_num(1).clamp(TINY, 1 / TINY)
        found_t, found = t.clone(), torch.zeros_like(t)
        ray, rows = self, torch.arange(len(t), device=t.device)
        low, high = torch.zeros_like(t), torch.full_like(t, torch.inf)
        last_t, last = kept_t, kept = t, torch.zeros_like(t)
        busy = torch.ones_like(t, dtype=torch.bool)
        for _ in range(40):
            got = measure(ray, t)
            enough, open_ended = got >= wanted, high.isinf()
            keep = busy & (enough | open_ended)
            kept_t, kept = t.where(keep, kept_t), got.where(keep, kept)
            low, high = low.where(enough, t), t.where(enough, high)
            moved, excess = got > 0, got / wanted
            saturated = open_ended & moved & (got <= last) & (t > 100 * last_t)
            # On the grid a measure has stairs, and one that repeats has few left to choose from.
            narrow = high / low <= torch.where(got == last, 1 + 4 * tolerance, 1 + tolerance / 16)
            met = enough & (excess <= 1 + tolerance)
            busy &= ~(met | saturated | narrow | (t >= 1 / TINY))
            if not (remaining := int(busy.sum())):
                break
            power = ((got / last).log() / (t / last_t).log()).nan_to_num(1, 1, 1).clamp(min=1e-6)
            factor = (excess / (1 + tolerance / 2)).pow(-power.reciprocal()).clamp(1 / 8, 128)
            # Where nothing has moved yet, the measure is 0 and gives no slope.
            proposal = t * factor.where(moved, 2.0)
            inside = (proposal > low) & (proposal < high) & moved
            midpoint = (low.sqrt() * high.sqrt()).where(low > 0, high / 2)
            last_t, last, t = t, got, proposal.where(inside | high.isinf(), midpoint)
            if 2 * remaining <= len(busy):
                found_t[rows], found[rows], left = kept_t, kept, where(busy)
                state = torch.stack([wanted, low, high, last_t, last, kept_t, kept, t])[:, left]
                wanted, low, high, last_t, last, kept_t, kept, t = state
                ray, rows, busy = ray[left], rows[left], busy[left]
        found_t[rows], found[rows] = kept_t, kept
        return found_t, found

    def _first_guess(self, gain: Tensor) -> Tensor:
        rate = dot(self.slope, self.speed)
        # Exact for L2 and Linf, until an entry is clipped or rounded.
        t = (gain / rate).where(rate > 0, 1 / TINY)
        return t.maximum(0.7 / self.speed.amax(-1)) if self.threat.levels else t

    def _moves(self, t: Tensor) -> Tensor:
        moves = self.speed * t[:, None]
        if self.head_start is not None:
            moves.add_(self.head_start).clamp_(min=0)
        if self.threat.levels:
            moves.round_()
        return torch.minimum(moves, self.room, out=moves)
