"""`margin-pgd`, the search of `evaluate`: projected gradient steps on the margin itself.

A boundary is as near as the share that is left of the lead over it. That does not change when the
logits, or any one gap between them, are rescaled.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from yoao.attacks.ascent import Step, ascend
from yoao.attacks.method import LINF, Method
from yoao.core.best import Best
from yoao.core.goals import Output, column
from yoao.core.norms import L2, TINY, Linf, unit
from yoao.core.oracle import Objective, Passes
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import where

# The step sizes fall from the first to the second, in budgets. Larger ones cross the ball at once.
STEP_SIZES = {"linf": (1.0, 0.02), "l2": (3.0, 0.2), "l1": (2.0, 0.05)}
TEMPERATURE = 0.1  # of the soft margin at first, as a share of the spread of the logits
MOMENTUM = 0.8  # where single gradients are noisy
NOISY_STEPS = 4  # of one draw each, for every step on a model that is not randomised


def margin_pgd(problem: Problem, *, steps: int = 20, smoothing: float = 0.5) -> Tensor:
    """Falling steps against all rival classes at once, from x. It keeps its best point."""
    return climb(problem, problem.x, steps, smoothing=smoothing, noisy_steps=1).points


def leads_left(problem: Problem, output: Output) -> Tensor:
    """For each boundary, the share of the lead at x that is left. Under 0 is a success."""
    goal = problem.goal
    now, at_first = (
        goal.margin(z)[:, None] if goal.targeted else goal.guarded(-goal.gaps(z).T).T
        for z in (output, problem.clean)
    )
    leads = (now / at_first.clamp(min=TINY)).nan_to_num(math.inf, math.inf)
    return leads.where(goal.valid(output)[:, None], math.inf)


@dataclass
class Closest(Best):
    """Its `score` is the least lead that is left at the point."""

    output: Output
    leads: Tensor  # for each boundary, the least at any point

    @classmethod
    def at(cls, problem: Problem, points: Tensor, output: Output) -> "Closest":
        leads = leads_left(problem, output)
        return cls(points, leads.amin(1), output, leads)

    @classmethod
    def at_inputs(cls, problem: Problem, worst: bool = False) -> "Closest":
        """If `worst`, any point that is offered replaces them."""
        found = cls.at(problem, problem.x.clone(), problem.clean.clone())
        if worst:
            found.score.fill_(math.inf), found.leads.fill_(math.inf)
        return found

    def offer(self, rows: Tensor, other: "Closest") -> None:
        leads = self.leads[rows].minimum(other.leads)
        super().offer(rows, other)
        self.leads[rows] = leads


def judged(problem: Problem, points: Tensor) -> Closest:
    """The caller's own model's answer to the nearest allowed points."""
    threat = problem.threat
    points = threat.project(points) if threat.is_discrete else threat.nearest(points)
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
    problem: Problem, start: Tensor, steps: int, *, rival: Tensor | None = None,
    smoothing: float = 1.0, jitter: float = 0.0, stride: float = 1.0,
    noisy_steps: int = NOISY_STEPS,
) -> Closest:  # fmt: skip
    """Steps that fall along a cosine, on the gap to `rival` or on a soft margin.

    The ReLUs' smoothing fades to nothing, so early steps see past flat or jagged regions. With
    `jitter`, gradients are taken that share of the budget away, and averaged. `stride` scales
    the steps. On a randomised model one draw says little, so only the last point is judged.
    """
    best, (first, last) = (
        Closest.at_inputs(problem, worst=True),
        STEP_SIZES[problem.threat.norm.name],
    )
    noisy = problem.oracle.network.randomised
    steps, mean = steps * (noisy_steps if noisy else 1), torch.zeros_like(start)
    done = [number / max(steps - 1, 1) for number in range(steps)]

    def gradient(step: Step) -> Passes:
        live, left = step.problem, 1 - done[step.number]
        point = step.u + jitter * noise(live) if jitter else step.u
        point = live.threat.project(point) if jitter or live.threat.is_discrete else point
        loss = gap_or_margin(live, None if rival is None else rival[step.rows], 0.02 + left)
        output, slope = live.oracle.differentiate(point, live.rows, loss, smoothing * left, draws=1)
        if not noisy:
            best.offer(step.rows, Closest.at(live, point, output))
        return output, slope

    def move(step: Step, slope: Tensor) -> Tensor:
        if jitter or noisy:
            mean[step.rows] = slope = MOMENTUM * mean[step.rows] + unit(slope)[0]
        size = last + (first - last) * (1 + math.cos(math.pi * done[step.number])) / 2
        return descent(step.problem, step.u, slope, stride * size)

    points = ascend(problem, move, steps, start, not noisy, gradient)
    if len(rows := where(~problem.surely_reached(best.output))):
        best.offer(rows, judged(problem[rows], points[rows]))
    return best


def gap_or_margin(problem: Problem, rival: Tensor | None, warmth: float) -> Objective:
    if rival is not None:
        return lambda z, part: -column(problem.goal[part].gaps(z), rival[part])
    temperature = (TEMPERATURE * warmth * problem.goal.scale(problem.clean)).clamp(min=TINY)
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


METHODS = {"margin-pgd": Method(margin_pgd, LINF | {"l2": 0.5, "l1": 12.0}, 10)}
