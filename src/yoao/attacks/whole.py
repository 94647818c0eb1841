"""Nearer examples where some features are whole numbers.

A search that rounds its points pays a whole step for a feature that it wanted only a little of.
Under a linear model the cheapest point is a knapsack problem, which a few branches solve well.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from yoao.core.best import Best
from yoao.core.norms import L1, L2, TINY, Linf, Norm, dot
from yoao.core.problem import Problem
from yoao.core.rows import Rows, where
from yoao.core.samples import precise
from yoao.core.threat import Threat

GRADIENTS, TRIES = 3, 3  # linear models, and corrections of what each one has to gain
DEPTH, HALVINGS = 6, 26  # of the branches; of each bisection
PRICES = 25.0  # The logarithm of the price of a gain lies within so much of 0.
STEEPNESS = 100  # In L1 an entry fills its room while the price rises by this part of itself.
OVERSHOOT, FURTHEST = 1.001, 1e6


def with_whole_numbers(run: Callable[..., Tensor], gradients: bool) -> Callable[..., Tensor]:
    @wraps(run)
    def better(problem: Problem, **options: Any) -> Tensor:
        return rounded_well(problem, run(problem, **options), gradients)

    return better


def rounded_well(problem: Problem, points: Tensor, gradients: bool = True) -> Tensor:
    """`points`, or nearer examples. Without `gradients`, only the one at x is used."""
    threat = problem.threat
    if threat.spacing is None or not isinstance(threat.norm, Linf | L2 | L1) or not len(points):
        return points
    points = threat.project(points)
    best = Best(points, threat.distance(points).where(problem.confirms(points), math.inf))
    rows = problem.all_rows()
    for number in range(GRADIENTS if gradients else 1):
        live, before = problem[rows], best.score[rows]
        if number:
            u = best.points[rows]
            output, gradient = live.margin_gradient(u)
        else:
            u, output, known = live.x, live.clean, live.first_gradient
            gradient = live.margin_gradient(u)[1] if known is None else known
        gain = live.goal.margin(output) - dot(gradient, u - live.x)
        try_gains(live, rows, best, -gradient, gain)
        if number and not len(rows := rows[best.score[rows] < before]):
            break
    return best.points


def try_gains(problem: Problem, rows: Tensor, best: Best, w: Tensor, gain: Tensor) -> None:
    """Each trial that falls short asks the next for its shortfall too."""
    for _ in range(TRIES):
        points = problem.threat.project(cheapest(problem.threat, w, OVERSHOOT * gain))
        distance = problem.threat.distance(points)
        if not len(left := where(distance < best.score[rows])):
            return
        problem, rows, w, points = problem[left], rows[left], w[left], points[left]
        margin = problem.goal.margin(problem.judge(points))
        best.offer(rows, Best(points, distance[left].where(margin < 0, math.inf)))
        gain = dot(w, points - problem.x) + margin


def cheapest(threat: Threat, w: Tensor, gain: Tensor) -> Tensor:
    """A point with ⟨w, point − x⟩ ≥ gain and a small norm, or else the one that gains most.

    This is branch and bound. At the price at which the gain is reached, one feature jumps by a
    whole step, and each side of that jump is a branch.
    """
    assert threat.spacing is not None
    slope, norm, spacing = precise(threat.masked(w).abs()), threat.norm, precise(threat.spacing)
    scale = slope.amax(1, True).clamp(min=TINY)
    room = precise(threat.room(w)).clamp(max=FURTHEST) * (slope > 0)
    best = Best.none(room)

    def branch(node: Node, depth: int) -> None:
        short, past = node.bracket(norm, spacing)
        size = norm.size(past).where(dot(node.slope, past) >= node.gain, math.inf)
        best.offer(node.rows, Best(past, size))
        jumps = node.slope * (past - short) * (spacing > 0)
        jumped = (jumps == jumps.amax(1, True)) & (jumps > 0)
        hopeful = jumped.any(1) & (OVERSHOOT * norm.size(short) < best.score[node.rows])
        if depth and len(rows := where(hopeful)):
            branch(replace(node, least=past.where(jumped, node.least))[rows], depth - 1)
            branch(replace(node, most=short.where(jumped, node.most))[rows], depth - 1)

    every = torch.arange(len(w), device=w.device)
    root = Node(every, slope / scale, precise(gain) / scale[:, 0], 0 * room, room)
    branch(root, 0 if isinstance(norm, Linf) else DEPTH)  # In Linf, no step costs another.
    return threat.x + (w.sign() * best.points).to(w)


@dataclass
class Node(Rows):
    """Some rows, with the least and the most that each entry may move."""

    rows: Tensor
    slope: Tensor
    gain: Tensor
    least: Tensor
    most: Tensor

    def moves(self, price: Tensor, norm: Norm, spacing: Tensor) -> Tensor:
        """Those that are worth their cost if a unit of gain earns the `price`."""
        if isinstance(norm, Linf):
            wanted = price[:, None].expand_as(self.slope)
        elif isinstance(norm, L2):
            wanted = price[:, None] * self.slope + spacing / 2
        else:
            wanted = STEEPNESS * self.most * (price[:, None] * self.slope - 1)
        whole = (wanted / spacing).floor() * spacing
        return whole.where(spacing > 0, wanted).minimum(self.most).maximum(self.least)

    def bracket(self, norm: Norm, spacing: Tensor) -> tuple[Tensor, Tensor]:
        """The moves just short of the gain, and just past it."""
        low, high = torch.full_like(self.gain, -PRICES), torch.full_like(self.gain, PRICES)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            enough = dot(self.slope, self.moves(middle.exp(), norm, spacing)) >= self.gain
            low, high = low.where(enough, middle), middle.where(enough, high)
        return self.moves(low.exp(), norm, spacing), self.moves(high.exp(), norm, spacing)
