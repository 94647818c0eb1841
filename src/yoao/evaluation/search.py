"""The cascade's search with gradients, and how any search tells how near it came.

A rival class is as near as the share that is left of the label's lead over it. That does not change
when the logits, or any one gap between them, are rescaled.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from yoao.attacks.apgd import project
from yoao.core.goals import logit
from yoao.core.norms import L2, TINY, Linf, unit
from yoao.core.outputs import spread
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import Rows, where

# The step sizes fall from the first to the second, in budgets. Larger ones cross the ball at once.
STEP_SIZES = {"linf": (1.0, 0.02), "l2": (3.0, 0.2), "l1": (2.0, 0.05)}
TEMPERATURE = 0.1  # of the soft margin at first, as a share of the spread of the logits
MOMENTUM = 0.8  # where single gradients are noisy
NOISY_STEPS = 4  # of one draw each, for every step on a model that is not randomised


def leads_left(problem: Problem, logits: Tensor) -> Tensor:
    """For each rival, the share of the label's lead at x that is left. Under 0 is a success."""
    labels, guard = problem.goal.labels[:, None], problem.goal.guard
    slack = 0 if guard is None else guard[:, None]
    now, at_first = (z.gather(1, labels) - z + slack for z in (logits, problem.clean))
    left = (now / at_first.clamp(min=TINY)).nan_to_num(math.inf, math.inf)
    return left.scatter(1, labels, math.inf)


@dataclass
class Closest(Rows):
    """For each row, the point with the least lead left so far."""

    point: Tensor
    lead: Tensor
    logits: Tensor  # at the point
    leads: Tensor  # for each rival, the least at any point

    @classmethod
    def at(cls, problem: Problem, points: Tensor, logits: Tensor) -> "Closest":
        leads = leads_left(problem, logits).where(logits.isfinite().all(1, keepdim=True), math.inf)
        return cls(points, leads.amin(1), logits, leads)

    @classmethod
    def at_inputs(cls, problem: Problem) -> "Closest":
        return cls.at(problem, problem.x.clone(), problem.clean.clone())

    @classmethod
    def none(cls, problem: Problem) -> "Closest":
        return cls.at(problem, problem.x.clone(), problem.clean * math.nan)

    def offer(self, rows: Tensor, other: "Closest") -> None:
        self.leads[rows] = self.leads[rows].minimum(other.leads)
        if len(lower := where(other.lead < self.lead[rows])):
            places = rows[lower]
            self.point[places], self.logits[places] = other.point[lower], other.logits[lower]
            self.lead[places] = other.lead[lower]


def judged(problem: Problem, points: Tensor) -> Closest:
    """The caller's own model's answer to the nearest allowed points."""
    points = problem.threat.project(points)
    return Closest.at(problem, points, problem.judge(points))


def full_step(problem: Problem, gradient: Tensor) -> Tensor:
    """The allowed point that is lowest on the margin's linear model."""
    threat = problem.threat
    if isinstance(threat.norm, Linf):
        return problem.x - threat.radius * gradient.sign()
    ray = Ray.up(-gradient, threat)
    radii = (threat.radius * torch.ones_like(gradient[:, :1]))[:, 0]
    guess = radii / threat.norm.size(ray.speed).clamp(min=TINY)
    return ray.at(ray.go(radii, guess, tolerance=1e-3))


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
    the steps. On a randomised model one draw says little, so only the last point is judged.
    """
    best, rows, u = Closest.none(problem), problem.all_rows(), project(problem.threat, start)
    first, last = STEP_SIZES[problem.threat.norm.name]
    noisy = problem.oracle.classifier.randomised
    steps, direction = steps * (NOISY_STEPS if noisy else 1), torch.zeros_like(u)
    for step in range(steps):
        done = step / max(steps - 1, 1)
        point = u + jitter * noise(problem) if jitter else u
        point = problem.threat.project(point) if jitter or problem.threat.levels else point
        problem.count_step()
        loss = gap_or_margin(problem, None if rival is None else rival[rows], 1.02 - done)
        logits, gradient = problem.oracle.differentiate(
            point, problem.rows, loss, smoothing * (1 - done), draws=1
        )
        gradient = problem.threat.masked(gradient)
        direction = MOMENTUM * direction + unit(gradient)[0] if jitter or noisy else gradient
        size = last + (first - last) * (1 + math.cos(math.pi * done)) / 2
        u = project(problem.threat, descent(problem, u, direction, stride * size).add_(u))
        if noisy:
            continue
        best.offer(rows, Closest.at(problem, point, logits))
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


def descent(problem: Problem, u: Tensor, gradient: Tensor, size: float) -> Tensor:
    """A step about `size` budgets long."""
    threat = problem.threat
    if isinstance(threat.norm, Linf):
        return gradient.sign().mul_(-size * threat.radius)
    if threat.bounds:  # An entry that is held at the edge of the range would use the step up.
        low, high = threat.bounds
        gradient = gradient * torch.where(gradient > 0, u > low, u < high)
    if isinstance(threat.norm, L2):
        return -size * threat.radius * unit(gradient)[0]
    # In L1 the projection keeps the largest entries, so it is these that the length must suit.
    reach = torch.as_tensor(threat.radius)
    reach = (reach / 2).clamp(max=threat.span) if threat.bounds else reach
    return -size * reach * gradient / gradient.abs().amax(1, keepdim=True).clamp(min=TINY)


def noise(problem: Problem) -> Tensor:
    """A random perturbation as large as the budget. Every device gets the same draws."""
    draws = torch.randn(problem.x.shape).to(problem.x)
    draws = draws.sign() if isinstance(problem.threat.norm, Linf) else draws
    return problem.threat.radius * draws / problem.threat.norm.size(draws)[:, None]


def shortened(problem: Problem, examples: Tensor, halvings: int) -> Tensor:
    """Each example, moved straight towards its input for as long as it fools the model."""
    best, share = examples.clone(), torch.ones_like(examples[:, :1])
    for halving in range(1, halvings + 1):
        trial = judged(problem, problem.x.lerp(examples, share - 0.5**halving))
        rows = where(trial.lead < 0)
        best[rows] = trial.point[rows]
        share[rows] -= 0.5**halving
    return best
