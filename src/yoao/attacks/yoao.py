"""The attack of "You Only Attack Once: Single-step DeepFool Algorithm", in its two readings.

docs/paper.md explains how they differ.
"""

import torch
from torch import Tensor

from yoao.attacks.deepfool import best_plane, step_to_planes, strongest_rivals
from yoao.attacks.method import Method, free
from yoao.attacks.sketch import sketch_differences
from yoao.core.goals import Goal, Output, column
from yoao.core.norms import TINY, dot
from yoao.core.problem import FirstGradient, Problem, unsolved


def own_score(goal: Goal, output: Output) -> Tensor:
    return goal.own_score(output)


# Random directions for the sketch, and the classes that then get their exact gradient.
PROBES, SHORTLIST = 16, 12
TOP_LOGIT_GRADIENT = FirstGradient("top logit", own_score)


def yoao(
    problem: Problem, *, steps: int = 1, overshoot: float = 0.02, exhaustive: bool = False
) -> Tensor:
    """The paper's text: DeepFool's step, to the class with the largest gradient difference.

    With many classes, a sketch of the Jacobian shortlists them first, unless `exhaustive`.
    """
    classes = problem.goal.gaps(problem.clean).shape[1]

    def steepest(rows: Tensor, live: Problem, u: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        if exhaustive or classes <= 2 * (PROBES + SHORTLIST):
            return largest_difference(live, u, strongest_rivals(live, classes))
        sizes = sketch_differences(live, u, z, PROBES)
        return largest_difference(live, u, sizes.topk(SHORTLIST).indices)

    return step_to_planes(problem, problem.x, problem.clean, steepest, steps, overshoot)


def largest_difference(problem: Problem, u: Tensor, rivals: Tensor) -> tuple[Tensor, Tensor]:
    """f and w = g_k − g_c for k = argmax ‖g_k − g_c‖₂ among `rivals` (Equation 2)."""
    f, w, _ = best_plane(problem, u, rivals, merit=lambda f, size: size)
    return f, w


def yoao_released(
    problem: Problem, *, steps: int = 1, rivals: int = 9, overshoot: float = 0.02
) -> Tensor:
    """The steps that the authors' code takes (dawei7777/YOAO, commit 5c8954e).

    c is the top class and l the weakest of its `rivals`. Unlike there, every iterate is a valid
    input, and only the gradients that reach the result are computed.
    """
    weakest = strongest_rivals(problem, rivals)[:, -1]
    x, u, r = problem.x, problem.x.clone(), torch.zeros_like(problem.x)
    g_l = torch.zeros_like(x)
    for step, (rows, live, z) in enumerate(unsolved(problem, u, problem.clean, steps)):
        if step == 0:
            # There g_l is still in the gradient's buffer, and cancels out of g_l − g_c.
            assert live.first_gradient is not None
            w = -live.first_gradient
        else:
            if step == 1:  # g_l is taken at x and never refreshed
                g_l[rows] = rival_gradient(live, weakest[rows])
            w = g_l[rows] - live.gradient(u[rows], own_score)[1]
        w = live.threat.masked(w)
        f = column(live.goal.gaps(z), weakest[rows])
        r[rows] = (1 + overshoot) * (r[rows] + (f.abs() / dot(w, w).clamp(min=TINY))[:, None] * w)
        u[rows] = live.threat.project(x[rows] + r[rows])
    return u


def rival_gradient(problem: Problem, rivals: Tensor) -> Tensor:
    def score(output: Output, part: slice) -> Tensor:
        goal = problem.goal[part]
        return column(goal.gaps(output), rivals[part]) + goal.own_score(output)

    return problem.oracle.differentiate(problem.x, problem.rows, score)[1]


METHODS = {
    "yoao": Method(yoao, free("l2"), 9, targeted=False),
    "yoao-released": Method(yoao_released, free("l2"), 1, TOP_LOGIT_GRADIENT, targeted=False),
}
