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
GAIN_PENALTY = 0.25  # A stretch that lowers the margin by less of its gain is not worth keeping.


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

    def add(self, trial: Trial, confirmed: bool) -> "Bracket":
        crossed = trial.margin < 0
        far = self.far.where(crossed, trial) if confirmed else self.far
        return Bracket(self.start, self.near.where(~crossed, trial), far, trial)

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
    problem: Problem, ray: Ray, margin: Tensor, first: Tensor, *, tolerance: float,
    guess: Tensor | None = None, trials: int = 14, patience: float = math.inf, scout: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Points just beyond the crossing, and which rows have one.

    `margin` is that at the ray's start, and `first` the gain to try first, near t = `guess`.
    A row stops when another trial would save under `tolerance` of its distance. A row whose ray
    does not cross, or is not expected to within `patience` times `first`, gets its most promising
    point. The trials go to the caller's own model, so the last successful one is also the example's
    confirmation. If `scout`, the first goes to the tuned view, since it is seldom the last.
    """
    whole, rows, zero = ray, problem.all_rows(), torch.zeros_like(margin)
    ends, found = zero.clone(), torch.zeros_like(margin, dtype=torch.bool)
    start, promise = Trial(zero, zero, zero, margin), zero + torch.inf
    bracket = Bracket(start, start, Trial(promise, promise, promise, zero), start)
    t = ray.aim(first, None, promise, guess, tolerance / 12)
    gain, points = ray.gain(t), ray.at(t)
    distance = ray.threat.distance(points)
    for number in range(trials):
        if confirmed := bool(number or not scout):
            margin = problem.goal.margin(problem.judge(points))
        else:
            estimate = problem.goal.margin(problem.oracle.estimates(points, problem.rows))
            margin = problem.steadied(estimate, margin - gain)
        trial = Trial(t, gain, distance, margin := margin.nan_to_num(torch.inf))
        previous, bracket = bracket.last, bracket.add(trial, confirmed)
        score = margin + GAIN_PENALTY * gain
        kept = (margin < 0) | (~bracket.closed & (score < promise))
        ends[rows], found[rows] = t.where(kept, ends[rows]), bracket.closed

        root = bracket.root(previous, bracket.last)
        may_be_wild = guess is None and number == scout
        t, gain, points, distance = next_trial(ray, bracket, root, tolerance, may_be_wild)
        # A crossing far past the first guess is far from minimal too, and worth less polish.
        slack = tolerance * (bracket.far.gain / first[rows]).clamp(1, 2) ** 2
        saves = distance * (1 + slack) < bracket.far.distance
        expected = root.where(root > bracket.near.gain, GROWTH**2 * bracket.near.gain)
        hopeful = bracket.closed | (margin < 0) | ~(expected > patience * first[rows])
        # The view's word ends no search.
        untried = (gain > bracket.near.gain) | (not confirmed)
        if not len(left := where(saves & hopeful & untried)):
            break
        if len(left) < len(rows):
            problem, ray, bracket = problem[left], ray[left], bracket[left]
            state = rows, promise, score, t, gain, points, distance
            rows, promise, score, t, gain, points, distance = (values[left] for values in state)
        promise = promise.minimum(score)
    return whole.at(ends), found


def next_trial(
    ray: Ray, bracket: Bracket, root: Tensor, tolerance: float, may_be_wild: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Its t, gain, point and distance. After a tiny gradient, the last t is no guide to it."""
    aim, last = bracket.next_gain(root, tolerance), bracket.last
    doubtful = bracket.closed & ~bracket.is_believable()
    longest = (bracket.far.distance / 2).where(doubtful, torch.inf)
    guess = None if may_be_wild and doubtful.any() else ray.scaled(last.t, aim / last.gain)
    t = ray.aim(aim, None, longest, guess, tolerance / 8)
    if ray.threat.has_whole_distances:
        # A few percent in gain can be worth a whole level or entry.
        whole = t.minimum(bracket.far.t).ceil() - 1
        t = whole.where((whole > bracket.near.t) & (whole * (1 + 2 * tolerance) >= t), t)
    points = ray.at(t)
    return t, ray.gain(t), points, ray.threat.distance(points)
