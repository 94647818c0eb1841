"""The iteration inside `tight`: linearise at the current point, and solve again from x."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yoao.attacks.crossing import find_crossing
from yoao.core.best import Best
from yoao.core.norms import L0, L1, TINY, dot, unit
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import Rows, where


@dataclass(frozen=True)
class Schedule:
    """How a norm's iteration starts and ends."""

    weight: tuple[float, float]  # of the newest gradient in the average
    softness: tuple[float, float] | None  # of the ray; see Norm.schedule
    smoothing: float  # of the first gradients; it falls to 0
    first_step: float = 0.05  # the longest, relative to changing every entry by the whole range
    cooled: float = 0.65  # the share of the steps after which only one rival is pulled on


SCHEDULES = {
    "l2": Schedule((0.9, 0.1), None, 0.3),
    "linf": Schedule((0.8, 0.04), (0.4, 0.1), 0.2, first_step=0.15, cooled=0.4),
    "l1": Schedule((0.5, 0.02), (50.0, 0.13), 2.0),
    "l0": Schedule((0.5, 0.05), (10.0, 0.1), 2.0),
}
# These were tuned on CIFAR-10 and ImageNet ResNets.
FIRST_WARMTH = 0.35  # the soft margin's temperature, as a share of the clean margin
AGREEMENT_WEIGHT = 0.3  # of the newest cosine in the running mean
LEAST_COSINE = 0.3  # A gradient that is further off the average would overstate the rate.
FIRST_TRUST, LAST_TRUST = 1.5, 1.05  # the factor by which a step may change the distance
MEMORY_STEPS, MOST_HASTE = 20, 2.7  # Under so many steps, new gradients count up to so much more.
# The agreement at which a new gradient gets its full weight rises with the steps, within a range.
DEMANDED_AT_FIRST, DEMANDED_A_STEP, DEMANDED_RANGE = 0.2, 0.012, (0.3, 0.6)
LEAST_CREDIT = 0.39  # Its square is the share of that weight that any gradient gets.
SMALLEST_ENTRY = 0.02  # of the range; under it, an L1 ray is softened no further
TOLERANCE = 0.003  # of the final distance


def schedule(problem: Problem) -> Schedule:
    return SCHEDULES[problem.threat.norm.name]


@dataclass
class State(Rows):
    u: Tensor  # the current point
    direction: Tensor  # the average of the unit gradients, itself of length 1
    rate: Tensor  # how fast the margin falls along it
    agreement: Tensor  # a running mean of the cosine between it and the next gradient
    margin: Tensor  # at the point before u
    t: Tensor  # where u is on its ray
    steps: Tensor  # how many gradients this row may take in all


class Nearest:
    """The nearest adversarial point of each row so far."""

    def __init__(self, problem: Problem) -> None:
        self.threat, self._best = problem.threat, Best.none(problem.x)
        self.points, self.distance = self._best.points, self._best.score

    def offer(self, rows: Tensor, points: Tensor, adversarial: Tensor) -> None:
        distance = self.threat.norm.size(points - self.threat.x[rows])
        self._best.offer(rows, Best(points, distance.where(adversarial, math.inf)))


def begin(problem: Problem, gradient: Tensor, steps: Tensor) -> State:
    """The linear model's answer to the gradient at x, or a modest step if that is far away."""
    direction, rate = unit(problem.threat.masked(-gradient))
    ray = soft_ray(problem, direction, torch.zeros_like(rate))
    margin = problem.goal.margin(problem.clean)
    t, _ = ray.reach(margin / rate)
    # A tiny gradient puts the linear boundary anywhere.
    whole = scale(problem) * ray.threat.norm.size(torch.ones_like(direction[0]))
    t = within(ray, t, torch.zeros_like(whole), schedule(problem).first_step * whole)
    return State(ray.at(t), direction, rate, torch.full_like(rate, math.nan), margin, t, steps)


def advance(
    problem: Problem, state: State, step: int, rows: Tensor, best: Nearest, smoothing: float
) -> State:
    """Takes the gradient at u, averages it in, and moves u to the new linear boundary."""
    progress = ((step - 1) / (state.steps - 2).clamp(min=1)).to(state.rate)
    # Early steps pull on several rivals at the price of one gradient.
    warmth = FIRST_WARMTH * (1 - progress / schedule(problem).cooled).clamp(min=0) + 1e-4
    temperature = warmth * problem.goal.margin(problem.clean)
    margin, gradient, size = look(problem, state.u, rows, best, temperature, smoothing)

    cosine = dot(state.direction, gradient)
    agreement = state.agreement.lerp(cosine, AGREEMENT_WEIGHT).where(
        ~state.agreement.isnan(), cosine
    )
    weight = newest_weight(problem, progress, agreement, state.steps)
    direction, _ = unit(state.direction.lerp(gradient, weight[:, None]))
    rate = size / dot(direction, gradient).clamp(LEAST_COSINE, 1)

    # A minimal perturbation is parallel to the normal at its end, so solve from x, not from u.
    ray = soft_ray(problem, direction, progress, state.u)
    t, _ = ray.reach(dot(direction, state.u - problem.x) + margin / rate, state.t)
    distance = ray.threat.distance(state.u)
    trust = FIRST_TRUST + (LAST_TRUST - FIRST_TRUST) * progress
    longest = (distance * trust).clamp(min=problem.threat.level)
    if not best.threat.has_whole_distances:
        longest = longest.minimum(best.distance[rows])
    t = within(ray, t, distance / trust, longest)
    return State(ray.at(t), direction, rate, agreement, margin, t, state.steps)


def newest_weight(problem: Problem, progress: Tensor, agreement: Tensor, steps: Tensor) -> Tensor:
    """Averaging smooths a network's facets. The more they disagree, the longer the memory."""
    first, last = schedule(problem).weight
    # A short run has no time for a long memory.
    end = (MEMORY_STEPS * last / steps).clamp(last, MOST_HASTE * last)
    demanded = (DEMANDED_AT_FIRST + DEMANDED_A_STEP * steps).clamp(*DEMANDED_RANGE)
    return (first + (end - first) * progress) * (agreement / demanded).clamp(LEAST_CREDIT, 1) ** 2


def look(
    problem: Problem,
    u: Tensor,
    rows: Tensor,
    best: Nearest,
    temperature: Tensor | None = None,
    smoothing: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The margin at u, and the direction and size of its steepest descent."""
    logits, gradient = problem.margin_gradient(u, temperature, smoothing)
    if problem.threat.levels == best.threat.levels:
        best.offer(rows, u, problem.surely_reached(logits))
    return problem.goal.margin(logits).nan_to_num(0), *unit(problem.threat.masked(gradient.neg_()))


def finish(problem: Problem, state: State, best: Nearest) -> None:
    """Finds the true crossing along the last direction."""
    gradient = state.direction * state.rate[:, None]
    gain = dot(gradient, state.u - problem.x).clamp(min=TINY)
    # The hard ray is exact where the model is linear, and the soft one is better where it is not.
    rays = [Ray.up(gradient, problem.threat)]
    if schedule(problem).softness and not problem.threat.has_whole_distances:
        rays.append(soft_ray(problem, gradient, torch.ones_like(gain), state.u))
    for ray in rays:
        points, found = find_crossing(problem, ray, gain, 1.01 * gain, tolerance=TOLERANCE)
        best.offer(problem.all_rows(), points, found)


def soft_ray(problem: Problem, direction: Tensor, progress: Tensor, u: Tensor | None = None) -> Ray:
    """The ray up `direction`, which hardens as the run goes on. `u` is the current point."""
    threat, softness = problem.threat, schedule(problem).softness
    if softness is None:
        return Ray.up(direction, threat)
    first, last = softness[0], torch.full_like(progress, softness[1])
    if u is not None and isinstance(threat.norm, L1):
        # Where the entries of a perturbation are small, noise in the gradient would swamp them.
        delta = u - problem.x
        entry = dot(delta, delta) / threat.norm.size(delta).clamp(min=TINY) / scale(problem)
        last = last / entry.clamp(min=SMALLEST_ENTRY)
    ray = Ray.up(direction, threat, (first * (last / first) ** progress)[:, None])
    # A count of entries cannot be varied smoothly, so a soft L0 ray is measured in L1.
    return replace(ray, threat=replace(threat, norm=L1())) if isinstance(threat.norm, L0) else ray


def within(ray: Ray, t: Tensor, shortest: Tensor, longest: Tensor) -> Tensor:
    length = ray.length(t)
    allowed = length.clamp(shortest, longest)
    if len(rows := where(allowed != length)):
        t = t.index_copy(0, rows, ray[rows].go(allowed[rows], t[rows], tolerance=0.002))
    return t


def scale(problem: Problem) -> Tensor:
    """The width of the inputs' range."""
    if problem.threat.bounds:
        return torch.full_like(problem.x[:, 0], problem.threat.span)
    width = problem.x.amax(1) - problem.x.amin(1)
    return width.where(width > 0, 1)
