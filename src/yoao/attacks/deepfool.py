"""DeepFool: Moosavi-Dezfooli, Fawzi and Frossard 2016, arXiv:1511.04599."""

from collections.abc import Callable

import torch
from torch import Tensor

from yoao.attacks.method import Method, free
from yoao.core.norms import TINY, SmoothNorm
from yoao.core.problem import Problem, unsolved
from yoao.core.rows import where

RIVALS_AT_ONCE = 16  # bounds the memory that their gradients take
# From some rows, their problem, points and logits: one class gap f and its gradient w.
Plane = Callable[[Tensor, Problem, Tensor, Tensor], tuple[Tensor, Tensor]]


def deepfool(
    problem: Problem,
    *,
    steps: int = 50,
    rivals: int = 9,
    overshoot: float = 0.02,
    exhaustive: bool = False,
) -> Tensor:
    """Step to the nearest linearised boundary until the class changes (Algorithm 2).

    As in the authors' code, only the `rivals` strongest classes at x are tried. Unlike there,
    every iterate is a valid input. With targets, the one boundary is that between the target and
    the strongest other class.
    """
    plane = choose_plane(problem, rivals, exhaustive)
    return step_to_planes(problem, problem.x, problem.clean, plane, steps, overshoot)


def step_to_planes(
    problem: Problem, start: Tensor, logits: Tensor, plane: Plane, steps: int, overshoot: float
) -> Tensor:
    """DeepFool's loop, whichever rule chooses the boundary. `logits` are those at `start`."""
    norm = smooth_norm(problem)
    u, r = start.clone(), torch.zeros_like(start)
    for rows, live, z in unsolved(problem, u, logits, steps):
        f, w = plane(rows, live, u[rows], z)
        # The small extra length moves a point that sits exactly on the boundary.
        d = f.abs() / norm.dual(w).clamp(min=TINY) + 1e-4 * live.threat.span
        r[rows] += d[:, None] * norm.ascent(w)
        u[rows] = live.threat.project(start[rows] + (1 + overshoot) * r[rows])
    return u


def choose_plane(problem: Problem, rivals: int, exhaustive: bool = False) -> Plane:
    if not problem.goal.targeted:
        return NearestPlane(problem, strongest_rivals(problem, rivals), exhaustive)

    def towards_target(rows: Tensor, live: Problem, u: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        _, gradient = live.margin_gradient(u)
        return live.goal.margin(z), -live.threat.masked(gradient)

    return towards_target


class NearestPlane:
    """The boundary with the least d_k = |f_k| / ‖w_k‖ among each row's `rivals`.

    After the first step most rivals are far behind. Unless `exhaustive`, a rival gets no new
    gradient while its last ‖w_k‖ puts it over three times as far as the nearest. A row where some
    ‖w_k‖ turns out to have doubled or halved gets them all again.
    """

    def __init__(self, problem: Problem, rivals: Tensor, exhaustive: bool) -> None:
        self.rivals, self.exhaustive = rivals, exhaustive
        self.sizes = problem.x.new_full(rivals.shape, torch.nan)  # the last ‖w_k‖

    def __call__(self, rows: Tensor, live: Problem, u: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        f = live.goal.gaps(z).gather(1, self.rivals[rows])
        guess, order = (f.abs() / self.sizes[rows]).sort(stable=True)
        counts = (~(guess > 3 * guess[:, :1]) | self.exhaustive).sum(1)
        nearest_f, nearest_w = torch.empty_like(u[:, 0]), torch.empty_like(u)
        for count in range(1, order.shape[1] + 1):
            if not len(group := where(counts == count)):
                continue
            places = rows[group, None], order[group, :count]
            nearest_f[group], nearest_w[group], sizes = best_plane(
                live[group], u[group], self.rivals[places], lambda f, size: -f.abs() / size
            )
            surprising = ((sizes / self.sizes[places]).log2().abs() > 1).any(1)
            counts[group[surprising]], self.sizes[places] = order.shape[1], sizes
        return nearest_f, nearest_w


def best_plane(
    problem: Problem, u: Tensor, rivals: Tensor, merit: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """f_k and w_k of the rival with the highest merit(f_k, ‖w_k‖), and every rival's ‖w_k‖."""
    rows, sizes, best = problem.all_rows(), [], None
    for group in rivals.split(RIVALS_AT_ONCE, dim=1):
        f, w = problem.gaps(u, group)
        sizes.append(smooth_norm(problem).dual(w).clamp(min=TINY))
        score, k = merit(f, sizes[-1]).max(1)
        if best is None:
            best, best_f, best_w = score, f[rows, k], w[rows, k]
        elif len(better := where(score > best)):
            places = better, k[better]
            best[better], best_f[better], best_w[better] = score[better], f[places], w[places]
    return best_f, best_w, torch.cat(sizes, 1)


def strongest_rivals(problem: Problem, count: int) -> Tensor:
    """The boundaries with the least gap at x, such as the strongest other classes, in order."""
    gaps = problem.goal.gaps(problem.clean)
    return gaps.topk(min(count, int((~gaps[0].isneginf()).sum()))).indices


def smooth_norm(problem: Problem) -> SmoothNorm:
    assert isinstance(problem.threat.norm, SmoothNorm)
    return problem.threat.norm


METHODS = {"deepfool": Method(deepfool, free("l2", "linf"), 20, confident=True)}
