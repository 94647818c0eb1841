"""Finds where a ray crosses the decision boundary, with forward passes only."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import Rows, where

GROWTH = 3.0  # the most that a trial may gain over the last, until the crossing is bracketed
# A trial aims past the root by this share, and by this much of its move from the last trial.
LEAST_OVERSHOOT, OVERSHOOT_A_MOVE = 0.003, 0.25
GAIN_PENALTY = 0.05  # Far points can have small margins merely because noise flattens all logits.


@dataclass
class Trial(Rows):
    """A place on the ray, what it gains by the linear model, and the true margin there."""

    t: Tensor
    gain: Tensor
    distance: Tensor
    margin: Tensor


@dataclass
class Bracket(Rows):
    start: Trial
    near: Trial  # the furthest trial short of the boundary
    far: Trial  # the nearest trial beyond it; infinite until there is one
    last: Trial

    @property
    def closed(self) -> Tensor:
        return self.far.t.isfinite()

    def add(self, trial: Trial) -> "Bracket":
        crossed = trial.margin < 0
        near, far = self.near.where(~crossed, trial), self.far.where(crossed, trial)
        return Bracket(self.start, near, far, trial)

    def root(self, a: Trial, b: Trial) -> Tensor:
        """The gain at which the margin reaches 0, by a secant.

        Margins flatten as a ray goes on, and fall nearly in a line against log(gain + 2·margin).
        """
        shift = 2 * self.start.margin
        u, v = (a.gain + shift).log(), (b.gain + shift).log()
        return (v + b.margin * (v - u) / (a.margin - b.margin)).exp() - shift

    def next_gain(self, root: Tensor, tolerance: float) -> Tensor:
        inside = (root > 0.999 * self.near.gain) & (root < self.far.gain)
        root = root.where(inside, self.root(self.near, self.far).where(self.closed, torch.inf))
        # Aim past the root, by less the less it is a guess.
        past = (
            min(LEAST_OVERSHOOT, tolerance / 2)
            + OVERSHOOT_A_MOVE * (root / self.last.gain - 1).abs()
        ).clamp(max=2 * tolerance)
        limit = self.far.gain.where(self.closed, GROWTH * self.last.gain)
        return torch.fmin(root * (1 + past), limit)

    def is_believable(self) -> Tensor:
        """Whether a secant can be trusted not to have jumped over a nearer crossing."""
        drop = (self.start.margin - self.far.margin) / self.far.gain
        linear = (drop > 0.5) & (drop < 1.5)
        return linear | (GROWTH * self.near.distance >= self.far.distance)


def find_crossing(
    problem: Problem,
    ray: Ray,
    margin: Tensor,
    first: Tensor,
    *,
    tolerance: float,
    trials: int = 14,
    patience: float = math.inf,
) -> tuple[Tensor, Tensor]:
    """Points just beyond the crossing, and which rows have one.

    `margin` is the margin at the ray's start, and `first` the gain to try first. A row stops when
    another trial would save under `tolerance` of its distance. A row whose ray does not cross,
    or not within `patience` times `first`, gets its most promising point. The trials go to the
    caller's own model, so the last successful one is also the example's confirmation.
    """
    ends, found = ray.threat.x.clone(), torch.zeros_like(margin, dtype=torch.bool)
    rows, zero = problem.all_rows(), torch.zeros_like(margin)
    start, promise = Trial(zero, zero, zero, margin), zero + torch.inf
    bracket = Bracket(start, start, Trial(promise, promise, promise, zero), start)
    t, gain = ray.reach(first, tolerance=tolerance / 12)
    points = ray.at(t)
    distance = ray.threat.distance(points)
    for _ in range(trials):
        margin = problem.goal.margin(problem.judge(points)).nan_to_num(torch.inf)
        previous, bracket = bracket.last, bracket.add(Trial(t, gain, distance, margin))
        score = margin + GAIN_PENALTY * gain
        kept = where((margin < 0) | (~bracket.closed & (score < promise)))
        ends[rows[kept]], found[rows] = points[kept], bracket.closed

        root = bracket.root(previous, bracket.last)
        t, gain, points, distance = next_trial(ray, bracket, root, tolerance)
        # A crossing far past the first guess is far from minimal too, and worth less polish.
        slack = tolerance * (bracket.far.gain / first[rows]).clamp(1, 2) ** 2
        saves = distance * (1 + slack) < bracket.far.distance
        hopeful = bracket.closed | (bracket.near.gain < patience * first[rows])
        left = where(saves & hopeful & (gain > bracket.near.gain))
        if not len(left):
            break
        problem, ray, bracket = problem[left], ray[left], bracket[left]
        state = rows, promise.minimum(score), t, gain, points, distance
        rows, promise, t, gain, points, distance = (values[left] for values in state)
    return ends, found


def next_trial(
    ray: Ray, bracket: Bracket, root: Tensor, tolerance: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Its t, gain, point and distance."""
    aim, last = bracket.next_gain(root, tolerance), bracket.last
    t, gain = ray.reach(aim, last.t * (aim / last.gain).sqrt(), tolerance / 8)
    if len(doubtful := where(bracket.closed & ~bracket.is_believable())):
        halfway = bracket.far.distance[doubtful] / 2
        t[doubtful] = t[doubtful].minimum(ray[doubtful].go(halfway, t[doubtful]))
        gain = ray.gain(t)
    if ray.threat.has_whole_distances:
        # A few percent in gain can be worth a whole level or entry.
        whole = t.minimum(bracket.far.t).ceil() - 1
        t = whole.where((whole > bracket.near.t) & (whole * (1 + 2 * tolerance) >= t), t)
        gain = ray.gain(t)
    points = ray.at(t)
    return t, gain, points, ray.threat.distance(points)
