"""DeepFool: Moosavi-Dezfooli, Fawzi and Frossard 2016, arXiv:1511.04599."""

from collections.abc import Callable

import torch
from torch import Tensor

from yoao.core.goals import Goal, without
from yoao.core.norms import TINY, SmoothNorm
from yoao.core.problem import Problem, unsolved

# From some rows, their problem and their current points: one class gap f and its gradient w.
Plane = Callable[[Tensor, Problem, Tensor], tuple[Tensor, Tensor]]


def deepfool(
    problem: Problem, *, steps: int = 50, rivals: int = 9, overshoot: float = 0.02
) -> Tensor:
    """Step to the nearest linearised boundary until the class changes (Algorithm 2).

    As in the authors' code, only the `rivals` strongest classes at x are tried. Unlike there,
    every iterate is a valid input. With targets, the one boundary is that between the target and
    the strongest other class.
    """
    return step_to_planes(problem, problem.x, nearest_plane(problem, rivals), steps, overshoot)


def step_to_planes(
    problem: Problem, start: Tensor, plane: Plane, steps: int, overshoot: float
) -> Tensor:
    """DeepFool's loop, whichever rule chooses the boundary."""
    norm = smooth_norm(problem)
    u, r = start.clone(), torch.zeros_like(start)
    for rows, live in unsolved(problem, u, steps):
        f, w = plane(rows, live, u[rows])
        # The small extra length moves a point that sits exactly on the boundary.
        d = f.abs() / norm.dual(w).clamp(min=TINY) + 1e-4 * live.threat.span
        r[rows] += d[:, None] * norm.ascent(w)
        u[rows] = live.threat.project(start[rows] + (1 + overshoot) * r[rows])
    return u


def nearest_plane(problem: Problem, rivals: int) -> Plane:
    norm, candidates = smooth_norm(problem), strongest_rivals(problem, rivals)

    def nearest(rows: Tensor, live: Problem, u: Tensor) -> tuple[Tensor, Tensor]:
        f, w = live.gaps(u, candidates[rows], live.goal.labels)
        k = (f.abs() / norm.dual(w).clamp(min=TINY)).argmin(1)
        return f[live.all_rows(), k], w[live.all_rows(), k]

    def towards_target(rows: Tensor, live: Problem, u: Tensor) -> tuple[Tensor, Tensor]:
        logits, gradient = live.differentiate(u, Goal.margin)
        return live.goal.margin(logits), -live.threat.masked(gradient)

    return nearest if problem.goal.targets is None else towards_target


def strongest_rivals(problem: Problem, count: int) -> Tensor:
    """The classes other than the label with the highest logits at x, strongest first."""
    others = without(problem.clean, problem.goal.labels)
    return others.topk(min(count, others.shape[1] - 1)).indices


def smooth_norm(problem: Problem) -> SmoothNorm:
    assert isinstance(problem.threat.norm, SmoothNorm)
    return problem.threat.norm
