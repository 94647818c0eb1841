"""For a graded task: the point within a budget that does each input the most harm."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.attacks import METHODS
from yoao.attacks.ascent import Step, ascend
from yoao.attacks.margin_pgd import STEP_SIZES, descent, full_step, noise
from yoao.core.best import Best
from yoao.core.diagnostics import Diagnostics
from yoao.core.goals import DerivedGoal, Output
from yoao.core.norms import dot
from yoao.core.oracle import Passes
from yoao.core.problem import Problem
from yoao.core.samples import precise
from yoao.core.task import Task
from yoao.evaluation.black_box import by_scores

STEPS, QUERIES, SMOOTHING = 24, 400, 0.5
LATER_START = 0.35  # Later searches start harder, which suits other inputs than the softest does.
MIDWAY = 0.5  # the hardness of the soft harm, for a search without gradients
SAMPLE = 4  # inputs, for the test of the gradients
SHORT_STEP, KEPT_SHARE = 0.05, 0.4  # of the budget; of the rise that the gradient promises for it
GOAL_FIRST = 200  # over the asinh of any harm, as a point that reaches the goal is always worse


@dataclass
class Worst(Best):
    output: Output

    @classmethod
    def at(cls, problem: Problem, points: Tensor, output: Output) -> "Worst":
        goal = replace(problem.goal, guard=None)
        harm = precise(goal.harm(output)).asinh() + GOAL_FIRST * goal.reached(output)
        return cls(points, (-harm).where(goal.valid(output), math.inf), output)

    @classmethod
    def judged(cls, problem: Problem, points: Tensor) -> "Worst":
        """By the caller's own model, at the nearest allowed points."""
        points = problem.threat.project(points.where(points.isfinite(), problem.x))
        return cls.at(problem, points, problem.oracle.outputs(points, problem.rows))


@dataclass(frozen=True)
class MoreHarm(DerivedGoal):
    """A goal that comes nearer with the harm and is never reached, so that no search stops."""

    at_first: Tensor

    def gaps(self, output: Output) -> Tensor:
        gain = self.goal.soft_harm(output, MIDWAY) - self.at_first
        return -F.softplus(-gain.asinh())[:, None]


def worsen(
    problem: Problem, worst: Worst, task: Task, effort: float, gradients: bool,
    found: Diagnostics, at: str, queries: int | None = None,
) -> None:  # fmt: skip
    """Improves on `worst` in place. Doubts are recorded under the suffix `at`.

    `queries` are for a search without gradients, where the model's passes are capped.
    """
    rows, misled = problem.all_rows(), not gradients
    if gradients:
        for points in searches(problem, task, effort):
            worst.offer(rows, Worst.judged(problem, points))
    if gradients and task.accuracy and not problem.oracle.network.randomised:
        # No cascade has run, whose checks would have shown this.
        failed = misleads(problem[rows[:SAMPLE]])
        found.record(f"misleading{at}", problem.rows[:SAMPLE], failed)
        misled = bool(failed.float().mean() > 0.25)
    if misled:
        endless = MoreHarm(problem.goal, problem.goal.soft_harm(problem.clean, MIDWAY))
        queries = queries or math.ceil(QUERIES * effort)
        best = by_scores(replace(problem.aside(problem.threat), goal=endless), queries)
        worst.offer(rows, Worst.at(problem, best.points, best.output))


def searches(problem: Problem, task: Task, effort: float) -> list[Tensor]:
    if task.searched_by:
        return [by_method(problem, task.searched_by, task.searched_steps, effort)]
    if (own := task.search(problem, effort)) is not None:
        return [own]
    steps = math.ceil(STEPS * math.sqrt(effort))
    first = raise_harm(problem, problem.x, steps)
    # An error can grow in either direction, and the way that is steeper at x need not go further.
    others = [2 * problem.x - first]
    others += [problem.x + noise(problem) for _ in range(round(math.sqrt(effort)) - 1)]
    return [first, *(raise_harm(problem, start, steps, LATER_START) for start in others)]


def by_method(problem: Problem, name: str, steps: int | None, effort: float) -> Tensor:
    method = METHODS[name]
    options = {option: parameter.default for option, parameter in method.options.items()}
    options["steps"] = math.ceil((steps or options["steps"]) * effort)
    options |= {"early_stop": False} if "early_stop" in options else {}
    if first := method.first_gradient:
        gradient = problem.gradient(problem.x, first.loss, smoothing=first.smoothing)[1]
        problem = replace(problem, first_gradient=gradient)
    return method.run(problem, **options)


def raise_harm(problem: Problem, start: Tensor, steps: int, begun: float = 0.0) -> Tensor:
    """Steps up the soft harm that fall along a cosine. Gives each row's worst iterate."""
    best, (first, last) = Best.none(problem.x), STEP_SIZES[problem.threat.norm.name]
    best.score = precise(best.score)

    def gradient(step: Step) -> Passes:
        done, point = step.number / steps, problem.threat.project(step.u)
        hardness = begun + (1 - begun) * done
        output, slope = problem.gradient(
            point, lambda goal, z: goal.soft_harm(z, hardness), smoothing=SMOOTHING * (1 - done)
        )
        best.offer(step.rows, Best(point, Worst.at(problem, point, output).score))
        return output, slope

    def move(step: Step, slope: Tensor) -> Tensor:
        size = last + (first - last) * (1 + math.cos(math.pi * step.number / steps)) / 2
        return descent(problem, step.u, -slope, size)

    ascend(problem, move, steps + 1, start, False, gradient)
    return best.points


def misleads(problem: Problem) -> Tensor:
    """Whether the loss fails to rise as its gradient promises, over a short step and a long one."""
    gradient, before = problem.gradient(problem.x)[1], problem.goal.loss(problem.clean)
    failed = torch.ones_like(problem.rows, dtype=torch.bool)
    for share in SHORT_STEP, 1:
        near = problem.aside(problem.threat.scaled(share))
        step = Worst.judged(near, full_step(near, -gradient))
        promised = dot(gradient, step.points - problem.x)
        failed &= ~(problem.goal.loss(step.output) - before > KEPT_SHARE * promised)
        if not failed.any():
            break
    return failed
