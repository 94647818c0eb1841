"""The attacks at one budget, cheapest first. Each takes the survivors closest to breaking."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from yoao.attacks.apgd import project
from yoao.attacks.deepfool import strongest_rivals
from yoao.attacks.tight import tight
from yoao.core.goals import Goal, without
from yoao.core.norms import TINY, Linf
from yoao.core.outputs import spread
from yoao.core.problem import Problem
from yoao.core.rows import where
from yoao.evaluation.checks import RULES
from yoao.evaluation.search import Closest, climb, full_step, judged, noise, search_randomly
from yoao.findings import Findings

RIVALS = 9
FEWEST = 8  # survivors that a stage takes, whatever its share
# A short random search has beaten the gradient attacks on a row if it takes this share more off its
# margin. Where gradients are sound, it takes off nothing.
MASKED_GAIN = 1e-4

Search = Callable[[Problem, Tensor], Closest]  # given some rows' problem, and the rows


class Cascade:
    """Holds each row's best point. `stage` names the stage that broke it, or is empty."""

    def __init__(self, problem: Problem, effort: float, findings: Findings) -> None:
        self.problem, self.findings = problem, findings
        self.more = math.sqrt(effort)  # of the rows, and again of the steps
        self.best = Closest.at_inputs(problem)
        self.stage = [""] * len(problem)
        self.broken = torch.zeros_like(problem.rows, dtype=torch.bool)

    def run(self, gradients: bool, suspect: bool) -> None:
        """`suspect` says that a check has found the gradients misleading."""
        if gradients:
            self.with_gradients()
            suspect |= self.probe_for_masking()
        if gradients and suspect:
            self.attack("averaged gradients", 0.1, partial(self.from_noise, 60, 1.0, 0.3))
        if not gradients:
            self.attack("random search", 1, partial(self.randomly, 1000, 0.6))
        if suspect or not gradients or self.more > 1:
            self.attack("random search", 0.25, partial(self.randomly, 200, 0.15))
            self.attack("long random search", 0.06, partial(self.randomly, 500, 0.3))
            self.attack("long random search", 0.02, partial(self.randomly, 1000, 0.15))

    def with_gradients(self) -> None:
        self.attack("one step", 1, self.one_step)
        self.attack("soft margin", 1, self.soft_margin)
        # Where each entry may move far, gradients near the input can miss what lies further out.
        self.attack("tight", 0.15 if isinstance(self.problem.threat.norm, Linf) else 1, self.tight)
        if self.more > 1:
            self.attack("tight", 0.1, partial(self.tight, steps=self.steps(60)))
        self.attack("each rival", 0.4, self.each_rival)
        self.attack("best rival", 0.15, partial(self.from_noise, 30, 1.0, 0))
        self.attack("best rival", 0.15, self.from_best)
        for smoothing in 2.0, 0.0:
            self.attack("restarts", 0.04, partial(self.from_noise, 80, smoothing, 0))

    def probe_for_masking(self) -> bool:
        if self.problem.probe.classifier.randomised or not len(rows := self.closest(0.04)):
            return False  # Noise alone would look like a gain.
        if self.problem.probe.view:  # whose margins are not quite the model's
            self.best[rows] = judged(self.problem[rows], self.best.point[rows])
        before = self.best.margin.clone()
        self.attack_rows("masking probe", rows, partial(self.randomly, 40, 0.15))
        taken_off = self.problem.goal.margin(self.problem.clean) - before
        gain = before - self.best.margin
        beaten = (gain > MASKED_GAIN * taken_off)[rows]
        self.findings.record("masked", self.problem.rows[rows], beaten)
        return bool(beaten.float().mean() > RULES["masked"].tolerated)

    def attack(self, name: str, share: float, search: Search) -> Tensor:
        return self.attack_rows(name, self.closest(share), search)

    def attack_rows(self, name: str, rows: Tensor, search: Search) -> Tensor:
        """Runs a search on some survivors, and says which of them it broke."""
        if not len(rows):
            return rows.bool()
        with accounted(name, self.problem, self.findings):
            self.best.offer(rows, search(self.problem[rows], rows))
            self.confirm(rows)
        for row in rows[self.broken[rows]].tolist():
            self.stage[row] = name
        self.findings.add(f"broke/{name}", int(self.broken[rows].sum()))
        return self.broken[rows]

    def confirm(self, rows: Tensor) -> None:
        """A search may use a faster view of the model. Only the model itself breaks a row."""
        problem = self.problem
        margin = Goal(problem.goal.labels).margin(self.best.logits)
        if len(rows := rows[(margin < problem.probe.doubt * spread(problem.clean))[rows]]):
            self.broken[rows] = problem[rows].confirms(self.best.point[rows])
            if problem.probe.view:
                claimed = problem[rows].surely_reached(self.best.logits[rows])
                self.findings.record("unfaithful", problem.rows[rows], claimed & ~self.broken[rows])

    def closest(self, share: float, fewest: int = FEWEST) -> Tensor:
        """That share of the survivors, those with the least margin left."""
        survivors = where(~self.broken)
        count = math.ceil(self.more * max(share * len(survivors), fewest))
        if share < 1 and count < len(survivors):
            lead = self.best.margin / spread(self.problem.clean).clamp(min=TINY)
            survivors = survivors[lead[survivors].topk(count, largest=False).indices].sort().values
        return survivors

    def steps(self, usual: int) -> int:
        return math.ceil(usual * self.more)

    def one_step(self, problem: Problem, rows: Tensor) -> Closest:
        problem.count_step()
        assert problem.opening is not None
        return judged(problem, full_step(problem, problem.opening))

    def soft_margin(self, problem: Problem, rows: Tensor) -> Closest:
        return climb(problem, problem.x, self.steps(12))

    def tight(self, problem: Problem, rows: Tensor, steps: int | None = None) -> Closest:
        """The nearest boundary at any distance, brought back into the budget."""
        free = problem.aside(replace(problem.threat, eps=None))
        return judged(problem, project(problem.threat, tight(free, steps=steps)))

    def from_best(self, problem: Problem, rows: Tensor) -> Closest:
        rival = self.nearest_rival(problem, rows)
        return climb(
            problem, self.best.point[rows], self.steps(30), rival=rival, smoothing=0.3, stride=0.3
        )

    def nearest_rival(self, problem: Problem, rows: Tensor) -> Tensor:
        return without(self.best.logits[rows], problem.goal.labels).argmax(1)

    def each_rival(self, problem: Problem, rows: Tensor) -> Closest:
        best, left = Closest.none(problem), problem.all_rows()
        for rival in strongest_rivals(problem, self.steps(RIVALS)).unbind(1):
            live = problem[left]
            best.offer(left, climb(live, live.x, self.steps(4), rival=rival[left]))
            if not len(left := where(best.margin >= 0)):
                break
        return best

    def from_noise(
        self, steps: int, smoothing: float, jitter: float, problem: Problem, rows: Tensor
    ) -> Closest:
        rival, start = self.nearest_rival(problem, rows), problem.x + noise(problem) / 2
        return climb(
            problem, start, self.steps(steps), rival=rival, smoothing=smoothing, jitter=jitter
        )

    def randomly(self, queries: int, widest: float, problem: Problem, rows: Tensor) -> Closest:
        return search_randomly(problem, self.best[rows], self.steps(queries), widest)


@contextmanager
def accounted(name: str, problem: Problem, findings: Findings) -> Iterator[None]:
    """Charges the passes and the time to the stage `name`."""
    cost = problem.probe.cost

    def meters() -> dict[str, float]:
        passes = {"forwards": int(cost.forwards.sum()), "backwards": int(cost.backwards.sum())}
        return {**passes, "seconds": time.perf_counter()}

    before = meters()
    yield
    for meter, value in meters().items():
        findings.add(f"{meter}/{name}", value - before[meter])
