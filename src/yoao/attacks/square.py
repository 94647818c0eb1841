"""Square Attack: Andriushchenko, Croce, Flammarion and Hein, ECCV 2020."""

import math
from bisect import bisect_left

import torch
from torch import Tensor

from yoao.attacks.ascent import budget
from yoao.attacks.method import LINF, Method
from yoao.attacks.queries import image_shape, search_randomly
from yoao.core.best import Best
from yoao.core.ledger import queries_left
from yoao.core.norms import L2, TINY, unit
from yoao.core.problem import Problem

HALVINGS = 10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000  # of the window, in 10,000 queries
FULL_PASS = 24  # inputs, below which a pass is mostly overhead


def square(
    problem: Problem, *, steps: int = 5000, first_share: float = 0.8, early_stop: bool = True
) -> Tensor:
    """Redraw one square window at a time, and keep the change if it lowers the margin.

    The schedule of window sizes is scaled to `steps`. All rows share each window's place. Late in
    the search few proposals are kept, so when few rows are left, several go in one pass.
    """
    _, height, width = image_shape(problem)
    steps = min(steps, int(queries_left(problem).max()))
    smooth = isinstance(problem.threat.norm, L2)

    def proposal(live: Problem, best: Tensor, step: int) -> Tensor:
        share = first_share / 2 ** bisect_left(HALVINGS, 10_000 * step // steps)
        side = max(round(math.sqrt(share * height * width)), 1)
        if step == 0:
            delta = tiled_bumps(live) if smooth else stripes(live)
        else:
            delta = (best - live.x).view(-1, *image_shape(live))
            delta = move_mass(live, delta, side) if smooth else redraw_window(live, delta, side)
        return live.x + delta.flatten(1)

    def propose(live: Problem, best: Tensor, step: int) -> Tensor:
        count = max(min(FULL_PASS // len(live), step // 50, 8, steps - step), 1)
        return torch.cat([proposal(live, best, step + k) for k in range(count)])

    search_randomly(problem, best := Best.none(problem.x), propose, steps, early_stop)
    return best.points


def signs(problem: Problem, *shape: int) -> Tensor:
    return 2 * problem.uniform(*shape).round() - 1


def window(problem: Problem, side: int) -> tuple[slice, ...]:
    corner = (int(torch.randint(length - side + 1, ())) for length in image_shape(problem)[1:])
    return slice(None), slice(None), *(slice(start, start + side) for start in corner)


def stripes(problem: Problem) -> Tensor:
    channels, height, width = image_shape(problem)
    return budget(problem) * signs(problem, channels, 1, width).expand(-1, -1, height, -1)


def redraw_window(problem: Problem, delta: Tensor, side: int) -> Tensor:
    place = window(problem, min(side, *delta.shape[2:]))
    delta[place] = budget(problem) * signs(problem, delta.shape[1], 1, 1)
    return delta


def tiled_bumps(problem: Problem) -> Tensor:
    channels, height, width = image_shape(problem)
    side, delta = (
        max(min(height, width) // 5, 1),
        torch.zeros_like(problem.x).view(-1, channels, height, width),
    )
    for top in range(height % side // 2, height - side + 1, side):
        for left in range(width % side // 2, width - side + 1, side):
            tile = bump(side).to(delta) * signs(problem, channels, 1, 1)
            delta[:, :, top : top + side, left : left + side] = tile
    return budget(problem) * unit(delta.flatten(1))[0]


def move_mass(problem: Problem, delta: Tensor, side: int) -> Tensor:
    """Empties one window into another, together with any unused budget."""

    def mass(values: Tensor) -> Tensor:
        return values.square().sum((2, 3), keepdim=True)

    def direction(values: Tensor) -> Tensor:
        return values / mass(values).sqrt().clamp(min=TINY)

    eps, channels = budget(problem), delta.shape[1]
    side = min(max(side, 3) | 1, *delta.shape[2:])
    filled, emptied = window(problem, side), window(problem, side)
    new = direction(delta[filled]) + bump(side).to(delta) * signs(problem, channels, 1, 1)
    before = mass(delta)
    delta[filled] = delta[emptied] = 0
    unused = (eps**2 - before.sum(1, keepdim=True)).clamp(min=0) / channels
    delta[filled] = direction(new) * (unused + before - mass(delta)).clamp(min=0).sqrt()
    return eps * unit(delta.flatten(1))[0]


def bump(side: int) -> Tensor:
    """A square of unit norm, with a peak in one half and a trough in the other."""

    def peak(height: int) -> Tensor:
        ring = torch.maximum(
            (torch.arange(height) - height // 2).abs()[:, None],
            (torch.arange(side) - side // 2).abs(),
        )
        heights = (1 / torch.arange(1, side // 2 + 2) ** 2).flip(0).cumsum(0).flip(0)[ring]
        return heights / heights.norm()

    halves = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return (halves.T if torch.rand(()) < 0.5 else halves) / halves.norm()


METHODS = {"square": Method(square, LINF | {"l2": 0.5}, 0, needs="scores", takes_pixels=True)}
