"""The projected-gradient loop, which every fixed-budget gradient attack is an instance of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from yoao.attacks.deepfool import smooth_norm
from yoao.core.oracle import Passes
from yoao.core.problem import FirstGradient, Problem, loss_of
from yoao.core.rows import where

LOSS_GRADIENT = FirstGradient("cross-entropy", loss_of)


@dataclass(frozen=True)
class Step:
    """Where the loop stands: the `rows` that are left, their problem and their points."""

    number: int
    rows: Tensor
    problem: Problem
    u: Tensor


Gradient = Callable[[Step], Passes]
Move = Callable[[Step, Tensor], Tensor]  # given the gradient, the change to make


def ascend(
    problem: Problem, move: Move, steps: int, start: Tensor | None = None, early_stop: bool = False,
    gradient: Gradient | None = None,
) -> Tensor:  # fmt: skip
    """u ← Π(u + move(∇ℓ(u))), from `start`, or else from x with the clean pass's gradient.

    Iterates stay continuous, since steps under half a level would never add up on the grid.
    """
    gradient = gradient or partial(loss_gradient, rounded=early_stop)
    u, rows = (
        problem.threat.continuous.nearest(problem.x if start is None else start),
        problem.all_rows(),
    )
    points = torch.empty_like(u)
    for number in range(steps):
        if number == 0 and start is None:
            assert problem.first_gradient is not None
            slope = problem.first_gradient
        else:
            output, slope = gradient(Step(number, rows, problem, u))
            left = where(~problem.surely_reached(output)) if early_stop else rows
            if len(left) < len(rows):
                points[rows] = u
                rows, problem, u, slope = rows[left], problem[left], u[left], slope[left]
                if not len(left):
                    break
        problem.count_step()
        change = move(Step(number, rows, problem, u), problem.threat.masked(slope))
        u = problem.threat.continuous.nearest(u + change)
    return points.index_copy_(0, rows, u)


def loss_gradient(step: Step, rounded: bool, smoothing: float = 0.0) -> Passes:
    """To stop early, a row must be fooled as it will be returned, so it is `rounded` first."""
    threat = step.problem.threat
    point = threat.project(step.u) if rounded and threat.is_discrete else step.u
    return step.problem.gradient(point, smoothing=smoothing)


def steepest(step_size: float) -> Move:
    return lambda step, gradient: step_size * smooth_norm(step.problem).ascent(gradient)


def budget(problem: Problem) -> float:
    assert problem.threat.eps is not None
    return problem.threat.eps
