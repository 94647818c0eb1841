"""An evaluation under `survive`: an input is broken only by an example that lasts."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from yoao.attacks import lasting
from yoao.attacks.survival import check, lasting_examples, measured
from yoao.attacks.treated import GUESSED_NOTE, treated_margin, treating
from yoao.core.best import Best
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.norms import SmoothNorm
from yoao.core.oracle import Oracle
from yoao.core.problem import Problem
from yoao.core.result import Result
from yoao.core.rows import where
from yoao.core.samples import Samples
from yoao.core.threat import Threat
from yoao.data.processing import Processing
from yoao.evaluation.cascade import accounted
from yoao.evaluation.evaluator import Breaks, Evaluator

STAGE = "lasting examples"
PROBES = 8  # draws that tell whether a point is worth improving. They are no part of its verdict.
LENGTHS = 1, 2, 4  # of the searches in turn, in units of an attack's
WITHIN_REACH = 0.5  # Only a row that has lost this share of its margin gets the longest.


class SurvivalEvaluator(Evaluator):
    """An example must also work as it is, so the cascade and its checks sift the inputs first."""

    @property
    def processing(self) -> Processing:
        assert self.settings.survive
        return self.settings.survive

    def set_up(self, oracle: Oracle, x: Tensor, head: Threat) -> Oracle:
        self.processing.check(oracle.shape, head.bounds)
        oracle = super().set_up(oracle, x, head)
        self._check_gradients()
        return oracle

    def _within_budgets(self, problem: Problem, breaks: Breaks, found: Diagnostics) -> None:
        check(problem, self.processing)
        super()._within_budgets(problem, breaks, found)
        plain, rows = replace(breaks, points=breaks.points.clone()), problem.all_rows()
        breaks.points[:], breaks.budget = problem.x, torch.full_like(plain.budget, math.inf)
        for eps in filter(None, reversed(self.plan.budgets)):
            if not len(rows := rows[plain.budget[rows] <= eps]):
                break
            live = problem.within(replace(problem.threat, eps=eps))[rows]
            with accounted(STAGE, problem, found):
                points, late = strongest(
                    live, plain.points[rows], self.processing, self.plan.effort
                )
                shares = measured(live, points, self.processing)
                broken = self._take(live, rows, breaks, points, shares, eps)
            found.record(f"late@{eps!r}", live.rows, broken & late)
            rows = rows[broken]
        found.add(f"broke/{STAGE}", int(breaks.budget.isfinite().sum()))

    def _without_budget(self, problem: Problem, breaks: Breaks, found: Diagnostics) -> None:
        check(problem, self.processing)
        usual = lasting.usual_steps(treating(problem, self.processing), lasting.MANY_STEPS)
        options = {"steps": math.ceil(self.plan.effort * usual)}
        with accounted(STAGE, problem, found):
            examples = lasting_examples(problem, self.processing, self.settings.method, options)
            broken = self._take(problem, problem.all_rows(), breaks, *examples, 0)
        found.add(f"broke/{STAGE}", int(broken.sum()))
        if problem.threat.mask is None:
            found.record("unbounded", problem.rows, ~broken)

    def _take(
        self, live: Problem, rows: Tensor, breaks: Breaks, points: Tensor, shares: Tensor,
        eps: float,
    ) -> Tensor:  # fmt: skip
        broken = (shares >= self.processing.floor) & live.confirms(points)
        breaks.take(rows[broken], points[broken], eps, [STAGE] * int(broken.sum()))
        self._shares |= zip(live.rows[broken].tolist(), shares[broken].tolist(), strict=True)
        return broken

    def build_problem(self, samples: Samples) -> Problem:
        self._shares: dict[int, float] = {}  # the survival of each broken row of the chunk
        chunk = super().build_problem(samples)
        self._check_gradients()  # A model that is only queried is never set up here.
        return chunk

    def _check_gradients(self) -> None:
        if not self.has_gradients:
            raise InputError(
                "An evaluation with survive needs the model's gradients, and it gives none; use "
                "attack, with survive and a differentiable `substitute`."
            )

    def _verified(
        self, chunk: Problem, attacked: Tensor, breaks: Breaks, found: Diagnostics
    ) -> Result:
        result = super()._verified(chunk, attacked, breaks, found)
        if GUESSED_NOTE in self.network.notes:
            found.tell("inexact", GUESSED_NOTE)
        shares = chunk.x.new_tensor([self._shares.get(row, math.nan) for row in range(len(chunk))])
        return replace(result, survival=shares.where(result.success, math.nan))

    def _as_files(
        self, chunk: Problem, attacked: Tensor, breaks: Breaks, result: Result
    ) -> tuple[Result, Tensor | None]:
        """An example that was rounded would be another one, whose survival is not known."""
        on_grid = chunk.threat.levels == self.settings.stored_levels
        return result, result.success if on_grid else None


def strongest(
    problem: Problem, plain: Tensor, processing: Processing, effort: float
) -> tuple[Tensor, Tensor]:
    """Each row's best point of ever longer searches, and whether only the last made it last.

    The second starts from the cascade's `plain` example, which knows a rival that can be reached.
    """
    problem, rows, best = treating(problem, processing), problem.all_rows(), Best.none(problem.x)
    way, late = lasting.way_of(problem), torch.zeros_like(rows, dtype=torch.bool)
    for turn, length in enumerate(LENGTHS):
        live, before = problem[rows], best.score.clone()
        steps = math.ceil(effort * length * lasting.usual_steps(live, lasting.MOST_STEPS))
        if not isinstance(live.threat.norm, SmoothNorm):
            points = live.threat.project(lasting.least_within(live, steps))
        else:
            start = (live.x, live.threat.project(plain[rows]), best.points[rows])[turn]
            points = lasting.spend_from(live, start, steps)
        margins = torch.stack([treated_margin(live, points, estimate=True) for _ in range(PROBES)])
        # A verdict is in doubt until the draws clear the floor with room to spare.
        own = margins.nan_to_num().quantile((1 + processing.floor) / 2, dim=0)
        own = own.maximum(live.goal.margin(live.judge(points))).nan_to_num(math.inf)
        best.offer(rows, Best(points, own))
        late = (turn == len(LENGTHS) - 1) & (best.score < 0) & (before > lasting.LEAST_WAY * way)
        hopeful = (best.score < WITHIN_REACH * way) | (turn < len(LENGTHS) - 2)
        if not len(rows := where((best.score >= 0) & hopeful)):
            break
    return best.points, late
