"""What an attack is handed: inputs, a goal, a threat and a way to the model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yoao.core.classifier import VOTES
from yoao.core.goals import Goal, logit
from yoao.core.oracle import Cost, Oracle
from yoao.core.outputs import spread
from yoao.core.rows import where
from yoao.core.threat import Threat

Loss = Callable[[Goal, Tensor], Tensor]  # from a goal and its rows' logits


@dataclass(frozen=True)
class FirstGradient:
    """A gradient at x that an attack starts with, so that the clean pass can take it too."""

    name: str
    loss: Loss
    smoothing: float = 0.0


@dataclass(frozen=True)
class Verdicts:
    """For each row of a chunk, the last point that the caller's model confirmed, and its logits."""

    points: Tensor
    logits: Tensor

    @classmethod
    def none(cls, x: Tensor, clean: Tensor) -> "Verdicts":
        return cls(torch.full_like(x, math.nan), torch.full_like(clean, math.nan))


@dataclass(frozen=True)
class Problem:
    """Some rows of a chunk. Points are flat, (rows, entries); `oracle.shape` is an input's."""

    oracle: Oracle
    goal: Goal
    threat: Threat
    clean: Tensor  # the logits at x
    first_gradient: Tensor | None  # the gradient at x, for a method that has an FirstGradient
    rows: Tensor  # the rows' places in the chunk
    verdicts: Verdicts

    @classmethod
    def without_clean_pass(cls, oracle: Oracle, goal: Goal, threat: Threat) -> "Problem":
        """A chunk without its clean pass, for an attack that does not read the clean logits."""
        x = threat.x
        oracle.cost, rows = Cost.zero(len(x), x.device), torch.arange(len(x), device=x.device)
        return cls(oracle, goal, threat, x[:, :0], None, rows, Verdicts(x[:, :0], x[:, :0]))

    def with_clean_pass(self) -> "Problem":
        clean = self.oracle.logits(self.x, self.rows)
        return replace(self, clean=clean, verdicts=Verdicts.none(self.x, clean))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Tensor) -> "Problem":
        """The same problem on fewer rows, given as increasing indices."""
        if len(rows) == len(self):
            return self
        return self.taken(rows)

    def repeated(self, times: int) -> "Problem":
        """All the rows, and all again, for trying several points of each in one forward pass."""
        return self.taken(self.all_rows().repeat(times))

    def taken(self, rows: Tensor) -> "Problem":
        """Any rows, in any order, and any number of times."""
        first_gradient = None if self.first_gradient is None else self.first_gradient[rows]
        parts = (
            self.goal[rows],
            self.threat[rows],
            self.clean[rows],
            first_gradient,
            self.rows[rows],
        )
        return Problem(self.oracle, *parts, self.verdicts)

    @property
    def x(self) -> Tensor:
        return self.threat.x

    def within(self, threat: Threat) -> "Problem":
        return replace(self, threat=threat)

    def aside(self, threat: Threat) -> "Problem":
        """For a trial under another threat, whose successes are not the caller's."""
        verdicts = Verdicts.none(self.verdicts.points, self.verdicts.logits)
        return replace(self, threat=threat, verdicts=verdicts)

    def unlimited(self) -> "Problem":
        """Without a budget, for a trial whose successes are not the caller's."""
        return self.aside(replace(self.threat, eps=None, radii=None))

    def confirms(self, points: Tensor) -> Tensor:
        """Whether the model errs on the points, however narrowly."""
        return replace(self.goal, guard=None).reached(self.recall(points))

    def all_rows(self) -> Tensor:
        return torch.arange(len(self), device=self.x.device)

    def uniform(self, *shape: int) -> Tensor:
        """Draws in [0, 1) for each row. They do not depend on which other rows are left."""
        return torch.rand(len(self.verdicts.points), *shape).to(self.x)[self.rows]

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(len(self.verdicts.points), *shape).to(self.x)[self.rows]

    def count_step(self) -> None:
        self.oracle.cost.steps[self.rows] += 1

    def judge(self, points: Tensor) -> Tensor:
        """The logits of the caller's own model. A success is kept for the verifier."""
        logits = self.oracle.logits(points, self.rows)
        reached = where(self.goal.reached(logits))
        self.verdicts.points[self.rows[reached]] = points[reached]
        self.verdicts.logits[self.rows[reached]] = logits[reached]
        return logits

    def recall(self, points: Tensor) -> Tensor:
        """As `judge`, without a second pass on a point that the model has just confirmed.

        For a randomised model it is the middle one of many fresh draws, by the margin.
        """
        if self.oracle.classifier.randomised:
            draws = self.oracle.draws(points, self.rows, VOTES)
            middle = torch.stack([self.goal.margin(z) for z in draws]).median(0).indices
            return draws[middle, self.all_rows()]
        logits = self.verdicts.logits[self.rows]
        known = (points == self.verdicts.points[self.rows]).all(1)
        if len(fresh := where(~known)):
            logits[fresh] = self[fresh].judge(points[fresh])
        return logits

    def margin_gradient(
        self, points: Tensor, temperature: Tensor | None = None, smoothing: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The logits at `points` and the margin's gradient, both from the tuned view."""

        def margin(logits: Tensor, part: slice) -> Tensor:
            return self.goal[part].margin(
                logits, None if temperature is None else temperature[part]
            )

        return self.oracle.differentiate(points, self.rows, margin, smoothing)

    def gradient(
        self, points: Tensor, loss: Loss = Goal.cross_entropy, aim: Goal | None = None,
        smoothing: float = 0.0,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """As `margin_gradient`, for a loss that may have another `aim` than the goal."""
        goal = aim or self.goal
        return self.oracle.differentiate(
            points, self.rows, lambda z, part: loss(goal[part], z), smoothing
        )

    def gaps(self, points: Tensor, rivals: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """f_k = z_k − z_c for each class k in `rivals` and c in `classes`, and its gradient w_k."""

        def compute(rows: Tensor) -> tuple[Tensor, Tensor]:
            def gap(logits: Tensor, part: slice) -> Tensor:
                asked = rows[part]
                return logits.gather(1, rivals[asked]) - logits.gather(1, classes[asked, None])

            logits, w = self.oracle.differentiate(points[rows], self.rows[rows], gap)
            return gap(logits, slice(None)), w.flatten(1)

        if self.oracle.cache and torch.equal(points, self.x):
            asked = torch.cat([classes[:, None], rivals], 1)
            f, w = self.oracle.remembered("gaps", points, asked, compute)
        else:
            f, w = compute(self.all_rows())
        return f, self.threat.masked(w.view(*rivals.shape, -1))

    def logit_gradient(self, points: Tensor, classes: Tensor) -> Tensor:
        return self.oracle.differentiate(
            points, self.rows, lambda logits, part: logit(logits, classes[part])
        )[1]

    def surely_reached(self, logits: Tensor) -> Tensor:
        """For logits from the tuned view: would the caller's own model agree?"""
        return self.goal.margin(logits) + self.oracle.doubt * spread(self.clean) < 0


def unsolved(
    problem: Problem, points: Tensor, logits: Tensor, steps: int
) -> Iterator[tuple[Tensor, Problem, Tensor]]:
    """For each step: the rows still short of the goal, their problem and their logits.

    `logits` are those at `points`, which the caller then updates in place.
    """
    rows = problem.all_rows()
    for step in range(steps):
        if step:
            logits = problem.judge(points[rows])
            left = where(~problem.goal.reached(logits))
            rows, problem, logits = rows[left], problem[left], logits[left]
        if not len(rows):
            return
        problem.count_step()
        yield rows, problem, logits
