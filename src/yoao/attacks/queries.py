"""What the attacks without gradients share: asking the model, and keeping the first success."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yoao.core.problem import Problem
from yoao.core.rows import where


class Queries:
    """Asks about the rows in `self.rows`, which with `early_stop` loses the fooled ones."""

    def __init__(self, problem: Problem, early_stop: bool = True) -> None:
        self.early_stop = early_stop
        self.problem, self.rows, self.points = problem, problem.all_rows(), problem.x.clone()

    def ask(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the rows still open afterwards: their places in `points`, points and logits."""
        points = self.problem.threat.project(points)
        return self._keep(points, self.problem.judge(points))

    def ask_best(self, proposals: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """As `ask`, for each row's proposal with the least margin. All go in one pass."""
        if len(proposals) == 1:
            return self.ask(proposals[0])
        problem, count = self.problem, len(proposals)
        every = problem.all_rows().repeat(count)
        points = problem.threat[every].project(torch.cat(list(proposals)))
        logits = problem.oracle.logits(points, problem.rows[every])
        margins = problem.goal[every].margin(logits).nan_to_num(torch.inf).view(count, -1)
        best = margins.argmin(0) * len(problem) + problem.all_rows()
        return self._keep(points[best], logits[best])

    def _keep(self, points: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fooled = self.problem.goal.reached(logits) & self.early_stop
        self.points[self.rows[fooled]] = points[fooled]
        left = where(~fooled)
        self.problem, self.rows = self.problem[left], self.rows[left]
        return left, points[left], logits[left]

    def result(self, last: Tensor) -> Tensor:
        """The successes, and the `last` points of the rows still open."""
        return self.points.index_copy(0, self.rows, last)
