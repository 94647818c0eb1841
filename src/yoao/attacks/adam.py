"""`adam-pgd`: a fixed budget, for goals that lie far off, such as a whole map or an embedding."""

import torch
from torch import Tensor

from yoao.attacks.ascent import Step, ascend
from yoao.attacks.method import LINF, Method
from yoao.core.adam import Moments
from yoao.core.best import Best
from yoao.core.oracle import Passes
from yoao.core.problem import Problem
from yoao.core.rows import where

# The step sizes fall in a line from the first to the second, in budgets.
STEP_SIZES = {"linf": (1.5, 0.08), "l2": (1.5, 0.05), "l1": (0.7, 0.03)}
SMOOTHING = 0.5  # at first. It fades, so that the last steps follow the exact gradient.


def adam_pgd(problem: Problem, *, steps: int = 30, early_stop: bool = True) -> Tensor:
    """Adam's steps up the goal's soft harm, from x. It keeps its most harmful point.

    Each gradient is taken at the point as it would be returned, so on the grid if there is one.
    """
    first, last = STEP_SIZES[problem.threat.norm.name]
    best, moments = Best.none(problem.x), Moments.zero(problem.x)
    stopped = torch.zeros_like(problem.rows, dtype=torch.bool)

    def gradient(step: Step) -> Passes:
        live, progress = step.problem, step.number / max(steps - 1, 1)
        point = live.threat.project(step.u) if live.threat.levels else step.u
        output, slope = live.gradient(
            point, lambda goal, z: goal.soft_harm(z, progress), smoothing=SMOOTHING * (1 - progress)
        )
        if early_stop:
            stopped[step.rows] = live.surely_reached(output)
        score = -live.goal.harm(output)
        best.offer(step.rows, Best(point, score.masked_fill(stopped[step.rows], -torch.inf)))
        return output, slope

    def move(step: Step, slope: Tensor) -> Tensor:
        threat, live = step.problem.threat, moments[step.rows]
        size = first + (last - first) * step.number / max(steps - 1, 1)
        radius = threat.radius * slope.new_full((len(slope), 1), size)
        change = live.step(slope, step.number, threat, step.u, radius)
        moments[step.rows] = live
        return change

    points = ascend(problem, move, steps, problem.x, early_stop, gradient)
    if len(rows := where(~stopped)):
        live = problem[rows]
        points = live.threat.project(points[rows])
        output = live.judge(points)
        done = live.goal.reached(output) & early_stop
        best.offer(rows, Best(points, (-live.goal.harm(output)).masked_fill(done, -torch.inf)))
    return best.points


METHODS = {"adam-pgd": Method(adam_pgd, LINF | {"l2": 1.0, "l1": 12.0}, 20)}
