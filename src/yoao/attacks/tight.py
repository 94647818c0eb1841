"""`tight`: the smallest perturbation, in any norm, from a few gradients."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from yoao.attacks.descent import Nearest, State, advance, begin, finish, look, scale, schedule
from yoao.attacks.method import Method, free
from yoao.attacks.once import MARGIN_GRADIENT, once
from yoao.attacks.steep import nearer_boundaries
from yoao.core.norms import L0, L2, dot, unit
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import where

USUAL_STEPS = {"l2": 8, "linf": 20, "l1": 50, "l0": 100}
RESCUE_STEPS, RESCUE_SMOOTHING = 40, 2.0
# These were tuned on CIFAR-10 and ImageNet ResNets, and on MNIST for long ways.
L0_SHARE, LEVELS_SHARE = 0.7, 0.3  # of the steps, for the discrete second stage
ADAPTING_STEP = 3  # by which a row's distance and its gradients' agreement have shown
USUAL_CHANGE, LENGTH_POWER, MOST_FOR_LENGTH = 0.012, 0.85, 29  # Longer ways need more steps.
LOW_AGREEMENT, USUAL_AGREEMENT = 0.27, 0.42  # Less agreement needs more steps, in proportion.
# In L2 a row with a usual way stops at this unrest, or else after so many steps.
SETTLED, MOST_STEPS, MOST_FOR_LONG_WAYS = 0.05, 18, 45
# Without facets to stall on, a search gains for longer.
SMOOTH_PLAN, SMOOTH_SETTLED = 12, 0.015
# A row is astray with this share of its margin left, or this typical change of an entry.
ASTRAY_MARGIN, ASTRAY_CHANGE = 0.3, 0.25
FIRST_L0_WEIGHT, LAST_L0_WEIGHT = 0.12, 0.05  # of the newest gradient in the average
FEWER, MORE = 0.9, 1.15  # entries, after a success and after a failure


def tight(problem: Problem, *, steps: int | None = None) -> Tensor:
    """Find the point where the perturbation is parallel to the boundary's normal.

    Each row takes `steps` gradients. By default it takes the norm's usual number, more where its
    linear model predicts badly, and in L2 as many as it needs to settle. Boundaries that are far in
    score but steep are then tried too.
    """
    best = search(problem, steps)
    if steps is None:
        for rows, aimed in nearer_boundaries(problem, best):
            other = search(aimed, None)
            found = other.distance.isfinite() & problem[rows].confirms(other.points)
            best.offer(rows, other.points, found)
    return best.points


def search(problem: Problem, steps: int | None) -> Nearest:
    assert problem.first_gradient is not None
    threat, best = problem.threat, Nearest(problem)
    total = steps or USUAL_STEPS[threat.norm.name] * (2 if problem.goal.targeted else 1)
    # Where distances are whole numbers, a smooth first stage leads to a discrete second one.
    in_entries = isinstance(threat.norm, L0)
    in_levels = threat.has_whole_distances and not in_entries
    second_stage = int(total * (L0_SHARE if in_entries else LEVELS_SHARE if in_levels else 0))
    smooth = problem.within(replace(threat, levels=None)) if in_levels else problem

    problem.count_step()
    state = begin(
        smooth, problem.first_gradient, torch.full_like(problem.rows, total - second_stage)
    )
    smoothing = fading(schedule(problem).smoothing, total)
    descend(smooth, state, best, smoothing, adapt=steps is None)
    if in_entries:
        drop_entries(problem, state, best, smoothing, range(total - second_stage, total))
    finish(problem, state, best)
    if steps is None:
        rescue(problem, state, best)
    if in_levels and second_stage:
        thin_out(problem, state, best, second_stage)
    return best


def descend(
    problem: Problem,
    state: State,
    best: Nearest,
    smoothing: Callable[[int], float],
    adapt: bool = False,
) -> None:
    """Advances `state` in place, until each row has had its steps."""
    live = state[rows := problem.all_rows()]
    for step in count(1):
        settles = adapt and not schedule(problem).weight
        left = where(is_unsettled(problem, live, step) if settles else live.steps > step)
        if len(left) < len(rows):
            state[rows] = live
            if not len(left):
                return
            rows, problem, live = rows[left], problem[left], live[left]
        problem.count_step()
        live = advance(problem, live, step, rows, best, smoothing(step))
        if adapt and step == ADAPTING_STEP:
            live.steps = needed_steps(problem, live)


def is_unsettled(problem: Problem, state: State, step: int) -> Tensor:
    """Over a long way, small gains add up."""
    unrest = SMOOTH_SETTLED if problem.oracle.network.is_smooth else SETTLED
    length = length_factor(problem, state).clamp(min=1)
    settled = state.unrest < unrest / length**2
    most = (MOST_STEPS * length).clamp(MOST_STEPS, MOST_FOR_LONG_WAYS)
    return ~settled & (step < most)


def length_factor(problem: Problem, state: State) -> Tensor:
    return (typical_change(problem, state.u) / USUAL_CHANGE) ** LENGTH_POWER


def fading(width: float, total: int) -> Callable[[int], float]:
    """For each step, the smoothing of its gradient."""
    return lambda step: width * max(0, 1 - step / total)


def needed_steps(problem: Problem, state: State) -> Tensor:
    """A linear model predicts badly over a long way, and where its gradients contradict it."""
    length = length_factor(problem, state)
    for_length = (USUAL_STEPS["l2"] * length).clamp(max=MOST_FOR_LENGTH).fmax(state.steps)
    agreement = state.agreement.nan_to_num(1).clamp(LOW_AGREEMENT, USUAL_AGREEMENT)
    for_disagreement = USUAL_AGREEMENT / agreement
    least = SMOOTH_PLAN * problem.oracle.network.is_smooth
    return (for_length * for_disagreement).round().long().clamp(min=least)


def typical_change(problem: Problem, points: Tensor) -> Tensor:
    """The root mean square change of an entry, as a share of the range."""
    return L2().size(points - problem.x) / math.sqrt(problem.x.shape[1]) / scale(problem)


def rescue(problem: Problem, state: State, best: Nearest) -> None:
    """Rows that ended far from any boundary start again, with much smoother gradients."""
    astray = state.margin.abs() > ASTRAY_MARGIN * problem.goal.margin(problem.clean)
    # A count of entries or levels jumps, so there a large margin is no sign of being astray.
    astray &= not problem.threat.has_whole_distances
    astray |= best.distance.isinf() | (typical_change(problem, best.points) > ASTRAY_CHANGE)
    if not len(rows := where(astray)):
        return
    again, steps = problem[rows], torch.full_like(rows, RESCUE_STEPS)
    assert again.first_gradient is not None
    state, other = begin(again, again.first_gradient, steps), Nearest(again)
    descend(again, state, other, fading(RESCUE_SMOOTHING, RESCUE_STEPS))
    finish(again, state, other)
    best.offer(rows, other.points, other.distance.isfinite())
    if len(rows := where(best.distance.isinf())):
        best.points[rows] = once(problem[rows])


def drop_entries(
    problem: Problem, state: State, best: Nearest, smoothing: Callable[[int], float], steps: range
) -> None:
    """L0: saturate the best entries by the average gradient, always fewer than so far."""
    rows, ray = problem.all_rows(), Ray.up(state.direction, problem.threat)
    entries = ray.reach(dot(state.direction, state.u - problem.x))[0].ceil()
    for step in steps:
        entries = entries.minimum(best.distance - 1).clamp(1, problem.x.shape[1])
        state.u = Ray.up(state.direction, problem.threat).at(entries)
        problem.count_step()
        margin, gradient, state.rate = look(problem, state.u, rows, best, None, smoothing(step))
        weight = FIRST_L0_WEIGHT + (LAST_L0_WEIGHT - FIRST_L0_WEIGHT) * step / steps.stop
        state.direction, _ = unit(state.direction.lerp(gradient, weight))
        entries = (entries * torch.where(margin < 0, FEWER, MORE)).ceil()


def thin_out(problem: Problem, state: State, best: Nearest, steps: int) -> None:
    """Linf on the grid: among points within the same number of levels, find the least L2."""
    if len(rows := where(best.distance.isfinite())):
        boxed = problem.within(replace(problem.threat, norm=L2(), limit=best.distance))[rows]
        state, u = state[rows], best.points[rows]
        ray = Ray.up(state.direction, boxed.threat)
        state = replace(
            state, u=u, t=ray.reach(dot(state.direction, u - boxed.x))[0],
            steps=torch.full_like(rows, steps + 1), turn=torch.zeros_like(u),
        )  # fmt: skip
        thinnest = Nearest(boxed)
        thinnest.offer(boxed.all_rows(), state.u, torch.ones_like(rows, dtype=torch.bool))
        descend(boxed, state, thinnest, fading(0, steps))
        finish(boxed, state, thinnest)
        best.points[rows] = thinnest.points


METHODS = {
    "tight": Method(tight, free("l2", "linf", "l1", "l0"), 8, MARGIN_GRADIENT, confident=True)
}
