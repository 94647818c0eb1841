"""What the attacks without gradients share: asking the model, and keeping the first success."""

from torch import Tensor

from yoao.core.problem import Problem
from yoao.core.rows import where


class Queries:
    """Asks about the rows in `self.rows`, which loses each row once it is fooled."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.rows, self.points = problem, problem.all_rows(), problem.x.clone()

    def ask(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the rows still open afterwards: their places in `points`, points and logits."""
        points = self.problem.threat.project(points)
        logits = self.problem.judge(points)
        fooled = self.problem.goal.reached(logits)
        self.points[self.rows[fooled]] = points[fooled]
        left = where(~fooled)
        self.problem, self.rows = self.problem[left], self.rows[left]
        return left, points[left], logits[left]

    def result(self, last: Tensor) -> Tensor:
        """The successes, and the `last` points of the rows still open."""
        return self.points.index_copy(0, self.rows, last)
