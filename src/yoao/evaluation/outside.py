"""The evaluation of a model that is only queried, with the attacks that an outsider has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from yoao.attacks.build import make_threat
from yoao.attacks.decision import decision
from yoao.attacks.guidance import substitutes_of
from yoao.attacks.margin_pgd import Closest, judged
from yoao.attacks.once import MARGIN_GRADIENT
from yoao.core.diagnostics import Diagnostics
from yoao.core.ledger import QueryOracle, can_ask, queries_left, within_queries
from yoao.core.oracle import Oracle
from yoao.core.problem import Problem, Verdicts
from yoao.core.rows import where
from yoao.evaluation.black_box import by_differences, by_scores
from yoao.evaluation.cascade import Cascade, accounted
from yoao.evaluation.config import EvaluationConfig

QUERIES = 5000  # for each input and budget, without a cap: as many as AutoAttack gives Square
FIRST_LOOK = 30  # queries, after which scores that have not moved are taken for labels
DIFFERENCE_ROUNDS = 3
ON_THE_GRID = (
    "The model is only queried, so its inputs were kept on their grid of {} levels, as files are."
)
ONLY_QUERIED = (
    "The model was only queried, {}. An attacker who has its weights, or more queries, may break "
    "more inputs; if you have the torch model that it was made from, evaluate that too."
)
Take = Callable[[Tensor, Tensor, float, Sequence[str]], None]  # rows, examples, budget, stages


def met_from_outside(chunk: Problem, plan: EvaluationConfig, found: Diagnostics) -> Problem:
    """On the inputs' grid, where they have one that the budgets reach. Records the doubt."""
    oracle, threat = chunk.oracle, chunk.threat
    assert isinstance(oracle, QueryOracle)
    plan.check_shape(oracle.shape)
    oracle.verdicts = 2 + len(plan.budgets) * (not oracle.network.labels_only)
    if not threat.is_discrete:
        grid = make_threat(chunk.x, threat.mask, replace(plan.settings, eps=None, levels="auto"))
        if grid.levels and all(eps >= grid.level * (1 - 1e-6) for eps in plan.budgets if eps):
            chunk = chunk.within(replace(grid, eps=threat.eps))
            oracle.network.notes[ON_THE_GRID.format(grid.levels)] = None
    every = torch.ones_like(chunk.rows, dtype=torch.bool)
    found.record("no gradient", chunk.rows, every)
    most = f"{oracle.cap or math.ceil(QUERIES * plan.effort):,} times for each input at most"
    found.messages["no gradient"] = ONLY_QUERIED.format(most + " and budget" * (not oracle.cap))
    return chunk


def search_from_outside(
    problem: Problem, plan: EvaluationConfig, take: Take, found: Diagnostics
) -> None:
    """With scores, from the largest budget down. Labels give distances, which serve for all."""
    assert isinstance(problem.oracle, QueryOracle)
    queries = problem.oracle.cap or math.ceil(QUERIES * plan.effort)
    search = OutsideSearch(problem, queries, plan.effort, found)
    budgets = [eps for eps in plan.budgets if eps]
    if problem.oracle.network.labels_only or not plan.budgets:
        if least := min(budgets, default=None):
            search.by_transfer(least)
        if budgets or not plan.budgets:
            search.by_labels(search.beyond(least), least)
    else:
        for eps in reversed(budgets):
            search.by_scores(eps)
            search.rows = where(search.is_within(eps))
    randomised = torch.full_like(problem.rows, problem.oracle.network.randomised, dtype=torch.bool)
    found.record("randomised", problem.rows, randomised)
    for limit in reversed(plan.budgets or [None]):
        rows = where(search.is_within(limit))
        take(rows, search.points[rows], limit or 0, [search.stage[row] for row in rows.tolist()])


class OutsideSearch:
    """Holds each row's nearest example. `rows` are those that no larger budget has left whole."""

    def __init__(self, problem: Problem, queries: int, effort: float, found: Diagnostics) -> None:
        self.problem, self.queries, self.effort, self.found = problem, queries, effort, found
        self.points, self.rows = problem.x.clone(), problem.all_rows()
        self.distance = torch.full_like(problem.x[:, 0], math.inf)
        self.stage = [""] * len(problem)

    def is_within(self, eps: float | None) -> Tensor:
        allowed = replace(self.problem.threat, eps=eps).allows(self.points)
        return allowed & self.distance.isfinite()

    def beyond(self, eps: float | None) -> Tensor:
        """The rows that have no example within the budget, and have queries left."""
        rows = self.rows[~self.is_within(eps)[self.rows]]
        return rows[can_ask(self.problem[rows])]

    def by_transfer(self, eps: float) -> None:
        """The whole cascade on each substitute, which is all that a faithful copy needs."""
        for source in substitutes_of(self.problem):
            if len(rows := self.beyond(eps)):
                with accounted("transfer", self.problem, self.found):
                    problem = self.posed(rows, eps)
                    points = cascade_on(source, problem, self.effort)
                    self.keep("transfer", rows, problem, judged(problem, points))

    def by_scores(self, eps: float) -> None:
        self.by_transfer(eps)
        if len(rows := self.beyond(eps)):
            self.by_labels(flat := rows[self.scored(rows, eps, FIRST_LOOK).score >= 1], eps)
            self.rows = self.rows[~torch.isin(self.rows, flat) | self.is_within(eps)[self.rows]]
        cost = DIFFERENCE_ROUNDS * (self.problem.x.shape[1] + 2)
        rows = self.beyond(eps)
        rows = rows[queries_left(self.problem[rows]).clamp(max=self.queries) >= 2 * cost]
        if len(rows) and not self.problem.oracle.network.randomised:
            with accounted("estimated gradients", self.problem, self.found):
                problem = self.posed(rows, eps)
                best = by_differences(problem, Closest.at_inputs(problem), DIFFERENCE_ROUNDS)
                self.keep("estimated gradients", rows, problem, best)
        if len(rows := self.beyond(eps)):
            self.scored(rows, eps, self.queries)

    def scored(self, rows: Tensor, eps: float, queries: int) -> Closest:
        with accounted("score", self.problem, self.found):
            problem = self.posed(rows, eps)
            best = by_scores(problem, queries)
            self.keep("score", rows, problem, best)
        return best

    def by_labels(self, rows: Tensor, eps: float | None) -> None:
        if not len(rows):
            return
        with accounted("decision", self.problem, self.found):
            problem = self.posed(rows, eps)
            points = decision(within_queries(problem, self.queries))
        started = (points != problem.x).any(1)
        self.offer("decision", rows[started], points[started])
        if problem.threat.bounds and problem.threat.mask is None:
            self.found.record("unbounded", problem.rows, ~started)

    def posed(self, rows: Tensor, eps: float | None) -> Problem:
        return self.problem.within(replace(self.problem.threat, eps=eps))[rows]

    def keep(self, stage: str, rows: Tensor, problem: Problem, best: Closest) -> None:
        fooled = replace(problem.goal, guard=None).reached(best.output)
        self.offer(stage, rows[fooled], best.points[fooled])

    def offer(self, stage: str, rows: Tensor, examples: Tensor) -> None:
        distance, largest = self.problem.threat[rows].distance(examples), self.problem.threat.eps
        nearer, before = distance < self.distance[rows], self.is_within(largest).sum()
        self.points[rows[nearer]], self.distance[rows[nearer]] = examples[nearer], distance[nearer]
        self.found.add(f"broke/{stage}", int(self.is_within(largest).sum() - before))
        for row in rows[nearer].tolist():
            self.stage[row] = stage


def cascade_on(substitute: Oracle, problem: Problem, effort: float) -> Tensor:
    """The best points against the substitute. None of this asks the model."""
    clean, first = substitute.outputs(problem.x, problem.rows), MARGIN_GRADIENT
    whole = clean.new_zeros(len(problem.verdicts.points), clean.shape[1])
    own = replace(
        problem, oracle=substitute, clean=clean,
        verdicts=Verdicts.none(problem.verdicts.points, whole),
    )  # fmt: skip
    gradient = own.gradient(own.x, first.loss, smoothing=first.smoothing)[1]
    points, rows = problem.x.clone(), own.attackable()
    if len(rows):
        cascade = Cascade(replace(own, first_gradient=gradient)[rows], effort, Diagnostics())
        cascade.first_steps()
        if not cascade.broken.all():
            cascade.with_gradients()
        points[rows] = cascade.best.points
    return points
