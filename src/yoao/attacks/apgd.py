"""APGD: Croce and Hein, ICML 2020 (Algorithm 1), and for L1, ICML 2021."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from yoao.attacks.ascent import budget
from yoao.attacks.deepfool import smooth_norm, strongest_rivals
from yoao.attacks.method import LINF, Method
from yoao.core.goals import Goal, logit
from yoao.core.norms import L1, TINY, Linf
from yoao.core.problem import Problem
from yoao.core.rows import Rows, where
from yoao.core.threat import Threat


def apgd(
    problem: Problem,
    *,
    steps: int = 10,
    loss: Literal["ce", "dlr", "targeted"] = "ce",
    rivals: int = 9,
    restarts: int = 1,
    early_stop: bool = True,
) -> Tensor:
    """PGD with momentum, whose step is halved when the loss stops rising.

    The "targeted" loss makes one run towards each of the `rivals` strongest classes. Each run has
    `steps` steps, and takes only the rows that are not yet fooled.
    """
    points, rows = problem.x.clone(), problem.all_rows()
    each_rival = loss == "targeted" and problem.goal.targets is None
    aims = strongest_rivals(problem, rivals).unbind(1) if each_rival else [problem.goal.targets]
    for aim in restarts * list(aims):
        live = problem[rows]
        goal = replace(live.goal, targets=None if aim is None else aim[rows])
        points[rows], fooled = run(live, goal, loss == "ce", steps, early_stop)
        if not len(rows := rows[~fooled]):
            break
    return points


def ratio_loss(goal: Goal, logits: Tensor) -> Tensor:
    """DLR. With too few classes for its denominator, the margin alone."""
    z = logits.topk(min(4, logits.shape[1])).values
    if goal.targets is None:
        gap = -replace(goal, guard=None).margin(logits)
        return gap / (z[:, 0] - z[:, 2] + 1e-12) if z.shape[1] >= 3 else gap
    gap = logit(logits, goal.targets) - logit(logits, goal.labels)
    return gap / (z[:, 0] - (z[:, 2] + z[:, 3]) / 2 + 1e-12) if z.shape[1] >= 4 else gap


@dataclass
class Point(Rows):
    u: Tensor
    loss: Tensor
    gradient: Tensor


@dataclass
class State(Rows):
    now: Point
    best: Point
    previous: Tensor
    alpha: Tensor
    rises: Tensor  # how often the loss rose since the last checkpoint
    checked: Tensor  # at the last checkpoint: the best loss, or for L1 its number of entries
    halved: Tensor  # at the last checkpoint
    sparsity: Tensor  # for L1, the share of entries that a step moves


def run(
    problem: Problem, aim: Goal, cross_entropy: bool, steps: int, early_stop: bool
) -> tuple[Tensor, Tensor]:
    """One run from a random start: its points, and which are fooled.

    Those leave at once, or else keep their fooled point with the highest loss.
    """
    eps, sparse = budget(problem), isinstance(problem.threat.norm, L1)
    rows, points = problem.all_rows(), problem.x.clone()
    fooled, kept_loss = torch.zeros_like(rows, dtype=torch.bool), torch.zeros_like(points[:, 0])
    loss = Goal.cross_entropy if cross_entropy else ratio_loss
    checks = checkpoints(steps, sparse)

    def visit(u: Tensor) -> tuple[Point, Tensor]:
        # Iterates stay continuous, but are judged as they would be returned.
        judged = problem.threat.project(u)
        logits, gradient = problem.gradient(judged, loss, aim)
        value, reached = loss(aim, logits), problem.surely_reached(logits)
        kept = where(~fooled[rows] | (reached & (value > kept_loss[rows])))
        places = rows[kept]
        points[places], kept_loss[places], fooled[places] = judged[kept], value[kept], reached[kept]
        left = where(~(reached & early_stop))
        return Point(u, value, problem.threat.masked(gradient)), left

    first, left = visit(project(problem.threat, problem.x + start_noise(problem)))
    one = torch.ones_like(first.loss)
    checked = one * problem.x.shape[1] if sparse else first.loss
    alpha = one * (eps if sparse else 2 * eps)
    state = State(first, first, first.u, alpha, 0 * one, checked, one > 0, 0.2 * one)
    for step in range(1, steps + 1):
        rows, problem, aim, state = rows[left], problem[left], aim[left], state[left]
        if not len(rows):
            break
        problem.count_step()
        u = sparse_step(problem, state) if sparse else momentum_step(problem, state, step == 1)
        new, left = visit(u)
        state.rises = state.rises + (new.loss > state.now.loss)
        state.previous, state.now = state.now.u, new
        state.best = state.best.where(new.loss > state.best.loss, new)
        if step in checks:
            back = adapt_sparsity(problem, state) if sparse else adapt_step(state, checks[step])
            state.now = state.now.where(back, state.best)
    return points, fooled


def checkpoints(steps: int, sparse: bool) -> dict[int, int]:
    """The steps after which to adapt, each with the gap since the one before."""
    gap, shrink, least = (
        max(int(share * steps), 1) for share in ((0.04,) * 3 if sparse else (0.22, 0.03, 0.06))
    )
    found, step = {}, 0
    while (step := step + gap) <= steps:
        found[step], gap = gap, max(gap - shrink, least)
    return found


def start_noise(problem: Problem) -> Tensor:
    norm, entries = problem.threat.norm, problem.x.shape[1]
    noise = 2 * problem.uniform(entries) - 1 if isinstance(norm, Linf) else problem.normal(entries)
    # In L1, projecting the plain noise leaves only its largest entries.
    length = (
        problem.threat.span if isinstance(norm, L1) else budget(problem) / norm.size(noise)[:, None]
    )
    return length * noise


def momentum_step(problem: Problem, state: State, first: bool) -> Tensor:
    u, direction = state.now.u, smooth_norm(problem).ascent(state.now.gradient)
    v = project(problem.threat, u + state.alpha[:, None] * direction)
    if first:
        return v
    return project(problem.threat, u + 0.75 * (v - u) + 0.25 * (u - state.previous))


def adapt_step(state: State, gap: int) -> Tensor:
    """Halves α where the loss oscillates or has stalled; those rows return to their best point."""
    halve = (state.rises <= 0.75 * gap) | (~state.halved & (state.best.loss <= state.checked))
    state.alpha = state.alpha.where(~halve, state.alpha / 2)
    state.halved, state.checked, state.rises = halve, state.best.loss, 0 * state.rises
    return halve


def sparse_step(problem: Problem, state: State) -> Tensor:
    gradient = state.now.gradient
    sizes, entries = gradient.abs(), gradient.shape[1]
    place = ((1 - state.sparsity) * entries).long().clamp(0, entries - 1)
    direction = gradient.sign() * (sizes >= sizes.sort().values.gather(1, place[:, None]))
    length = state.alpha / direction.abs().sum(1).clamp(min=TINY)
    return project(problem.threat, state.now.u + length[:, None] * direction)


def adapt_sparsity(problem: Problem, state: State) -> Tensor:
    """Resets α where the best point has grown sparser; those rows return to it."""
    entries = (state.best.u != problem.x).sum(1).to(state.alpha)
    sparser, eps = entries < 0.95 * state.checked, budget(problem)
    state.alpha = (state.alpha / 1.5).clamp(min=eps / 10).where(~sparser, eps)
    state.sparsity, state.checked = entries / (1.5 * problem.x.shape[1]), entries
    return sparser


def project(threat: Threat, points: Tensor) -> Tensor:
    """Onto the ball and the range, off the grid."""
    if isinstance(threat.norm, L1):
        # Clipping before or after the projection would waste budget, so do both at once.
        delta = points - threat.x
        sizes, room = delta.abs(), threat.room(delta)
        low, high = torch.zeros_like(sizes[:, :1]), sizes.amax(1, keepdim=True)
        for _ in range(24):
            cut = (low + high) / 2
            over = (sizes - cut).clamp_(min=0).minimum(room).sum(1, keepdim=True) > threat.radius
            low, high = low.where(~over, cut), high.where(over, cut)
        points = threat.x + delta.sign() * (sizes - high).clamp_(min=0).minimum(room)
    return replace(threat, levels=None).project(points)


METHODS = {"apgd": Method(apgd, LINF | {"l2": 0.5, "l1": 12.0}, 5)}
