"""Takes each block of inputs through the budgets, and keeps the worst case of each input."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.build import make_threat
from yoao.attacks.margin_pgd import Closest, climb, full_step, judged
from yoao.attacks.runner import Runner
from yoao.attacks.superdeepfool import bisect
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.goals import INVALID, STATUSES, Output
from yoao.core.ledger import QueryOracle
from yoao.core.measures import tally_of
from yoao.core.network import Model
from yoao.core.oracle import Oracle
from yoao.core.outcome import Outcome, Totals
from yoao.core.problem import Problem
from yoao.core.records import EvaluationRecord
from yoao.core.result import Result
from yoao.core.rows import where
from yoao.core.samples import Samples, precise
from yoao.core.threat import Threat
from yoao.core.verify import verify
from yoao.evaluation import model_checks
from yoao.evaluation.cascade import Cascade, accounted
from yoao.evaluation.config import EvaluationConfig
from yoao.evaluation.escalation import Escalation
from yoao.evaluation.outside import met_from_outside, search_from_outside
from yoao.evaluation.worst_case import Worst, worsen

# The inputs that are ranked together. No device or batch size changes their number.
BLOCK_ROWS, BLOCK_ENTRIES = 512, 2**25
# The curve is settled where the cascade fails within this share of an input's distance.
CURVE_SHARE, CURVE_ROUNDS = 0.97, 8
WEAKEST = 12  # of a block's examples are shortened, for the report to show


@dataclass
class Breaks:
    """For each attacked row: its best point, the least budget at which that broke it, and how."""

    points: Tensor
    budget: Tensor
    stage: list[str]
    final: Output = None  # once they are verified, the output for each row of the chunk

    def take(self, rows: Tensor, points: Tensor, budget: float, stages: Sequence[str]) -> None:
        self.points[rows], self.budget[rows] = points, budget
        for row, stage in zip(rows.tolist(), stages, strict=True):
            self.stage[row] = stage

    def take_from(self, cascade: Cascade, rows: Tensor, budget: float) -> Tensor:
        """`rows` are those that the cascade had. Gives those that it broke."""
        unbroken = where(~cascade.broken & self.budget[rows].isinf())
        self.points[rows[unbroken]] = cascade.best.points[unbroken]
        broken = where(cascade.broken)
        stages = [cascade.stage[row] for row in broken.tolist()]
        self.take(rows[broken], cascade.best.points[broken], budget, stages)
        return rows[broken]


class Evaluator(Runner):
    thorough = True

    def __init__(self, model: Model, data: Any, labels: Any, plan: EvaluationConfig) -> None:
        super().__init__(model, data, labels, plan.settings)
        self.plan, self.of_model = plan, Diagnostics()
        plan.check_task()

    @property
    def has_gradients(self) -> bool:
        return not (self.outsider.active or self.of_model["failed/no gradient"])

    @property
    def _queries_for_harm(self) -> int:
        """Of a cap, the part that is kept for the worst cases."""
        if not (self.task.graded and self.plan.budgets and (cap := self.outsider.cap)):
            return 0
        return cap if self.task.accuracy else cap // 2

    def chunk_size(self, entries: int) -> int:
        size = min(2 ** int(math.log2(max(BLOCK_ENTRIES // entries, 1))), BLOCK_ROWS)
        return self.fixed_chunk_size or min(size, self.task.most_rows(entries) or size)

    def set_up(self, oracle: Oracle, x: Tensor, head: Threat) -> Oracle:
        self.plan.check_shape(oracle.shape)
        oracle = self.fitted(oracle, x, head)
        self.of_model = model_checks.examine_model(oracle, x, self.task, self.first_request)
        if self.substitute and (not self.has_gradients or self.of_model["failed/inexact"]):
            oracle = oracle.using(
                substitute=self.substitute, view=None, bypass=False, stand_in=None
            )
            self.of_model.counts |= {"failed/no gradient": 0, "failed/inexact": 0}
            self.network.notes["The model has no gradient, so the substitute's was used."] = None
        if not self.has_gradients and not self.plan.budgets:
            raise InputError(
                "The model gives no gradient, which the whole curve needs; give a budget as eps, "
                "or a differentiable `substitute`."
            )
        if not self.has_gradients or self.task.accuracy:
            method = replace(self.settings.method, first_gradient=None)
            self.settings = replace(self.settings, method=method)
        return oracle

    def solve(self, samples: Samples) -> Outcome:
        chunk = self.build_problem(samples)
        found = Diagnostics(start=samples.start)
        if self.outsider.active:
            chunk = met_from_outside(chunk, replace(self.plan, settings=self.settings), found)
        attacked = chunk.attackable()
        problem = chunk[attacked]
        found.add("ranked by distance", len(samples))
        nowhere = torch.full_like(precise(problem.x[:, 0]), math.inf)
        breaks = Breaks(problem.x.clone(), nowhere, [""] * len(problem))
        if len(problem) and not self.task.accuracy and self.outsider.active:
            with withholding(problem, self._queries_for_harm):
                search_from_outside(problem, self.plan, breaks.take, found)
        elif len(problem) and not self.task.accuracy:
            search = self._within_budgets if self.plan.budgets else self._without_budget
            search(problem, breaks, found)
        if not self.task.classifies:  # Its goal may lie beyond all that the range allows.
            found.counts = {key: n for key, n in found.counts.items() if "/unbounded@" not in key}
        worst, totals = None, dict[str, Totals]()
        if self.task.graded and self.plan.budgets and not self.settings.survive:
            worst = self._worst_cases(chunk, attacked, breaks, found, totals)
        closest = problem.threat.distance(breaks.points)
        breaks.points = breaks.points if worst is None else worst.points[attacked]
        if len(problem) and self.has_gradients:
            model_checks.examine_gradients(problem, found)
        with accounted("fresh verdicts", chunk, found):
            result = self._verified(chunk, attacked, breaks, found)
        if worst is None:
            with accounted("8-bit files", chunk, found):
                saved, holds = self._as_files(chunk, attacked, breaks, result)
        else:  # Every input keeps its worst point, and is saved as the metrics saw it.
            saved = result = replace(result, adversarial=chunk.oracle.batch(worst.points))
            breaks.final, holds = worst.output, None
        closest = result.distance.index_copy(
            0, attacked, closest.where(result.success[attacked], math.inf)
        )

        stages = [""] * len(chunk)
        budgets: list[float | None] = [None] * len(chunk)
        files: list[bool | None] = [None] * len(chunk)
        as_files = [None] * len(chunk) if holds is None else holds.tolist()
        for row, stage, eps in zip(
            attacked.tolist(), breaks.stage, breaks.budget.tolist(), strict=True
        ):
            if eps < math.inf:
                # As it was given, where a device has held it in single precision.
                given = min(self.plan.budgets, key=lambda own: abs(own - eps), default=None)
                stages[row], budgets[row] = stage, given
                files[row] = as_files[row]
        columns: dict[str, list[Any]] = {
            "closest": closest.minimum(result.distance).tolist()
            if worst
            else result.distance.tolist(),
            "budget": budgets,
            "stage": stages,
            "eight_bit": files,
        }
        plain = self.diagnostics(samples, chunk, result)
        plain.counts["bad gradient"] = 0  # A check tells of those.
        diagnostics = Diagnostics.joined([*[self.of_model] * (not samples.start), found, plain])
        as_png = holds.tolist() if holds is not None and self.plan.budgets else None
        saved = saved.to(samples.inputs.device)
        outcome = Outcome(
            samples, result, diagnostics, columns, saved, as_png, kind=EvaluationRecord
        )
        if worst:
            outcome = replace(outcome, saved=None, saves=STATUSES[:INVALID], totals=totals)
        return self.completed(outcome, chunk, breaks.final)

    def _worst_cases(
        self, chunk: Problem, attacked: Tensor, breaks: Breaks, found: Diagnostics,
        totals: dict[str, Totals],
    ) -> Worst:  # fmt: skip
        """From the smallest budget up, so that a larger one never does less harm."""
        whole = Worst.at(chunk, chunk.x.clone(), chunk.clean.clone())
        if not len(rows := where(chunk.goal.valid(chunk.clean))):
            return whole
        worst, goal = whole[rows], replace(chunk.goal, guard=None)
        among = torch.searchsorted(rows, attacked)
        for eps in self.plan.budgets:
            problem = chunk.within(replace(chunk.threat, eps=eps))[rows]
            with accounted("worst case", chunk, found):
                if len(places := where(breaks.budget == eps)):
                    known = Worst.judged(problem[among[places]], breaks.points[places])
                    worst.offer(among[places], known)
                if eps:
                    effort, at = self.plan.effort, f"@{eps!r}"
                    queries = self._queries_for_harm // len(self.plan.budgets)
                    if eps == self.plan.budgets[-1]:  # It may have all that is left.
                        queries = self.outsider.cap or 0
                    worsen(
                        problem, worst, self.task, effort, self.has_gradients, found, at, queries
                    )
            new = where(goal[attacked].reached(worst.output[among]) & (breaks.budget > eps))
            found.add("broke/worst case", int(breaks.budget[new].isinf().sum()))
            breaks.take(new, worst.points[among[new]], eps, ["worst case"] * len(new))
            totals[repr(eps)] = tally_of(self.task, goal[rows], worst.output)
        whole[rows] = worst
        return whole

    def _verified(
        self, chunk: Problem, attacked: Tensor, breaks: Breaks, found: Diagnostics
    ) -> Result:
        claimed, randomised = breaks.budget.isfinite(), self.network.randomised
        chunk.verdicts.points.fill_(math.nan)
        # One fresh vote decides on every best point of a randomised model, as luck picked the last.
        result, breaks.final = verify(chunk, attacked, breaks.points, claimed | randomised)
        success = result.success[attacked]
        if randomised:
            lucky = where(success & ~claimed)
            largest = max(self.plan.budgets, default=0)
            breaks.take(lucky, breaks.points[lucky], largest, ["fresh verdicts"] * len(lucky))
            found.add("broke/fresh verdicts", len(lucky))
            model_checks.examine_draws(chunk, result.adversarial.flatten(1), found)
        else:  # One input on the very boundary says little.
            lost = ~success[claimed]
            found.record("invalid", attacked[claimed], lost & (lost.sum() > 1))
        breaks.budget[~success] = math.inf
        return result

    def _within_budgets(self, problem: Problem, breaks: Breaks, found: Diagnostics) -> None:
        """From the largest budget down, so that each input outlasts one cascade at most."""
        rows = problem.all_rows()
        for eps in reversed(self.plan.budgets):
            threat = replace(problem.threat, eps=eps)
            within = threat.allows(breaks.points) & breaks.budget.isfinite()
            breaks.budget[within] = eps
            if len(rows := rows[~within[rows]]) and eps:
                cascade = self._attack_at(problem.within(threat)[rows], found, f"@{eps!r}")
                breaks.take_from(cascade, rows, eps)
            rows = where(breaks.budget == eps)
        if len(rows := where(breaks.budget.isfinite())) and not self.network.randomised:
            with accounted("weakest inputs", problem, found):
                margins = problem.goal.margin(problem.clean)[rows]
                rows = rows[margins.argsort()[:WEAKEST]].sort().values
                breaks.points[rows] = bisect(problem[rows], breaks.points[rows], halvings=5)
            for eps in reversed(self.plan.budgets):
                within = replace(problem.threat[rows], eps=eps).allows(breaks.points[rows])
                breaks.budget[rows[within]] = eps

    def _without_budget(self, problem: Problem, breaks: Breaks, found: Diagnostics) -> None:
        """`tight`, and then the cascade a little nearer, again for each input that it breaks."""
        steps = None if self.plan.effort == 1 else math.ceil(30 * self.plan.effort)
        with accounted("tight", problem, found):
            points = problem.threat.project(self.settings.method.run(problem, steps=steps))
            fooled = problem.confirms(points)
        breaks.take(where(fooled), points[fooled], 0, ["tight"] * int(fooled.sum()))
        found.add("broke/tight", int(fooled.sum()))
        rows = problem.all_rows()
        for attempt in range(CURVE_ROUNDS * bool(fooled.any())):
            distances = problem.threat.distance(breaks.points)
            radii = CURVE_SHARE * distances.where(breaks.budget.isfinite(), 2 * distances.max())
            nearer = replace(problem.threat, eps=float(radii.max()), radii=radii)
            if not len(rows := rows[radii[rows] >= problem.threat.level]):
                break
            cascade = self._attack_at(problem.within(nearer)[rows], found, "@" * bool(attempt))
            if not len(rows := breaks.take_from(cascade, rows, 0)):
                break
            with accounted("tight", problem, found):
                breaks.points[rows] = bisect(problem[rows], breaks.points[rows], halvings=8)
        if problem.threat.mask is None:
            found.record("unbounded", problem.rows, breaks.budget.isinf())

    def _attack_at(self, problem: Problem, found: Diagnostics, at: str) -> Cascade:
        cascade = Cascade(problem, self.plan.effort, found)
        Escalation(cascade, self.substitute, at).run(self.has_gradients)
        return cascade

    def _as_files(
        self, chunk: Problem, attacked: Tensor, breaks: Breaks, result: Result
    ) -> tuple[Result, Tensor | None]:
        """Each example on the files' grid where one there holds, and which those are."""
        if self.settings.levels or self.outsider.active:
            stored = chunk.threat.levels == self.settings.stored_levels
            return result, result.success if stored else None
        if not self.feed.is_idle and self.settings.features:
            return result, None
        grid = make_threat(
            chunk.x, chunk.threat.mask, replace(self.settings, eps=None, levels="auto")
        )
        if not grid.levels or self.network.randomised:
            return result, None
        points, holds = result.adversarial.flatten(1).clone(), torch.zeros_like(result.success)
        for eps in self.plan.budgets or [None]:
            wanted = breaks.budget == eps if eps is not None else breaks.budget.isfinite()
            if len(rows := attacked[wanted]) and (eps is None or eps >= grid.level * (1 - 1e-6)):
                problem = chunk.within(replace(grid, eps=eps))[rows]
                best = on_the_grid(problem, points[rows], self.has_gradients)
                holds[rows] = held = problem.confirms(best.points)
                if eps is not None:  # Without a budget, the curve's own examples are the ones kept.
                    points[rows[held]] = best.points[held]
        if not self.plan.budgets:
            return result, holds
        return verify(chunk, attacked, points[attacked], result.success[attacked])[0], holds


@contextmanager
def withholding(problem: Problem, queries: int) -> Iterator[None]:
    """Keeps so many of each row's queries from the searches within."""
    oracle = problem.oracle
    assert isinstance(oracle, QueryOracle)
    oracle.withheld += queries
    yield
    oracle.withheld -= queries


def on_the_grid(problem: Problem, examples: Tensor, gradients: bool) -> Closest:
    """Rounds each example. One that this undoes is stretched to the budget, then searched from."""
    points = problem.threat.project(examples)
    best = Closest.at(problem, points, problem.recall(points))
    if problem.threat.eps is None:
        return best
    if len(left := where(best.score >= 0)):
        live = problem[left]
        best.offer(left, judged(live, full_step(live, live.x - examples[left])))
    if gradients and len(left := where(best.score >= 0)):
        best.offer(left, climb(problem[left], examples[left], 12, smoothing=0.3))
    return best
