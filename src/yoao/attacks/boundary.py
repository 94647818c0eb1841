"""What the attacks on labels share: a first example, and the search along a ray for the nearest."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yoao.attacks.directions import Directions
from yoao.attacks.guidance import guided_steps
from yoao.core.best import Best
from yoao.core.goals import Output
from yoao.core.ledger import QueryOracle, can_ask, queries_left
from yoao.core.norms import TINY
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import where
from yoao.core.threat import Threat

# The first tries' root mean square, as a share of the range: about what fools a plain network.
FIRST_GUIDED, FIRST_NOISE = 0.006, 0.02
GROWTH, SHRINKAGE = 1.8, 0.7  # of a radius: until the first success, and after each
SATURATED = 8  # ranges, beyond which nearly every entry of a noise is clipped
GUIDED_QUERIES = NOISE_QUERIES = 8
OTHERS_WEIGHED = 128  # of the chunk's inputs, as starts
CLEAR_VOTE = 0.7  # as a margin: a randomised model's label counts if 7 draws of 8 give it
FLUKES = 0.02  # the share of repeated answers that rounding may change, at the very boundary
FEWEST_TO_AVERAGE = 150  # queries, which pay for a search on averaged answers and for its vote
NO_START = (
    "For some inputs no query reached the goal, so the search could not begin, and their failure "
    "is no sign of robustness; give a substitute, or add inputs that the model puts in the class "
    "to arrive at."
)


@dataclass
class Example(Best):
    """Its `score` is its distance."""

    output: Output


class Search:
    """Asks the model only whether the goal is reached, and keeps each row's nearest example.

    A row is left alone once it has no query left, or has an example within the budget.
    """

    def __init__(self, problem: Problem) -> None:
        self.eps, self.problem = (
            problem.threat.eps,
            problem.within(replace(problem.threat, eps=None)),
        )
        self.best = self.nothing()
        self.latest = self.nothing()  # the nearest since the last start
        self._allow_for_noise()

    def nothing(self) -> Example:
        x = self.problem.x
        return Example(x.clone(), torch.full_like(x[:, 0], math.inf), self.problem.clean.clone())

    def open(self, rows: Tensor) -> Tensor:
        """The places among the `rows` of those that are not to be left alone."""
        places = can_ask(self.problem[rows])
        if self.eps is None:
            return places
        return places[self.best.score[rows[places]] > self.eps * (1 + 1e-5)]

    def ask(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Output]:
        """Which of these allowed points reach the goal, and the model's output."""
        problem = self.problem[rows]
        problem.count_step()
        output = problem.oracle.outputs(points, problem.rows)
        reached = problem.goal.reached(output)
        found = Example(points, problem.threat.distance(points).where(reached, math.inf), output)
        self.best.offer(rows, found)
        self.latest.offer(rows, found)
        if isinstance(problem.oracle, QueryOracle):
            within = found.score <= (math.inf if self.eps is None else self.eps * (1 + 1e-5))
            problem.oracle.record(problem.rows, found.score.where(within, math.inf))
        return reached, output

    def narrow(
        self, rows: Tensor, normal: Tensor, gain: Tensor, step: float, queries: int
    ) -> Tensor:
        """The gain along the `normal` at which the cheapest way up it crosses the boundary.

        It goes out or in from `gain`, by a `step` in the logarithm that doubles, and then bisects.
        """
        ray, gain = Ray.up(normal, self.problem.threat[rows]), gain.clone()
        low, high = torch.zeros_like(gain), torch.full_like(gain, math.inf)
        for asked in range(queries):
            if not len(live := self.open(rows)):
                break
            some, tried = ray[live], gain[live]
            reached, _ = self.ask(rows[live], some.at(some.reach(tried, tolerance=2e-3)[0]))
            high[live[reached]], low[live[~reached]] = tried[reached], tried[~reached]
            factor = math.exp(min(step * 2**asked, 1))
            onward = (high / factor).where(low == 0, low * factor)
            gain[live] = (low * high).sqrt().where((low > 0) & high.isfinite(), onward)[live]
        return gain

    def is_repeatable(self, rows: Tensor) -> bool:
        """Noise that leaves the label of a clean input alone still shows at the boundary.

        If it does, the examples so far were lucky draws, and they are forgotten.
        """
        network = self.problem.oracle.network
        rows = rows[queries_left(self.problem[rows]) >= FEWEST_TO_AVERAGE]
        if network.randomised or not len(rows := rows[self.best.score[rows].isfinite()]):
            return True
        if (~self.ask(rows, self.best.points[rows])[0]).float().mean() <= FLUKES:
            return True
        network.take_as_randomised()
        self.best = self.nothing()
        self._allow_for_noise()
        return False

    def _allow_for_noise(self) -> None:
        problem, network = self.problem, self.problem.oracle.network
        if network.randomised and network.labels_only:
            guard = torch.full_like(problem.x[:, 0], CLEAR_VOTE)
            self.problem = replace(problem, goal=replace(problem.goal, guard=guard))

    def start(self, rows: Tensor, directions: Directions, again: bool = False) -> Tensor:
        """Finds a `latest` example, at any distance. Gives the rows that have one."""
        self.latest, others = self.nothing(), self.problem.goal.targeted or again
        if directions.substitutes and not again:
            self._start_from_substitutes(rows)
        if others:
            self._start_from_others(self._without_start(rows), nearest=not again)
        self._start_from_noise(self._without_start(rows), directions, NOISE_QUERIES)
        if not others:
            self._start_from_others(self._without_start(rows), nearest=True)
        while len(lost := self._without_start(rows)):
            self._start_from_noise(lost, directions, 2 * NOISE_QUERIES)
        if self.best.score[rows].isinf().any() and not again:
            self.problem.oracle.network.notes[NO_START] = None
        return rows[self.latest.score[rows].isfinite()]

    def _without_start(self, rows: Tensor) -> Tensor:
        rows = rows[self.latest.score[rows].isinf()]
        return rows[self.open(rows)]

    def _start_from_substitutes(self, rows: Tensor) -> None:
        """Attacks them within a radius that shrinks and grows with the model's answers."""
        delta, momentum = torch.zeros(2, *self.problem.x.shape).to(self.problem.x)
        size = FIRST_GUIDED * scale_of(self.problem)
        for asked in range(2 * GUIDED_QUERIES):
            rows = rows[self.open(rows)] if asked < GUIDED_QUERIES else self._without_start(rows)
            if not len(rows):
                return
            problem = self.problem[rows]
            delta[rows], momentum[rows] = guided_steps(
                problem, delta[rows], momentum[rows], size[rows]
            )
            reached, _ = self.ask(rows, problem.threat.project(problem.x + delta[rows]))
            factor = torch.where(self.latest.score[rows].isinf(), GROWTH, SHRINKAGE**-0.5)
            size[rows] *= (factor := factor.where(~reached, SHRINKAGE))
            delta[rows] *= factor[:, None]

    def _start_from_noise(self, rows: Tensor, directions: Directions, queries: int) -> None:
        """At a radius that grows until some direction succeeds, and then shrinks."""
        scale = scale_of(self.problem) * self.problem.x.shape[1] ** 0.5
        radius = FIRST_NOISE * scale
        for _ in range(queries):
            if not len(rows := rows[self.open(rows)]):
                return
            problem = self.problem[rows]
            points = problem.x + radius[rows, None] * directions.noise(problem)
            reached, _ = self.ask(rows, problem.threat.project(points))
            factor = torch.where(self.latest.score[rows].isinf(), GROWTH, 1.0)
            radius[rows] *= factor.where(~reached, SHRINKAGE)
            radius = radius.minimum(SATURATED * scale) if problem.threat.bounds else radius

    def _start_from_others(self, rows: Tensor, nearest: bool) -> None:
        """Another input of the chunk, whose clean output would reach this row's goal."""
        oracle = self.problem.oracle
        if not (len(rows) and isinstance(oracle, QueryOracle) and oracle.chunk):
            return
        problem, others = self.problem[rows], oracle.chunk
        chosen, order = Best.none(problem.x), torch.randperm(len(others)).to(rows)
        for weighed, other in enumerate(order[:, None]):
            if weighed >= OTHERS_WEIGHED * nearest and chosen.score.isfinite().all():
                break
            points = others.x[other].expand_as(problem.x)
            fits = problem.goal.reached(others.clean[other.expand(len(rows))])
            rank = problem.threat.distance(points).where(fits, math.inf)
            rank = rank if nearest else rank.where(chosen.score.isinf(), math.inf)
            chosen.offer(problem.all_rows(), Best(points, rank))
        if len(found := where(chosen.score.isfinite())):
            self.ask(rows[found], problem[found].threat.project(chosen.points[found]))


def scale_of(problem: Problem) -> Tensor:
    """For each row, the width of an entry's range, or without bounds a few times its entries."""
    if problem.threat.bounds:
        return torch.full_like(problem.x[:, 0], problem.threat.span)
    size = problem.x.square().mean(1).sqrt()
    return 4 * size.where(size > TINY, 1)


def rounded_at_random(threat: Threat, points: Tensor) -> Tensor:
    """Allowed points. A change of under half a level survives this, on average."""
    if not threat.is_discrete:
        return threat.project(points)
    level = threat.level if threat.spacing is None else threat.spacing
    return threat.project(points + (torch.rand(points.shape).to(points) - 0.5) * level)
