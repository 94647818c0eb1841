"""`once`: one gradient, then forward passes only."""

import math
from dataclasses import replace

from torch import Tensor

from yoao.attacks.crossing import find_crossing
from yoao.attacks.method import Method, free
from yoao.core.problem import FirstGradient, Problem, margin_of
from yoao.core.ray import Ray
from yoao.core.rows import where

MARGIN_GRADIENT = FirstGradient("margin", margin_of, smoothing=1.0)


def once(
    problem: Problem, *, steps: int = 20, tolerance: float = 0.15, patience: float | None = None
) -> Tensor:
    """Follow the margin's gradient at x, within the range and on the grid, until it crosses.

    One gradient gives a good direction but a poor length, so the length is searched for, to within
    `tolerance`. A row whose ray never crosses, or not within `patience` times the linear model's
    guess, starts again from the ray's most promising point, until it has had `steps` gradients.
    """
    points, rows = problem.x.clone(), problem.all_rows()
    logits, gradient = problem.clean, problem.first_gradient
    assert gradient is not None
    for step in range(steps):
        start = points[rows]
        if step:
            logits, gradient = problem.margin_gradient(start, None, MARGIN_GRADIENT.smoothing)
        problem.count_step()
        margin = problem.goal.margin(logits).abs()
        ray = Ray.up(-gradient, replace(problem.threat, x=start))
        limit = patience if patience and step < steps - 1 else math.inf
        ends, found = find_crossing(
            problem, ray, margin, margin, tolerance=tolerance, patience=limit
        )
        points[rows] = ends
        left = where(~found & (ends != start).any(1))
        if not len(left):
            break
        rows, problem = rows[left], problem[left]
    return points


METHODS = {"once": Method(once, free("l2", "linf"), 1, MARGIN_GRADIENT, confident=True)}
