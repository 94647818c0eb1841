"""SuperDeepFool: Abdollahpoorrostam, Abroshan and Moosavi-Dezfooli, NeurIPS 2024."""

from torch import Tensor

from yoao.attacks.deepfool import choose_plane, step_to_planes
from yoao.attacks.method import Method, free
from yoao.core.norms import TINY, dot
from yoao.core.problem import Problem, unsolved
from yoao.core.rows import where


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
        v, w = boundary_and_normal(live, u[rows], z, inner_steps, rivals, overshoot)
        length = dot(v - x[rows], w) / dot(w, w).clamp(min=TINY)
        # Steps under half a level would never add up on the grid.
        unrounded[rows] = live.threat.continuous.project(unrounded[rows] + length[:, None] * w)
        u[rows] = live.threat.project(unrounded[rows])

    if len(rows := where(problem.goal.reached(problem.recall(u)))):
        u[rows] = bisect(problem[rows], u[rows], bisections)
    return u


def boundary_and_normal(
    problem: Problem,
    u: Tensor,
    z: Tensor,
    steps: int = 50,
    rivals: int = 9,
    overshoot: float = 0.02,
) -> tuple[Tensor, Tensor]:
    """DeepFool's point v from u, whose logits are z, and w = g_k − g_y there."""
    with problem.oracle.cost.keeping_steps():
        v = step_to_planes(problem, u, z, choose_plane(problem, rivals), steps, overshoot)
    k = problem.goal.gaps(problem.recall(v)).argmax(1, keepdim=True)
    return v, problem.gaps(v, k)[1][:, 0]


def bisect(problem: Problem, far: Tensor, halvings: int) -> Tensor:
    """The nearest adversarial point found on the segment from x to `far`."""
    delta, share = far - problem.x, far.new_ones(len(far), 1)
    for halving in range(1, halvings + 1):
        trial = share - 0.5**halving
        points = problem.threat.project(problem.x + trial * delta)
        reached = problem.goal.reached(problem.judge(points))[:, None]
        share, far = trial.where(reached, share), points.where(reached, far)
    return far


METHODS = {"superdeepfool": Method(superdeepfool, free("l2"), 40, targeted=False)}
