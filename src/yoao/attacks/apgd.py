"""APGD: Croce and Hein, ICML 2020 (Algorithm 1), and for L1, ICML 2021."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from yoao.attacks.ascent import Step, ascend, budget
from yoao.attacks.deepfool import smooth_norm, strongest_rivals
from yoao.attacks.method import LINF, Method
from yoao.core.best import Best
from yoao.core.goals import Goal, Output, column
from yoao.core.norms import L1, TINY, Linf
from yoao.core.oracle import Passes
from yoao.core.problem import Loss, Problem, loss_of
from yoao.core.rows import Rows, where
from yoao.tasks.classification.task import ClassGoal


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
    each_rival = loss == "targeted" and not problem.goal.targeted
    for rival in restarts * (list(strongest_rivals(problem, rivals).T) if each_rival else [None]):
        live = problem[rows]
        aim = live.goal if rival is None else towards(live.goal, rival[rows])
        points[rows], fooled = run(
            live, aim, loss_of if loss == "ce" else ratio_loss, steps, early_stop
        )
        if not len(rows := rows[~fooled]):
            break
    return points


def towards(goal: Goal, rivals: Tensor) -> Goal:
    return replace(goal, targets=rivals) if isinstance(goal, ClassGoal) else goal


def ratio_loss(goal: Goal, logits: Output) -> Tensor:
    """DLR. With too few classes for its denominator, the margin alone."""
    gap = -replace(goal, guard=None).margin(logits)
    if not isinstance(goal, ClassGoal):
        return gap
    z = logits.topk(min(4, logits.shape[1])).values
    if goal.targets is None:
        return gap / (z[:, 0] - z[:, 2] + 1e-12) if z.shape[1] >= 3 else gap
    gap = column(goal.gaps(logits), goal.targets)
    return gap / (z[:, 0] - (z[:, 2] + z[:, 3]) / 2 + 1e-12) if z.shape[1] >= 4 else gap


@dataclass
class Point(Rows):
    u: Tensor
    loss: Tensor
    gradient: Tensor


@dataclass
class State(Rows):
    rows: Tensor
    now: Point
    best: Point
    previous: Tensor
    alpha: Tensor
    rises: Tensor  # how often the loss rose since the last checkpoint
    checked: Tensor  # at the last checkpoint: the best loss, or for L1 its number of entries
    halved: Tensor  # at the last checkpoint
    sparsity: Tensor  # for L1, the share of entries that a step moves


def run(
    problem: Problem, aim: Goal, loss: Loss, steps: int, early_stop: bool
) -> tuple[Tensor, Tensor]:
    """One run from a random start: its points, and which are fooled.

    Those leave at once, or else keep their fooled point with the highest loss.
    """
    sparse, best = isinstance(problem.threat.norm, L1), Best.none(problem.x)
    checks, losses = checkpoints(steps, sparse), torch.empty_like(best.score)
    state: State | None = None

    def gradient(step: Step) -> Passes:
        # Iterates stay continuous, but are judged as they would be returned.
        live, point = step.problem, step.problem.threat.project(step.u)
        output, slope = live.gradient(point, loss, aim[step.rows])
        losses[step.rows] = value = loss(aim[step.rows], output)
        best.offer(step.rows, Best(point, (-value).where(live.surely_reached(output), math.inf)))
        return output, slope

    def move(step: Step, slope: Tensor) -> Tensor:
        nonlocal state
        live, new = step.problem, Point(step.u, losses[step.rows], slope)
        if state is None:
            state = first_state(step, new, sparse)
        else:
            if len(step.rows) < len(state.rows):
                state = state[where(torch.isin(state.rows, step.rows))]
            state.rises = state.rises + (new.loss > state.now.loss)
            state.previous, state.now = state.now.u, new
            state.best = state.best.where(new.loss > state.best.loss, new)
        if gap := checks.get(step.number):
            back = adapt_sparsity(live, state) if sparse else adapt_step(state, gap)
            state.now = state.now.where(back, state.best)
        u = sparse_step(live, state) if sparse else momentum_step(live, state, not step.number)
        return u - step.u

    points = ascend(problem, move, steps, problem.x + start_noise(problem), early_stop, gradient)
    if len(rows := where(best.score.isinf())):
        points[rows] = problem[rows].threat.project(points[rows])
        reached = problem[rows].goal.reached(problem[rows].judge(points[rows]))
        best.points[rows], best.score[rows[reached]] = points[rows], 0
    return best.points, best.score.isfinite()


def first_state(step: Step, first: Point, sparse: bool) -> State:
    one, eps = torch.ones_like(first.loss), budget(step.problem)
    checked = one * step.u.shape[1] if sparse else first.loss
    alpha = one * (eps if sparse else 2 * eps)
    return State(step.rows, first, first, first.u, alpha, 0 * one, checked, one > 0, 0.2 * one)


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
    v = problem.threat.continuous.nearest(u + state.alpha[:, None] * direction)
    if first:
        return v
    return problem.threat.continuous.nearest(u + 0.75 * (v - u) + 0.25 * (u - state.previous))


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
    return problem.threat.continuous.nearest(state.now.u + length[:, None] * direction)


def adapt_sparsity(problem: Problem, state: State) -> Tensor:
    """Resets α where the best point has grown sparser; those rows return to it."""
    entries = (state.best.u != problem.x).sum(1).to(state.alpha)
    sparser, eps = entries < 0.95 * state.checked, budget(problem)
    state.alpha = (state.alpha / 1.5).clamp(min=eps / 10).where(~sparser, eps)
    state.sparsity, state.checked = entries / (1.5 * problem.x.shape[1]), entries
    return sparser


METHODS = {"apgd": Method(apgd, LINF | {"l2": 0.5, "l1": 12.0}, 5)}
