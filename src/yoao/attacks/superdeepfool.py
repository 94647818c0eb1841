"""SuperDeepFool: Abdollahpoorrostam, Abroshan and Moosavi-Dezfooli, NeurIPS 2024."""

from dataclasses import replace

from torch import Tensor

from yoao.attacks.deepfool import choose_plane, step_to_planes
from yoao.core.goals import without
from yoao.core.norms import TINY, dot
from yoao.core.problem import Problem, unsolved, where


def superdeepfool(
    problem: Problem,
    *,
    steps: int = 100,
    inner_steps: int = 100,
    rivals: int = 9,
    overshoot: float = 0.02,
    bisections: int = 10,
) -> Tensor:
    """Run DeepFool, keep only the part of its perturbation along the boundary's normal, and repeat.

    As in the authors' code, the projection is added to the current point, not to x as in their
    pseudo-code. Unlike there, every iterate is a valid input.
    """
    x, u, unrounded = problem.x, problem.x.clone(), problem.x.clone()
    for rows, live, z in unsolved(problem, u, problem.clean, steps):
        plane, labels = choose_plane(live, rivals), live.goal.labels
        with live.probe.cost.keeping_steps():
            v = step_to_planes(live, u[rows], z, plane, inner_steps, overshoot)
        k = without(live.recall(v), labels).argmax(1, keepdim=True)
        w = live.gaps(v, k, labels)[1][:, 0]
        length = dot(v - x[rows], w) / dot(w, w).clamp(min=TINY)
        # Steps under half a level would never add up on the grid.
        continuous = replace(live.threat, levels=None)
        unrounded[rows] = continuous.project(unrounded[rows] + length[:, None] * w)
        u[rows] = live.threat.project(unrounded[rows])

    if len(rows := where(problem.goal.reached(problem.recall(u)))):
        u[rows] = bisect(problem[rows], u[rows], bisections)
    return u


def bisect(problem: Problem, far: Tensor, halvings: int) -> Tensor:
    """The nearest adversarial point found on the segment from x to `far`."""
    delta, share = far - problem.x, far.new_ones(len(far), 1)
    for halving in range(1, halvings + 1):
        trial = share - 0.5**halving
        points = problem.threat.project(problem.x + trial * delta)
        reached = problem.goal.reached(problem.judge(points))[:, None]
        share, far = trial.where(reached, share), points.where(reached, far)
    return far
