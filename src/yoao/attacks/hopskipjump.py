"""HopSkipJump: Chen, Jordan and Wainwright, IEEE S&P 2020."""

import math

import torch
from torch import Tensor

from yoao.attacks.boundary import Search, rounded_at_random
from yoao.attacks.deepfool import smooth_norm
from yoao.attacks.directions import Directions
from yoao.attacks.method import Method, free
from yoao.core.ledger import queries_left
from yoao.core.norms import Linf, unit
from yoao.core.problem import Problem

MOST_HALVINGS, MOST_ON_A_GRID = 20, 10  # Single precision, or the grid, resolves no more.
STEP_TRIES = 12
PROBE_LEVELS = 0.5  # the least root mean square of a probe, on a grid


def hopskipjump(problem: Problem, *, first_probes: int = 100) -> Tensor:
    """Bisect to the boundary, estimate its normal from `first_probes`·√t signs, and step along it.

    The paper's probes are far under one level, so on a grid they are lengthened until they show.
    The last estimate is cut short, to leave enough queries for the step that uses it.
    """
    search, d = Search(problem), problem.x.shape[1]
    threat, norm = search.problem.threat, smooth_norm(problem)
    rows = search.start(problem.all_rows(), Directions(problem))
    theta = d**-2 if isinstance(norm, Linf) else d**-1.5
    most = MOST_ON_A_GRID if threat.levels else MOST_HALVINGS
    halvings, t = min(max(math.ceil(-math.log2(theta)), MOST_ON_A_GRID), most), 0
    u = search.latest.points.clone()
    while len(rows := rows[search.open(rows)]):
        u[rows], t = bisected(search, rows, u[rows], halvings), t + 1
        distance = threat[rows].distance(u[rows])
        radius = (distance / d).clamp(min=PROBE_LEVELS * threat.level * d**0.5)  # √d·θ or d·θ
        spare = int(queries_left(problem[rows]).min()) - halvings - 2
        if (probes := min(int(first_probes * t**0.5), spare)) < 1 or not search.is_repeatable(rows):
            break
        v = norm.ascent(estimated_normal(search, rows, u[rows], radius, probes))
        u[rows] = stepped(search, rows, u[rows], v * (distance / t**0.5)[:, None])
    return search.best.points


def bisected(search: Search, rows: Tensor, u: Tensor, halvings: int) -> Tensor:
    """Towards x: on the line in L2, and by clipping to a smaller box in Linf."""
    threat = search.problem.threat[rows]
    delta, u, low = u - threat.x, u.clone(), torch.zeros_like(u[:, :1])
    for halving in range(1, halvings + 1):
        if not len(live := search.open(rows)):
            break
        share = low[live] + 0.5**halving
        if isinstance(threat.norm, Linf):
            shrunk = threat.norm.shrink(delta[live], share * delta[live].abs().amax(1, True))
        else:
            shrunk = share * delta[live]
        points = threat[live].project(threat.x[live] + shrunk)
        reached, _ = search.ask(rows[live], points)
        u[live[reached]], low[live[~reached]] = points[reached], share[~reached]
    return u


def estimated_normal(
    search: Search, rows: Tensor, u: Tensor, radius: Tensor, probes: int
) -> Tensor:
    """The paper's equation 16, whose baseline is the mean of the answers."""
    threat, mean = search.problem.threat[rows], torch.zeros_like(u[:, :1])
    weighted, total = torch.zeros_like(u), torch.zeros_like(u)
    for _ in range(probes):
        if not len(live := search.open(rows)):
            break
        noise = unit(threat[live].masked(torch.randn(len(live), u.shape[1]).to(u)))[0]
        points = rounded_at_random(threat[live], u[live] + radius[live, None] * noise)
        phi = 2 * search.ask(rows[live], points)[0].to(u)[:, None] - 1
        weighted[live] += phi * (moved := points - u[live])
        total[live] += moved
        mean[live] += phi / probes
    # Where all answers agree, the baseline would leave nothing.
    return weighted - total * mean.where(mean.abs() < 1 - 0.5 / probes, 0)


def stepped(search: Search, rows: Tensor, u: Tensor, step: Tensor) -> Tensor:
    """The step is halved until it stays past the boundary."""
    threat, u = search.problem.threat[rows], u.clone()
    live = torch.arange(len(rows), device=rows.device)
    for halving in range(STEP_TRIES):
        if not len(live := live[search.open(rows[live])]):
            break
        points = threat[live].project(u[live] + step[live] / 2**halving)
        reached, _ = search.ask(rows[live], points)
        u[live[reached]], live = points[reached], live[~reached]
    return u


METHODS = {"hopskipjump": Method(hopskipjump, free("l2", "linf"), 0, needs="labels", queries=1000)}
