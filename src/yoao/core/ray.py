"""The cheapest allowed points that climb a linear function, from nothing to saturation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from yoao.core.norms import L2, TINY, SmoothNorm, dot
from yoao.core.threat import Threat

# A search for a t goes in rounds, and looks at its progress only after each few, or never: a GPU
# has to wait for a look. Stairs take one more round, and the sparse norms' thresholds many.
ROUNDS, SPARSE_ROUNDS, MOST_LOOKS = 3, 9, 10
MOST_GROWTH, MOST_BLIND_GROWTH = 128, 8  # of t in one round
POWER_ON_GRID = 3  # As entries take their first level, the gain grows about as this power of t.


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
        gain = gain.clamp(min=TINY)
        guess = self._first_guess(gain * (1 + tolerance / 2)) if guess is None else guess
        t, share = self._solve(lambda t: self.gain(t) / gain, guess, tolerance, MOST_LOOKS)
        return t, share * gain

    def go(self, distance: Tensor, guess: Tensor, tolerance: float = 0.01) -> Tensor:
        """The t at `distance` from x, or a little further."""
        distance = distance.clamp(min=TINY)
        return self._solve(lambda t: self.length(t) / distance, guess, tolerance, MOST_LOOKS)[0]

    def aim(
        self, gain: Tensor, shortest: Tensor | None, longest: Tensor, guess: Tensor | None = None,
        tolerance: float = 0.004,
    ) -> Tensor:  # fmt: skip
        """The t that gains about `gain`, within those distances from x.

        With a `guess` that is near it, as in a loop, there is no look at the progress.
        """
        gain, looks = gain.clamp(min=TINY), MOST_LOOKS * (guess is None)

        def share(t: Tensor) -> Tensor:
            moves = self._moves(t)
            length = self.threat.norm.size(moves) * (self.threat.level or 1.0)
            gained = moves.mul_(self.slope).sum(-1) / gain
            gained = gained if shortest is None else gained.fmin(length / shortest)
            return gained.fmax(length / longest)

        guess = self._first_guess(gain * (1 + tolerance / 2)) if guess is None else guess
        return self._solve(share, guess, tolerance, looks)[0]

    def scaled(self, t: Tensor, factor: Tensor) -> Tensor:
        """A guess at the t that gains `factor` times as much."""
        return t * factor ** (1 / self._power)

    @property
    def _power(self) -> int:
        return POWER_ON_GRID if self.threat.levels and isinstance(self.threat.norm, L2) else 1

    def _solve(
        self, share: Callable[[Tensor], Tensor], t: Tensor, tolerance: float, looks: int
    ) -> tuple[Tensor, Tensor]:
        """The least t found at which a growing `share` is 1 or more, and that share.

        It is a safeguarded secant search on the logarithms, in which a share is near a line. A ray
        that saturates first gives its far end.
        """
        rounds = ROUNDS + bool(self.threat.levels or not isinstance(self.threat.norm, L2))
        rounds = rounds if isinstance(self.threat.norm, SmoothNorm) else SPARSE_ROUNDS
        growth = MOST_GROWTH if looks else MOST_BLIND_GROWTH
        t = t.nan_to_num(1).clamp(TINY, 1 / TINY)
        low, high = torch.zeros_like(t), torch.full_like(t, torch.inf)
        last_t, last = kept_t, kept = t, low
        power = torch.full_like(t, self._power)
        busy = torch.ones_like(t, dtype=torch.bool)
        for number in range(1, (end := rounds * max(looks, 1)) + 1):
            got = share(t)
            enough, open_ended, moved = got >= 1, high.isinf(), got > 0
            keep = busy & (enough | open_ended)
            kept_t, kept = t.where(keep, kept_t), got.where(keep, kept)
            if number == end:
                break
            low, high = low.where(enough, t), t.where(enough, high)
            busy &= ~(enough & (got <= 1 + tolerance))
            if looks:
                saturated = open_ended & moved & (got <= last) & (t > 100 * last_t)
                # On the grid a share has stairs, and one that repeats has few left to choose from.
                narrow = high / low <= torch.where(
                    got == last, 1 + 4 * tolerance, 1 + tolerance / 16
                )
                busy &= ~(saturated | narrow | (t >= 1 / TINY))
                if number % rounds == 0 and not busy.any():
                    break
            if number > 1:
                power = (
                    ((got / last).log() / (t / last_t).log()).nan_to_num(1, 1, 1).clamp(min=1e-6)
                )
            factor = ((1 + tolerance / 2) / got).pow(power.reciprocal()).clamp(1 / 8, growth)
            if number > 1:  # A secant along one stair is flat, and would leap.
                most = (4 * (t / last_t).log().abs() + 2 * got.log().abs() + 0.01).exp()
                factor = factor.clamp(1 / most, most)
            # Where nothing has moved yet, the share is 0 and gives no slope.
            proposal = t * factor.where(moved, 2.0)
            inside = (proposal > low) & (proposal < high) & moved
            midpoint = (low.sqrt() * high.sqrt()).where(low > 0, high / 2)
            last_t, last = t, got
            t = proposal.where(inside | high.isinf(), midpoint).clamp(max=1 / TINY)
        return kept_t, kept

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
