"""What the attacks without gradients share: the random search, and keeping the best answer."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from yoao.core.best import Best
from yoao.core.goals import Output
from yoao.core.ledger import queries_left
from yoao.core.problem import Problem
from yoao.core.rows import where

# From the open rows' problem, their best points and the queries so far: the points to try next.
# It may give several for each row, all rows first and then all again.
Propose = Callable[[Problem, Tensor, int], Tensor]
Measure = Callable[
    [Problem, Tensor, Output], Any
]  # gives a `Best`, whose score is under 0 if fooled


def by_margin(problem: Problem, points: Tensor, output: Output) -> Best:
    return Best(points, problem.goal.margin(output).where(problem.goal.valid(output), math.inf))


def search_randomly(
    problem: Problem, best: Best, propose: Propose, queries: int, early_stop: bool = True,
    measure: Measure = by_margin,
) -> None:  # fmt: skip
    """Tries changes to the `best` points, and keeps in place each that lowers the score."""
    rows, asked, many = problem.all_rows(), 0, problem
    while asked < queries:
        left = queries_left(problem)
        if (done := (left == 0) | ((best.score[rows] < 0) & early_stop)).any():
            rows, problem, left = rows[~done], problem[where(~done)], left[~done]
            if not len(rows):
                return
            many = problem
        points = propose(problem, best.points[rows], asked)[: len(rows) * int(left.min())]
        if len(many) != len(points):
            many = problem.repeated(len(points) // len(rows))
        points, count = many.threat.project(points), len(points) // len(rows)
        output = many.oracle.outputs(points, many.rows) if count > 1 else many.judge(points)
        trials = measure(many, points, output)
        if count > 1:
            trials = trials[trials.score.view(count, -1).argmin(0) * len(rows) + problem.all_rows()]
        best.offer(rows, trials)
        problem.oracle.cost.steps[problem.rows] += count
        asked += count


def image_shape(problem: Problem) -> tuple[int, ...]:
    """Channels, height and width. Any other input counts as one row of grey pixels."""
    shape = problem.oracle.shape
    return tuple(shape) if len(shape) == 3 else (1, 1, shape.numel())


class Queries:
    """Asks about the rows in `self.rows`, which loses each row once it is fooled or spent."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.rows, self.best = problem, problem.all_rows(), Best.none(problem.x)
        self.output = problem.clean.clone()  # at the best points

    def ask(self, points: Tensor) -> tuple[Tensor, Tensor, Output]:
        """For the rows still open afterwards: their places in `points`, points and output."""
        output = self.problem.judge(points := self.problem.threat.project(points))
        trials = by_margin(self.problem, points, output)
        lower = where(trials.score < self.best.score[self.rows])
        self.output[self.rows[lower]] = output[lower]
        self.best.offer(self.rows, trials)
        left = where((trials.score >= 0) & (queries_left(self.problem) > 0))
        self.problem, self.rows = self.problem[left], self.rows[left]
        return left, points[left], output[left]
