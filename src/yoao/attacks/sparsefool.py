"""SparseFool: Modas, Moosavi-Dezfooli and Frossard, CVPR 2019 (Algorithms 1 and 2)."""

from dataclasses import replace

from torch import Tensor

from yoao.attacks.method import Method, free
from yoao.attacks.superdeepfool import boundary_and_normal
from yoao.core.norms import L1, L2, dot
from yoao.core.problem import Problem, unsolved
from yoao.core.ray import Ray


def sparsefool(
    problem: Problem, *, steps: int = 10, stretch: float = 3.0, overshoot: float = 0.02
) -> Tensor:
    """Saturate the steepest entries until a plane beyond DeepFool's boundary point is crossed.

    `stretch` is the paper's λ: a larger one takes fewer steps and changes more entries.
    """
    x, u, points = problem.x, problem.x.clone(), problem.x.clone()
    for rows, live, z in unsolved(problem, points, problem.clean, steps):
        smooth = replace(live.threat, norm=L2(), levels=None)
        v, w = boundary_and_normal(live.within(smooth), points[rows], z)
        plane = points[rows] + stretch * (v - points[rows])
        ray = Ray.up(w, replace(smooth, x=u[rows], norm=L1()))
        u[rows] = ray.at(ray.reach(dot(w, plane - u[rows]))[0])
        points[rows] = live.threat.project(x[rows] + (1 + overshoot) * (u[rows] - x[rows]))
    return points


METHODS = {"sparsefool": Method(sparsefool, free("l0", "l1"), 40, targeted=False)}
