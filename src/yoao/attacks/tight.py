"""`tight`: the smallest perturbation, in any norm, from a few gradients."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from yoao.attacks.descent import Best, State, advance, begin, finish, look, scale, schedule
from yoao.attacks.once import once
from yoao.core.norms import L0, L2, dot, unit
from yoao.core.problem import Problem, where
from yoao.core.ray import Ray

USUAL_STEPS = {"l2": 8, "linf": 20, "l1": 50, "l0": 100}


def tight(problem: Problem, *, steps: int | None = None) -> Tensor:
    """Find the point where the perturbation is parallel to the boundary's normal.

    Each row takes `steps` gradients. By default it takes the norm's usual number, and more where
    its linear model predicts badly.
    """
    assert problem.opening is not None
    threat, best = problem.threat, Best(problem)
    total = steps or USUAL_STEPS[threat.norm.name] * (1 if problem.goal.targets is None else 2)
    # Where distances are whole numbers, the last third of the steps goes to a second stage.
    kept_back = total // 3 if threat.has_whole_distances else 0
    on_levels = threat.has_whole_distances and not isinstance(threat.norm, L0)
    smooth = problem.within(replace(threat, levels=None)) if on_levels else problem

    problem.count_step()
    state = begin(smooth, problem.opening, torch.full_like(problem.rows, total - kept_back))
    descend(smooth, state, best, adapt=steps is None)
    if isinstance(threat.norm, L0):
        drop_entries(problem, state, best, kept_back)
    finish(problem, state, best)
    if on_levels and kept_back:
        thin_out(problem, state, best, kept_back)
    if steps is None and len(lost := where(best.distance.isinf())):
        best.points[lost] = once(problem[lost])
    return best.points


def descend(problem: Problem, state: State, best: Best, adapt: bool) -> None:
    """Advances `state` in place, until each row has had its steps."""
    rows, live, usual = problem.all_rows(), replace(state), int(state.steps.max())
    step, smoothing = 1, schedule(problem).smoothing
    while True:
        if len(done := where(live.steps <= step)):
            state[rows[done]] = live[done]
            left = where(live.steps > step)
            if not len(left):
                return
            rows, problem, live = rows[left], problem[left], live[left]
        problem.count_step()
        live = advance(problem, live, step, rows, best, smoothing * max(0, 1 - step / usual))
        step += 1
        if adapt and step == 4:
            live.steps = needed_steps(problem, live, usual)


def needed_steps(problem: Problem, state: State, usual: int) -> Tensor:
    """A linear model predicts badly over a long way, and where its gradients contradict it."""
    change = L2().size(state.u - problem.x) / math.sqrt(problem.x.shape[1]) / scale(problem)
    for_length = (8 * (change / 0.012) ** 0.85).clamp(max=30).clamp(min=usual)
    for_disagreement = 0.42 / state.agreement.clamp(0.27, 0.42)
    return (for_length * for_disagreement).nan_to_num(usual).round().long()


def drop_entries(problem: Problem, state: State, best: Best, steps: int) -> None:
    """L0: saturate the best entries by the average gradient, always fewer than so far."""
    ray = Ray.up(state.direction, problem.threat)
    count = ray.reach(dot(state.direction, state.u - problem.x))[0].ceil()
    for step in range(steps):
        count = count.minimum(best.distance - 1).clamp(1, problem.x.shape[1])
        problem.count_step()
        state.u = Ray.up(state.direction, problem.threat).at(count)
        margin, gradient, state.rate = look(problem, state.u, problem.all_rows(), best)
        state.direction, _ = unit(state.direction.lerp(gradient, 0.3 - 0.2 * step / steps))
        count = (count * torch.where(margin < 0, 0.9, 1.15)).ceil()


def thin_out(problem: Problem, state: State, best: Best, steps: int) -> None:
    """Linf on the grid: among points within the same number of levels, find the least L2."""
    rows = where(best.distance.isfinite())
    if not len(rows):
        return
    problem, state = problem[rows], state[rows]
    boxed = problem.within(replace(problem.threat, norm=L2(), limit=best.distance[rows]))
    thinner = Best(boxed)
    thinner.offer(boxed.all_rows(), best.points[rows], torch.ones_like(rows, dtype=torch.bool))
    state = replace(state, u=best.points[rows], steps=torch.full_like(rows, steps + 1))
    descend(boxed, state, thinner, adapt=False)
    finish(boxed, state, thinner)
    best.points[rows] = thinner.points
