"""The cascade's two searches within a budget: with gradients, and without.

Every loss is a margin in the row's own logits, so their scale and the number of classes do not
matter. Each search returns the row's lowest margin and its point, never the last iterate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from yoao.attacks.apgd import project
from yoao.attacks.ascent import budget
from yoao.core.goals import logit
from yoao.core.norms import L2, TINY, Linf, unit
from yoao.core.outputs import spread
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import Rows, where

# The step sizes fall from the first to the second, in budgets. Larger ones cross the ball at once.
STEP_SIZES = {"linf": (1.0, 0.02), "l2": (3.0, 0.2), "l1": (2.0, 0.05)}
TEMPERATURE = 0.1  # of the soft margin at first, as a share of the spread of the logits


@dataclass
class Closest(Rows):
    """For each row, the point with the lowest margin so far, and the logits there."""

    point: Tensor
    margin: Tensor
    logits: Tensor

    @classmethod
    def at_inputs(cls, problem: Problem) -> "Closest":
        return cls(problem.x.clone(), problem.goal.margin(problem.clean), problem.clean.clone())

    @classmethod
    def none(cls, problem: Problem) -> "Closest":
        return cls(problem.x.clone(), problem.clean[:, 0] + math.inf, problem.clean.clone())

    def offer(self, rows: Tensor, other: "Closest") -> Tensor:
        """Keeps those of `other` that are lower, and says which they were."""
        lower = (other.margin < self.margin[rows]) & other.logits.isfinite().all(1)
        self[rows[lower]] = other[where(lower)]
        return lower


def judged(problem: Problem, points: Tensor) -> Closest:
    """The caller's own model's answer to the nearest allowed points."""
    logits = problem.judge(points := problem.threat.project(points))
    return Closest(points, problem.goal.margin(logits), logits)


def full_step(problem: Problem, gradient: Tensor) -> Tensor:
    """The allowed point that is lowest on the margin's linear model."""
    eps, threat = budget(problem), problem.threat
    if isinstance(threat.norm, Linf):
        return problem.x - eps * gradient.sign()
    ray = Ray.up(-gradient, threat)
    guess = eps / threat.norm.size(ray.speed).clamp(min=TINY)
    return ray.at(ray.go(torch.full_like(guess, eps), guess))


def climb(
    problem: Problem,
    start: Tensor,
    steps: int,
    *,
    rival: Tensor | None = None,
    smoothing: float = 1.0,
    jitter: float = 0.0,
    stride: float = 1.0,
) -> Closest:
    """Projected gradient steps of a falling size, on the gap to `rival` or on a soft margin.

    The ReLUs' smoothing fades to nothing, so early steps see past flat or jagged regions. With
    `jitter`, gradients are taken that share of the budget away, and averaged. `stride` scales
    the steps.
    """
    best, rows, u = Closest.none(problem), problem.all_rows(), project(problem.threat, start)
    first, last = STEP_SIZES[problem.threat.norm.name]
    direction = torch.zeros_like(u)
    for step in range(steps):
        done = step / max(steps - 1, 1)
        point = problem.threat.project(u + jitter * noise(problem) if jitter else u)
        problem.count_step()
        loss = gap_or_margin(problem, None if rival is None else rival[rows], 1.02 - done)
        logits, gradient = problem.probe.differentiate(
            point, problem.rows, loss, smoothing * (1 - done)
        )
        best.offer(rows, Closest(point, problem.goal.margin(logits), logits))
        gradient = problem.threat.masked(gradient)
        direction = 0.8 * direction + unit(gradient)[0] if jitter else gradient
        size = last + (first - last) * (1 + math.cos(math.pi * done)) / 2
        u = project(problem.threat, u + stride * size * descent(problem, u, direction))
        if not len(left := where(~problem.surely_reached(logits))):
            return best
        if len(left) < len(rows):
            rows, problem, u, direction = rows[left], problem[left], u[left], direction[left]
    best.offer(rows, judged(problem, u))
    return best


def gap_or_margin(
    problem: Problem, rival: Tensor | None, warmth: float
) -> Callable[[Tensor, slice], Tensor]:
    if rival is not None:
        return lambda z, part: logit(z, problem.goal.labels[part]) - logit(z, rival[part])
    temperature = (TEMPERATURE * warmth * spread(problem.clean)).clamp(min=TINY)
    return lambda z, part: problem.goal[part].margin(z, temperature[part])


def descent(problem: Problem, u: Tensor, gradient: Tensor) -> Tensor:
    """A step about as long as the budget."""
    eps, threat = budget(problem), problem.threat
    if isinstance(threat.norm, Linf):
        return gradient.sign().mul_(-eps)
    if threat.bounds:  # An entry that is held at the edge of the range would use the step up.
        low, high = threat.bounds
        gradient = gradient * torch.where(gradient > 0, u > low, u < high)
    if isinstance(threat.norm, L2):
        return -eps * unit(gradient)[0]
    # In L1 the projection keeps the largest entries, so it is these that the length must suit.
    reach = min(eps / 2, threat.span) if threat.bounds else eps
    return -reach * gradient / gradient.abs().amax(1, keepdim=True).clamp(min=TINY)


def noise(problem: Problem) -> Tensor:
    """A random perturbation as large as the budget."""
    draws = problem.normal(problem.x.shape[1])
    draws = draws.sign() if isinstance(problem.threat.norm, Linf) else draws
    return budget(problem) * draws / problem.threat.norm.size(draws)[:, None]


def search_randomly(problem: Problem, start: Closest, queries: int, widest: float) -> Closest:
    """Push one random window up or down, and keep the change if it lowers the margin.

    In Linf this is the Square Attack's move. It starts from the gradient attacks' best point, with
    windows that shrink from the share `widest` of a side to one entry.
    """
    best, rows = start[problem.all_rows()], problem.all_rows()
    for query in range(queries):
        if not len(left := where(best.margin[rows] >= 0)):
            break
        rows, problem = rows[left], problem[left]
        problem.count_step()
        push = window_push(problem, widest * (1 - query / queries))
        best.offer(rows, judged(problem, project(problem.threat, best.point[rows] + push)))
    return best


def window_push(problem: Problem, share: float) -> Tensor:
    shape, norm = problem.probe.shape, problem.threat.norm
    channels, *sides = shape if len(shape) > 2 else (1, *shape)
    window = []
    for length in sides:
        side = max(round(share * length), 1)
        start = int(torch.randint(length - side + 1, ()))
        window.append(slice(start, start + side))
    push = torch.zeros_like(problem.x).view(-1, channels, *sides)
    push[:, :, *window] = (problem.uniform(channels, *[1] * len(sides)) - 0.5).sign()
    push = problem.threat.masked(push.flatten(1))
    length = budget(problem) * (2 if isinstance(norm, Linf) else 0.25)
    return push * (length / norm.size(push).clamp(min=1))[:, None]
