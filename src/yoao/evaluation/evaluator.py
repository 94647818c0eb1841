"""Takes each pool through the budgets, and keeps the worst case of each input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.once import once
from yoao.attacks.tight import tight
from yoao.core.classifier import Model
from yoao.core.probe import Probe
from yoao.core.problem import Problem
from yoao.core.result import Result
from yoao.core.rows import where
from yoao.core.samples import Samples
from yoao.core.threat import Threat
from yoao.core.verify import verify
from yoao.errors import InputError
from yoao.evaluation import probes
from yoao.evaluation.cascade import Cascade, accounted
from yoao.evaluation.checks import RULES
from yoao.evaluation.plan import Plan
from yoao.evaluation.search import Closest, climb, full_step, judged
from yoao.findings import Findings
from yoao.posing import make_threat
from yoao.runner import SET_UP_ROWS, Outcome, Runner, attackable

CURVE_SAMPLE = 64  # the inputs on which the cascade checks `tight`'s curve


@dataclass
class Breaks:
    """For each attacked row: its best point, the least budget at which that broke it, and how."""

    points: Tensor
    budget: Tensor
    stage: list[str]

    def take(self, rows: Tensor, points: Tensor, budget: float, stages: Sequence[str]) -> None:
        self.points[rows], self.budget[rows] = points, budget
        for row, stage in zip(rows.tolist(), stages, strict=True):
            self.stage[row] = stage


class Evaluator(Runner):
    def __init__(self, model: Model, data: Any, labels: Any, plan: Plan) -> None:
        super().__init__(model, data, labels, plan.settings)
        self.plan, self.of_model = plan, Findings()

    @property
    def has_gradients(self) -> bool:
        return not self.of_model["failed/no gradient"] or self.substitute is not None

    def set_up(self, probe: Probe, head: Threat) -> None:
        probe.substitute = None
        super().set_up(probe, head)
        self.of_model = probes.examine_model(probe, head.x[:SET_UP_ROWS].nan_to_num(0, 0, 0))
        if self.of_model["failed/no gradient"] and self.substitute:
            probe.substitute, probe.view, probe.doubt = self.substitute, None, 0.0
            self.of_model.counts["failed/no gradient"] = 0
            self.classifier.notes["The model has no gradient, so the substitute's was used."] = None
        if not self.has_gradients and not self.plan.budgets:
            raise InputError(
                "The model gives no gradient, which the whole curve needs; give a budget as eps, "
                "or a differentiable `substitute`."
            )
        if not self.has_gradients:
            method = replace(self.settings.method, opening=None)
            self.settings = replace(self.settings, method=method)

    def solve(self, samples: Samples) -> Outcome:
        pool = self.pose(samples)
        attacked = attackable(pool)
        problem = pool[attacked]
        found = Findings(start=samples.start)
        nowhere = torch.full_like(problem.x[:, 0], math.inf, dtype=torch.float64)
        breaks = Breaks(problem.x.clone(), nowhere, [""] * len(problem))
        if len(problem) and self.plan.budgets:
            self._within_budgets(problem, breaks, found)
        elif len(problem):
            self._without_budget(problem, breaks, found)

        claimed = breaks.budget.isfinite()
        with accounted("fresh verdicts", pool, found):
            pool.verdicts.points.fill_(math.nan)
            result = verify(pool, attacked, breaks.points, claimed)
        found.record("invalid", attacked[claimed], ~result.success[attacked[claimed]])
        breaks.budget[~result.success[attacked]] = math.inf
        if self.classifier.randomised:
            with accounted("checks", pool, found):
                probes.examine_draws(pool, pool.x.index_copy(0, attacked, breaks.points), found)
        with accounted("8-bit files", pool, found):
            saved, holds = self._as_files(pool, attacked, breaks, result)

        stages, budgets, files = ([""] * len(pool) for _ in range(3))
        for row, stage, eps in zip(
            attacked.tolist(), breaks.stage, breaks.budget.tolist(), strict=True
        ):
            if eps < math.inf:
                stages[row], budgets[row] = stage, repr(eps) if self.plan.budgets else ""
                files[row] = "" if holds is None else str(int(holds[row]))
        columns: dict[str, list[Any]] = {
            "closest": [f"{distance:.7g}" for distance in result.distance.tolist()],
            "budget": budgets,
            "stage": stages,
            "eight_bit": files,
        }
        plain = self.findings(samples, pool, result)
        plain.counts["bad gradient"] = 0  # A check tells of those.
        findings = Findings.joined([*[self.of_model] * (not samples.start), found, plain])
        as_png = holds.tolist() if holds is not None and self.plan.budgets else None
        return Outcome(samples, result, findings, columns, saved.to(samples.inputs.device), as_png)

    def _within_budgets(self, problem: Problem, breaks: Breaks, found: Findings) -> None:
        """From the largest budget down, so that each input outlasts one cascade at most."""
        above, *others = sorted(self.plan.budgets, reverse=True)
        self._besiege(problem, problem.all_rows(), above, breaks, found, examine=True)
        for eps in others:
            within = replace(problem.threat, eps=eps).allows(breaks.points)
            broken = breaks.budget <= above
            breaks.budget[broken & within] = eps
            self._besiege(problem, where(broken & ~within), eps, breaks, found, examine=False)
            above = eps

    def _without_budget(self, problem: Problem, breaks: Breaks, found: Findings) -> None:
        """`tight`, and on a sample the cascade at its median distance, which brings the checks."""
        steps = None if self.plan.effort == 1 else math.ceil(30 * self.plan.effort)
        with accounted("tight", problem, found):
            points = problem.threat.project(tight(problem, steps=steps))
            fooled = problem.confirms(points)
        breaks.take(where(fooled), points[fooled], 0, ["tight"] * int(fooled.sum()))
        found.add("broke/tight", int(fooled.sum()))
        distance = problem.threat.distance(points).where(fooled, math.inf)
        if fooled.any() and not found.start:
            eps = float(distance[fooled].median())
            rows = where(distance > eps)[:CURVE_SAMPLE]
            self._besiege(problem, rows, eps, breaks, found, examine=True)
        if problem.threat.mask is None:
            found.record("unbounded", problem.rows, breaks.budget.isinf())

    def _besiege(
        self,
        whole: Problem,
        rows: Tensor,
        eps: float,
        breaks: Breaks,
        found: Findings,
        examine: bool,
    ) -> None:
        if not len(rows) or not eps:
            return
        problem, probe = whole[rows].within(replace(whole.threat[rows], eps=eps)), whole.probe
        # The costly checks take one sample, from the first pool.
        sampled, gradients = examine and not found.start, self.has_gradients
        if examine:
            with accounted("checks", problem, found):
                probes.examine_gradients(problem, found, gradients)
        suspect = bool(probe.bypass or probe.substitute or probe.cost.bad_gradient.any())
        suspect |= any(RULES[key].applies(key, found) for key in ("misleading", "unstable"))
        cascade = Cascade(problem, self.plan.effort, found)
        cascade.run(gradients, suspect)
        if self.substitute and not probe.substitute:
            survivors, probe.substitute = where(~cascade.broken), self.substitute
            broke = cascade.attack("substitute", 1, cascade.soft_margin)
            found.record("transfer", problem.rows[survivors], broke)
            probe.substitute = None
        if sampled:
            probes.examine_survivors(cascade, gradients)
        if examine:
            probes.examine_search(cascade, gradients)
        if gradients and not self.classifier.randomised:
            self._shorten_first_steps(cascade, found)
        unbroken = where(~cascade.broken & breaks.budget[rows].isinf())
        breaks.points[rows[unbroken]] = cascade.best.point[unbroken]
        broken = where(cascade.broken)
        stages = [cascade.stage[row] for row in broken.tolist()]
        breaks.take(rows[broken], cascade.best.point[broken], eps, stages)

    @staticmethod
    def _shorten_first_steps(cascade: Cascade, found: Findings) -> None:
        """What one step broke is often much nearer than the budget. `once` finds how near."""
        easy = [row for row, stage in enumerate(cascade.stage) if stage == "one step"]
        if not easy:
            return
        problem = cascade.problem[rows := cascade.problem.all_rows()[easy]]
        with accounted("one step", problem, found):
            points = once(problem.within(replace(problem.threat, eps=None)), steps=1)
            nearer = problem.threat.allows(points) & problem.goal.reached(problem.recall(points))
        cascade.best.point[rows[nearer]] = points[nearer]

    def _as_files(
        self, pool: Problem, attacked: Tensor, breaks: Breaks, result: Result
    ) -> tuple[Result, Tensor | None]:
        """Each example on the 8-bit grid where one there holds, and which those are."""
        if self.settings.levels:
            stored = pool.threat.levels == self.settings.stored_levels
            return result, result.success if stored else None
        grid = make_threat(
            pool.x, pool.threat.mask, replace(self.settings, eps=None, levels="auto")
        )
        if not grid.levels or self.classifier.randomised:
            return result, None
        points, holds = result.adversarial.flatten(1).clone(), torch.zeros_like(result.success)
        for eps in self.plan.budgets or [None]:
            wanted = breaks.budget == eps if eps is not None else breaks.budget.isfinite()
            if len(rows := attacked[wanted]) and (eps is None or eps >= grid.level * (1 - 1e-6)):
                problem = pool.within(replace(grid, eps=eps))[rows]
                best = on_the_grid(problem, points[rows], self.has_gradients)
                holds[rows] = held = problem.confirms(best.point)
                if eps is not None:  # Without a budget, the curve's own examples are the ones kept.
                    points[rows[held]] = best.point[held]
        if not self.plan.budgets:
            return result, holds
        return verify(pool, attacked, points[attacked], result.success[attacked]), holds


def on_the_grid(problem: Problem, examples: Tensor, gradients: bool) -> Closest:
    """Rounds each example. One that this undoes is stretched to the budget, then searched from."""
    best = judged(problem, examples)
    if problem.threat.eps is None:
        return best
    if len(left := where(best.margin >= 0)):
        live = problem[left]
        best.offer(left, judged(live, full_step(live, live.x - examples[left])))
    if gradients and len(left := where(best.margin >= 0)):
        best.offer(left, climb(problem[left], examples[left], 12, smoothing=0.3))
    return best
