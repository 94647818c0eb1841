"""What an attack is handed: inputs, a goal, a threat and a way to the model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from yoao.core.goals import NOT_FOOLED, Goal, Output
from yoao.core.network import VOTES
from yoao.core.oracle import Cost, Oracle, Passes
from yoao.core.rows import choose, where
from yoao.core.seeds import draws_by_row
from yoao.core.threat import Threat

Loss = Callable[[Goal, Output], Tensor]  # from a goal and its rows' output
SWAMPED = 5  # A clean margin of under so many times the view's error is mostly noise to it.


def margin_of(goal: Goal, output: Output) -> Tensor:
    return goal.margin(output)


def loss_of(goal: Goal, output: Output) -> Tensor:
    return goal.loss(output)


class Cache(Protocol):
    def fetch(
        self, question: str, x: Tensor, classes: Tensor, compute: Callable[[Tensor], Tensor]
    ) -> Tensor: ...


def cached(
    cache: Cache | None, question: str, x: Tensor, key: Tensor, compute: Callable[[Tensor], Passes]
) -> Passes:
    """What `compute` gives for the rows of `x` that it is handed, from the cache if possible.

    The answer is (rows, k) numbers and (rows, any) gradients. It must depend on nothing but the
    model, the input, the `question` and the input's row of the `key`.
    """
    if cache is None:
        return compute(torch.arange(len(x), device=x.device))

    def packed(rows: Tensor) -> Tensor:
        numbers, gradients = compute(rows)
        width = numbers.new_full((len(rows), 1), numbers.shape[1])
        return torch.cat([width, numbers, gradients.flatten(1)], 1)

    found = cache.fetch(question, x, key, packed)
    end = 1 + int(found[0, 0])
    return found[:, 1:end].clone(), found[:, end:].clone()


@dataclass(frozen=True)
class FirstGradient:
    """A gradient at x that an attack starts with, so that the clean pass can take it too."""

    name: str
    loss: Loss
    smoothing: float = 0.0


@dataclass(frozen=True)
class Verdicts:
    """For each row of a chunk, the last point that the caller's model confirmed, and its output."""

    points: Tensor
    output: Output

    @classmethod
    def none(cls, x: Tensor, clean: Output) -> "Verdicts":
        return cls(torch.full_like(x, math.nan), clean.clone())


@dataclass(frozen=True)
class Problem:
    """Some rows of a chunk. Points are flat, (rows, entries); `oracle.shape` is an input's."""

    oracle: Oracle
    goal: Goal
    threat: Threat
    clean: Output  # the output at x
    first_gradient: Tensor | None  # the gradient at x, for a method that has an FirstGradient
    rows: Tensor  # the rows' places in the chunk
    verdicts: Verdicts
    cache: Cache | None = None

    @classmethod
    def without_clean_pass(cls, oracle: Oracle, goal: Goal, threat: Threat) -> "Problem":
        """A chunk without its clean pass, for an attack that does not read the clean output."""
        x = threat.x
        oracle.cost, rows = Cost.zero(len(x), x.device), torch.arange(len(x), device=x.device)
        return cls(oracle, goal, threat, x[:, :0], None, rows, Verdicts(x[:, :0], x[:, :0]))

    def with_clean_pass(self) -> "Problem":
        clean = self.oracle.outputs(self.x, self.rows)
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
        return Problem(self.oracle, *parts, self.verdicts, self.cache)

    @property
    def x(self) -> Tensor:
        return self.threat.x

    def within(self, threat: Threat) -> "Problem":
        return replace(self, threat=threat)

    def using(self, **wrappers: Any) -> "Problem":
        """With other fields of the source of gradients."""
        return replace(self, oracle=self.oracle.using(**wrappers))

    def attackable(self) -> Tensor:
        """The rows on which the model is right, and that can be attacked."""
        return where(self.goal.status(self.clean) == NOT_FOOLED)

    def aside(self, threat: Threat) -> "Problem":
        """For a trial under another threat, whose successes are not the caller's."""
        verdicts = Verdicts.none(self.verdicts.points, self.verdicts.output)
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
        return draws_by_row(torch.rand, self.rows, len(self.verdicts.points), shape).to(self.x)

    def normal(self, *shape: int) -> Tensor:
        return draws_by_row(torch.randn, self.rows, len(self.verdicts.points), shape).to(self.x)

    def count_step(self) -> None:
        self.oracle.cost.steps[self.rows] += 1

    def judge(self, points: Tensor) -> Output:
        """The output of the caller's own model. A success is kept for the verifier."""
        output = self.oracle.outputs(points, self.rows)
        reached, kept, rows = self.goal.reached(output), self.verdicts, self.rows
        kept.points[rows] = choose(reached, points, kept.points[rows])
        kept.output[rows] = choose(reached, output, kept.output[rows])
        return output

    def recall(self, points: Tensor) -> Output:
        """As `judge`, without a second pass on a point that the model has just confirmed.

        For a randomised model it is the middle one of many fresh draws, by the margin.
        """
        if self.oracle.network.randomised:
            draws = self.oracle.draws(points, self.rows, VOTES)
            middle = torch.stack([self.goal.margin(z) for z in draws]).median(0).indices
            for number in middle.unique().tolist():
                draws[0][where(middle == number)] = draws[number][where(middle == number)]
            return draws[0]
        output = self.verdicts.output[self.rows]
        known = (points == self.verdicts.points[self.rows]).all(1)
        if len(fresh := where(~known)):
            output[fresh] = self[fresh].judge(points[fresh])
        return output

    def margin_gradient(
        self, points: Tensor, temperature: Tensor | None = None, smoothing: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The output at `points` and the margin's gradient, both from the tuned view."""

        def margin(output: Output, part: slice) -> Tensor:
            return self.goal[part].margin(
                output, None if temperature is None else temperature[part]
            )

        return self._sure(points, *self.oracle.differentiate(points, self.rows, margin, smoothing))

    def gradient(
        self, points: Tensor, loss: Loss = loss_of, aim: Goal | None = None,
        smoothing: float = 0.0,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """As `margin_gradient`, for a loss that may have another `aim` than the goal."""
        goal = aim or self.goal
        passes = self.oracle.differentiate(
            points, self.rows, lambda z, part: loss(goal[part], z), smoothing
        )
        return self._sure(points, *passes)

    def _sure(self, points: Tensor, output: Output, gradient: Tensor) -> Passes:
        """An output such as a detector's jumps, so no allowance covers the view's error in it."""
        jumps = self.oracle.source.view and not self.oracle.network.gives_tensors
        if jumps and len(rows := where(self.goal.reached(output))):
            output[rows] = self[rows].judge(points[rows])
        return output, gradient

    def gaps(self, points: Tensor, rivals: Tensor) -> tuple[Tensor, Tensor]:
        """The gap f_k to each boundary k in `rivals`, and its gradient w_k."""

        def compute(rows: Tensor) -> tuple[Tensor, Tensor]:
            def gap(output: Output, part: slice) -> Tensor:
                return self.goal[rows[part]].gaps(output).gather(1, rivals[rows[part]])

            output, w = self.oracle.differentiate(points[rows], self.rows[rows], gap)
            return gap(output, slice(None)), w.flatten(1)

        if self.cache and torch.equal(points, self.x):
            key = torch.cat([self.goal.cache_key()[:, None], rivals], 1)
            f, w = cached(self.cache, "gaps", points, key, compute)
        else:
            f, w = compute(self.all_rows())
        return f, self.threat.masked(w.view(*rivals.shape, -1))

    def doubt(self) -> Tensor | float:
        """How far a margin from the tuned view may be from the model's own."""
        share = self.oracle.source.doubt * self.oracle.network.gives_tensors
        return share and share * self.goal.scale(self.clean)

    def steadied(self, margin: Tensor, predicted: Tensor) -> Tensor:
        """The tuned view's `margin`, or the `predicted` one where its error would swamp it.

        Those rows are so near the boundary that a linear prediction holds.
        """
        if not (view := self.oracle.source.view) or not view.half:
            return margin
        error = SWAMPED * view.error * self.goal.scale(self.clean)
        return margin.where(self.goal.margin(self.clean) > error, predicted)

    def surely_reached(self, output: Output) -> Tensor:
        """For an output from the tuned view: would the caller's own model agree?"""
        return self.goal.margin(output) + self.doubt() < 0


def unsolved(
    problem: Problem, points: Tensor, output: Output, steps: int
) -> Iterator[tuple[Tensor, Problem, Tensor]]:
    """For each step: the rows still short of the goal, their problem and their output.

    `output` is that at `points`, which the caller then updates in place.
    """
    rows = problem.all_rows()
    for step in range(steps):
        if step:
            output = problem.judge(points[rows])
            left = where(~problem.goal.reached(output))
            rows, problem, output = rows[left], problem[left], output[left]
        if not len(rows):
            return
        problem.count_step()
        yield rows, problem, output
