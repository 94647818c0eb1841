"""The loop that the fixed-budget gradient attacks share: climb the cross-entropy, and project."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from yoao.attacks.deepfool import smooth_norm
from yoao.core.goals import Goal
from yoao.core.problem import FirstGradient, Problem
from yoao.core.rows import where

LOSS_GRADIENT = FirstGradient("cross-entropy", Goal.cross_entropy)
# From some rows and their gradients: the step to take.
Move = Callable[[Tensor, Tensor], Tensor]


def ascend(
    problem: Problem, move: Move, steps: int, start: Tensor | None = None, early_stop: bool = False,
    smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    """u ← Π(u + move(∇ℓ(u))), from `start` or else from x.

    Iterates stay continuous, since steps under half a level would never add up on the grid. To stop
    early, a row must be fooled as it will be returned, so its gradients are then taken on the grid.
    """
    ball = replace(problem.threat, levels=None)
    u, rows = ball.project(problem.x if start is None else start), problem.all_rows()
    points, rounded = torch.empty_like(u), early_stop and problem.threat.levels
    for step in range(steps):
        if step == 0 and start is None:
            assert problem.first_gradient is not None
            gradient = problem.first_gradient
        else:
            point = problem.threat.project(u) if rounded else u
            logits, gradient = problem.gradient(point, smoothing=smoothing)
            if early_stop and (fooled := problem.surely_reached(logits)).any():
                points[rows[fooled]], left = u[fooled], where(~fooled)
                rows, u, gradient = rows[left], u[left], gradient[left]
                problem, ball = problem[left], ball[left]
                if not len(left):
                    break
        problem.count_step()
        u = ball.project(u + move(rows, ball.masked(gradient)))
    return points.index_copy_(0, rows, u)


def steepest(problem: Problem, step_size: float) -> Move:
    return lambda rows, gradient: step_size * smooth_norm(problem).ascent(gradient)


def budget(problem: Problem) -> float:
    assert problem.threat.eps is not None
    return problem.threat.eps
