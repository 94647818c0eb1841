"""The iteration inside `tight`: linearise at the current point, and solve again from x."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yoao.attacks.crossing import find_crossing
from yoao.attacks.once import evened
from yoao.core.best import Best
from yoao.core.norms import L0, L1, L2, TINY, dot, unit
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import Rows


@dataclass(frozen=True)
class Schedule:
    """How a norm's iteration starts and ends."""

    weight: tuple[float, float] | None  # of the newest gradient in the average; see `turned`
    softness: tuple[float, float] | None  # of the ray; see Norm.schedule
    smoothing: float  # of the first gradients; it falls to 0
    first_step: float = 0.05  # the longest, relative to changing every entry by the whole range
    first_share: float = 1.0  # of the linear model's way. A start that is too far out stays astray.
    warmth: float = 0.35  # the soft margin's first temperature, as a share of the clean margin
    cooled: float = 0.65  # the share of the steps after which only one rival is pulled on


SCHEDULES = {
    "l2": Schedule(None, None, 0.3, first_share=0.4, warmth=0.5, cooled=0.5),
    "linf": Schedule((0.8, 0.04), (0.4, 0.1), 0.2, first_step=0.15, cooled=0.4),
    "l1": Schedule((0.5, 0.02), (50.0, 0.13), 2.0),
    "l0": Schedule((0.5, 0.05), (10.0, 0.1), 2.0),
}
# These were tuned on CIFAR-10 and ImageNet ResNets.
AGREEMENT_WEIGHT = 0.3  # of the newest cosine in the running mean
LEAST_COSINE = 0.3  # A gradient that is further off the average would overstate the rate.
FIRST_TRUST, LAST_TRUST = 1.5, 1.05  # the factor by which a step may change the distance
MEMORY_STEPS, MOST_HASTE = 20, 2.7  # Under so many steps, new gradients count up to so much more.
# The agreement at which a new gradient gets its full weight rises with the steps, within a range.
DEMANDED_AT_FIRST, DEMANDED_A_STEP, DEMANDED_RANGE = 0.2, 0.012, (0.3, 0.6)
LEAST_CREDIT = 0.39  # Its square is the share of that weight that any gradient gets.
# In L2 the weight grows while the direction keeps turning the same way, and shrinks if it swings.
FIRST_WEIGHT, WEIGHTS, ADAPTATION, MOMENTUM = 0.7, (0.1, 1.0), 0.5, 0.3
USUAL_TRUST = 0.6  # Any step may change the distance by this share over the root of its number.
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
    steps: Tensor  # how many gradients this row's schedule is planned for
    turn: Tensor  # the last change of the direction, in L2
    weight: Tensor  # of the newest gradient in that
    unrest: Tensor  # about the share of the distance that the last step could still change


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
    direction, rate = unit(problem.threat.masked(evened(problem, -gradient)))
    ray = soft_ray(problem, direction, torch.zeros_like(rate))
    margin = problem.goal.margin(problem.clean)
    # A tiny gradient puts the linear boundary anywhere.
    whole = scale(problem) * ray.threat.norm.size(torch.ones_like(direction[0]))
    t = ray.aim(
        schedule(problem).first_share * margin / rate, None, schedule(problem).first_step * whole
    )
    turn = direction[:, :0] if schedule(problem).weight else torch.zeros_like(direction)
    unknown, weight, unrest = (torch.full_like(rate, v) for v in (math.nan, FIRST_WEIGHT, math.inf))
    return State(ray.at(t), direction, rate, unknown, margin, t, steps, turn, weight, unrest)


def advance(
    problem: Problem, state: State, step: int, rows: Tensor, best: Nearest, smoothing: float
) -> State:
    """Takes the gradient at u, averages it in, and moves u to the new linear boundary."""
    progress = ((step - 1) / (state.steps - 2).clamp(min=1)).clamp(max=1).to(state.rate)
    # Early steps pull on several rivals at the price of one gradient.
    warmth = schedule(problem).warmth * (1 - progress / schedule(problem).cooled).clamp(min=0)
    clean, delta = problem.goal.margin(problem.clean), state.u - problem.x
    margin, gradient, size = look(problem, state.u, rows, best, (warmth + 1e-4) * clean, smoothing)
    margin = problem.steadied(margin, clean - size * dot(gradient, delta))

    cosine = dot(state.direction, gradient)
    agreement = state.agreement.lerp(cosine, AGREEMENT_WEIGHT).where(
        ~state.agreement.isnan(), cosine
    )
    if weights := schedule(problem).weight:
        turn, weight = state.turn, newest_weight(weights, progress, state.steps)
        direction = state.direction.lerp(gradient, (weight * credit(agreement, state))[:, None])
    else:
        turn, weight = turned(state, gradient, cosine, credit(agreement, state))
        direction = state.direction + turn
    direction, _ = unit(direction)
    rate = size / dot(direction, gradient).clamp(LEAST_COSINE, 1)

    # A minimal perturbation is parallel to the normal at its end, so solve from x, not from u.
    ray = soft_ray(problem, direction, progress, state.u)
    distance = ray.threat.norm.size(delta)
    trust = (FIRST_TRUST + (LAST_TRUST - FIRST_TRUST) * progress).clamp(1 + USUAL_TRUST / step**0.5)
    longest = (distance * trust).clamp(min=problem.threat.level)
    if not best.threat.has_whole_distances:
        longest = longest.minimum(best.distance[rows])
    gained = dot(direction, delta)
    t = ray.aim(gained + margin / rate, (distance / trust).minimum(longest), longest, state.t)
    unrest = (margin / rate / gained).abs() + weight * (1 - cosine**2)
    unrest = unrest.where(warmth == 0, math.inf)
    return State(
        ray.at(t), direction, rate, agreement, margin, t, state.steps, turn, weight, unrest
    )


def turned(state: State, gradient: Tensor, cosine: Tensor, credit: Tensor) -> tuple[Tensor, Tensor]:
    """The direction's change, with momentum, and its weight by Kesten's rule (1958)."""
    pull = gradient - state.direction
    across = dot(gradient, state.turn) - cosine * dot(state.direction, state.turn)
    steadiness = across / (L2().size(state.turn) * (1 - cosine**2).clamp(min=0).sqrt() + 1e-6)
    weight = (state.weight * (ADAPTATION * steadiness.clamp(-1, 1)).exp()).clamp(*WEIGHTS)
    return pull.mul_((weight * credit)[:, None]).add_(state.turn, alpha=MOMENTUM), weight


def newest_weight(weights: tuple[float, float], progress: Tensor, steps: Tensor) -> Tensor:
    """Averaging smooths a network's facets, but a short run has no time for a long memory."""
    first, last = weights
    end = (MEMORY_STEPS * last / steps).clamp(last, MOST_HASTE * last)
    return first + (end - first) * progress


def credit(agreement: Tensor, state: State) -> Tensor:
    """The share of its weight that a gradient gets. The more they disagree, the less."""
    demanded = (DEMANDED_AT_FIRST + DEMANDED_A_STEP * state.steps).clamp(*DEMANDED_RANGE)
    return (agreement / demanded).clamp(LEAST_CREDIT, 1) ** 2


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
    softness = schedule(problem).softness
    rays = [(Ray.up(gradient, problem.threat), None if softness else state.t / state.rate)]
    if softness and not problem.threat.has_whole_distances:
        rays.append((soft_ray(problem, gradient, torch.ones_like(gain), state.u), None))
    for ray, guess in rays:
        points, found = find_crossing(
            problem, ray, gain, 1.01 * gain, tolerance=TOLERANCE, guess=guess
        )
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


def scale(problem: Problem) -> Tensor:
    """The width of the inputs' range."""
    if problem.threat.bounds:
        return torch.full_like(problem.x[:, 0], problem.threat.span)
    width = problem.x.amax(1) - problem.x.amin(1)
    return width.where(width > 0, 1)
