"""Boundaries that are far off in score, and yet near, because they are steep."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yoao.attacks.descent import Nearest, scale
from yoao.core.goals import DerivedGoal, Output
from yoao.core.norms import TINY, dot
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import where

PROBES, PROBE_SIZE = (8, 64), 0.02  # one for every four rows, within these; a share of the range
# Probes misjudge a slope by a quarter, so a boundary must seem this much steeper than that reached.
STEEPER = 1.4
MOST_BOUNDARIES = 4
NEARER = 0.99  # of the distance so far, by a boundary's own linear model


@dataclass(frozen=True)
class OneBoundary(DerivedGoal):
    """Of those of the `goal`."""

    boundary: Tensor

    def gaps(self, output: Output) -> Tensor:
        return self.goal.gaps(output).gather(1, self.boundary[:, None])

    def scale(self, clean: Output) -> Tensor:
        return self.goal.scale(clean)


def nearer_boundaries(problem: Problem, best: Nearest) -> Iterator[tuple[Tensor, Problem]]:
    """Rows that may have a nearer boundary than `best` is on, and their problem of reaching it."""
    goal, gaps = problem.goal, -problem.goal.gaps(problem.clean)
    if goal.targeted or gaps.shape[1] < 2 or problem.oracle.network.randomised:
        return
    final, slopes = goal.gaps(problem.verdicts.output[problem.rows]), probed_slopes(problem)
    known = final.argmax(1, keepdim=True)
    # Each estimate is a share of the distance so far, and errs on the near side.
    steepness = slopes / slopes.gather(1, known).clamp(min=TINY)
    estimates = gaps / gaps.gather(1, known) / steepness / STEEPER
    estimates = estimates.where(steepness > STEEPER, 1).nan_to_num(1, 1)
    for _ in range(MOST_BOUNDARIES):
        estimate, boundary = estimates.min(1)
        if not len(rows := where(estimate < 1)):
            return
        estimates.scatter_(1, boundary[:, None], math.inf)
        one = OneBoundary(goal, boundary, guard=goal.guard)
        aimed = replace(problem, goal=one)[rows]
        aimed.count_step()
        output, gradient = aimed.margin_gradient(u := best.points[rows])
        aimed = replace(aimed, first_gradient=gradient)
        ray, limit = Ray.up(-gradient, aimed.threat), NEARER * best.distance[rows]
        margin = aimed.goal.margin(output) - dot(gradient, u - aimed.x)
        t, gain = ray.reach(margin)
        if len(nearer := where((gain >= 0.99 * margin) & (ray.length(t) < limit))):
            yield rows[nearer], aimed[nearer]


def probed_slopes(problem: Problem) -> Tensor:
    """How far noise moves each gap. It is tried on one input, and serves all of them."""
    count = min(max(len(problem) // 4, PROBES[0]), PROBES[1])
    probed = problem.taken(problem.rows.new_zeros(count))
    noise = torch.randn(probed.x.shape).to(probed.x) * PROBE_SIZE * scale(probed)[:, None]
    outputs = probed.oracle.outputs(probed.threat.project(probed.x + noise), probed.rows)
    moved = [problem.goal.gaps(output.expand_as(problem.clean)) for output in outputs]
    return torch.stack(moved).nan_to_num(0, 0, 0).std(0)
