"""`once`: one gradient, then forward passes only."""

import math
from dataclasses import replace

from torch import Tensor
from torch.nn import functional as F

from yoao.attacks.crossing import find_crossing
from yoao.attacks.method import Method, free
from yoao.core.norms import L2, TINY, dot
from yoao.core.problem import FirstGradient, Problem, margin_of
from yoao.core.ray import Ray
from yoao.core.rows import where

MARGIN_GRADIENT = FirstGradient("margin", margin_of, smoothing=0.6)
# A ray has gone flat if its crossing is expected so many times further than the linear model says.
PATIENCE, PATIENCE_GROWTH = 3.0, 1.1  # The second is for each further gradient.
PATCH, FEWEST_PATCHES = 16, 4  # pixels and patches a side, for `evened`
EVENING = 0.5


def once(problem: Problem, *, steps: int = 20, tolerance: float = 0.15) -> Tensor:
    """Follow the margin's gradient at x, within the range and on the grid, until it crosses.

    One gradient gives a good direction but a poor length, so the length is searched for, to within
    `tolerance`. A row whose ray goes flat starts again from the ray's most promising point, until
    it has had `steps` gradients.
    """
    points, rows = problem.x.clone(), problem.all_rows()
    output, gradient = problem.clean, problem.first_gradient
    assert gradient is not None
    for step in range(steps):
        start = points[rows]
        if step:
            output, gradient = problem.margin_gradient(start, None, MARGIN_GRADIENT.smoothing)
        problem.count_step()
        margin, view = problem.goal.margin(output).abs(), problem.oracle.source.view
        ray = Ray.up(evened(problem, -gradient), replace(problem.threat, x=start))
        patience = PATIENCE * PATIENCE_GROWTH**step if step < steps - 1 else math.inf
        ends, found = find_crossing(
            problem, ray, margin, margin, tolerance=tolerance, patience=patience,
            scout=bool(view and view.half),
        )  # fmt: skip
        points[rows] = ends
        if not len(left := where(~found & (ends != start).any(1))):
            break
        rows, problem = rows[left], problem[left]
    return points


def evened(problem: Problem, gradient: Tensor) -> Tensor:
    """A photo's gradient, with the differences in strength between its patches lessened.

    A transformer's gradient gathers in a few patches, whose effect soon saturates. A convolutional
    network's loses nothing by this. The result is scaled to predict the same gains along itself.
    """
    shape = problem.oracle.shape
    is_photo = len(shape) == 3 and min(shape[1:]) >= FEWEST_PATCHES * PATCH
    if not is_photo or not isinstance(problem.threat.norm, L2):
        return gradient
    gradient = problem.threat.masked(gradient)
    size = gradient.abs().amax(1, keepdim=True).clamp(min=TINY)
    g = gradient / size
    energy = F.avg_pool2d(g.view(-1, *shape).square().mean(1, True), PATCH, ceil_mode=True)
    weight = (energy + 1e-3 * energy.mean((2, 3), True) + TINY) ** (-EVENING / 2)
    weight = F.interpolate(weight, scale_factor=PATCH)[..., : shape[1], : shape[2]]
    even = (g.view(-1, *shape) * weight).flatten(1)
    return even.mul_(size * (dot(even, g) / dot(even, even).clamp(min=TINY))[:, None])


METHODS = {"once": Method(once, free("l2", "linf"), 1, MARGIN_GRADIENT, confident=True)}
