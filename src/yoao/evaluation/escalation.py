"""One budget from start to end: the cascade, the tests of its gradients, and what they call for.

A test that fails brings in further search. What is recorded is the doubt that is left after it.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.margin_pgd import Closest, climb, full_step, judged, noise
from yoao.core.errors import InputError
from yoao.core.front_end import FAITHFUL, stand_in_for
from yoao.core.network import Network
from yoao.core.norms import NORMS, dot, unit
from yoao.core.problem import Problem
from yoao.core.rows import where
from yoao.core.threat import Threat
from yoao.evaluation.black_box import MOST_DIFFERENCES, by_labels, by_scores, push_windows
from yoao.evaluation.cascade import QUERYING, Cascade, accounted
from yoao.evaluation.checks import MASKED_SHARE
from yoao.tasks.classification.classifier import Classifier
from yoao.tasks.classification.heads import RULED_OUT, Unsquash
from yoao.tasks.classification.softmax import by_members

SAMPLE = 12  # survivors, for a test of the gradients
MASKING_ROWS = 12  # spread over four times as many of the closest survivors
# A short random search has beaten the gradient attacks on a row if it takes off this share more of
# the lead. Where gradients are sound, it takes off next to nothing.
MASKED_GAIN = 1e-3
FEW_LEVELS = 8  # as a whole budget
SHORT_STEP, KEPT_SHARE = 0.05, 0.4  # of the budget; of the fall that the gradient promises for it
SCORE_QUERIES, LABEL_QUERIES = 500, 3000  # for a row
SAME_DIRECTION = 0.99  # a cosine


class Escalation:
    """`at` is the suffix under which the doubts are recorded."""

    def __init__(self, cascade: Cascade, substitute: Network | None, at: str) -> None:
        self.cascade, self.substitute, self.at = cascade, substitute, at
        self.problem, self.oracle = cascade.problem, cascade.problem.oracle
        self.left: dict[str, tuple[Tensor, Tensor]] = {}  # by check: the rows tried, and failed

    def run(self, gradients: bool) -> None:
        cascade = self.cascade
        suspect = self.with_gradients() if gradients else True
        lost = not gradients or self.fails("misleading") or self.fails("unstable")
        if lost and self.problem.x.shape[1] <= MOST_DIFFERENCES and not cascade.randomised:
            cascade.with_estimated_gradients()
        if not gradients:
            self.with_queries()
        if (suspect or cascade.more > 1) and not cascade.broken.all():
            before = cascade.best.score.clone()
            late = cascade.without_gradients(from_scratch=lost)
            if gradients and not cascade.randomised:
                self.weigh_random_search(before, late)
        if gradients and cascade.randomised:
            cascade.deepen()
        if not cascade.broken.all():
            with accounted("checks", self.problem, cascade.diagnostics):
                self.try_larger_budgets(gradients)
        for check, (rows, failed) in self.left.items():
            cascade.diagnostics.record(check + self.at, self.problem.rows[rows], failed)

    def with_queries(self) -> None:
        """`score`, and `decision` for the rows whose scores nothing has moved."""

        def scores(problem: Problem, _rows: Tensor, _rivals: Tensor, length: float) -> Closest:
            return by_scores(problem, math.ceil(SCORE_QUERIES * length))

        def labels(problem: Problem, _rows: Tensor, _rivals: Tensor, length: float) -> Closest:
            return by_labels(problem, math.ceil(LABEL_QUERIES * length))

        cascade = self.cascade
        if self.problem.threat.radii is None:
            cascade.attack("score", QUERYING, scores)
            flat = cascade.best.score >= 1
            if flat.sum() > MASKED_SHARE * (~cascade.broken).sum():
                cascade.attack_rows("decision", where(flat), labels)

    def with_gradients(self) -> bool:
        """Takes each source of gradients that there is cause for. Says if they are suspect."""
        cascade, oracle = self.cascade, self.oracle
        self.attack()
        source, network = oracle.source, oracle.network
        suspect = bool(source.bypass or source.substitute or oracle.cost.bad_gradient.any())
        suspect = suspect or self.fails("misleading") or self.fails("unstable") or self.is_masked()
        if isinstance(network, Classifier) and network.averages and not source.substitute:
            self.attack_with("each member", own=by_members)
        if suspect and not (cascade.broken.all() or source.substitute):
            stand_in = stand_in_for(network, oracle.batch(self.problem.x))
            faithful = stand_in if stand_in and stand_in.agreement > FAITHFUL else source.stand_in
            self.attack_with("stand-in gradients", bypass=True, stand_in=faithful)
        if self.substitute and not source.substitute:
            survivors = where(~cascade.broken)
            self.attack_with("substitute", substitute=self.substitute)
            self.left["transfer"] = survivors, cascade.broken[survivors]
        if self.fails("misleading") or self.fails("unstable"):
            cascade.with_averaged_gradients()
        return suspect

    def attack(self) -> None:
        """With the oracle's present gradients. Any that pass a test settle its doubt."""
        cascade = self.cascade
        cascade.first_steps()
        if cascade.broken.all():
            return
        if not cascade.randomised and ("misleading" not in self.left or self.fails("misleading")):
            with accounted("checks", self.problem, cascade.diagnostics):
                self.test_gradients(where(~cascade.broken)[:SAMPLE])
        late = cascade.with_gradients()
        # One input in a small set is over a point, and yet says little.
        self.left["late"] = self.problem.all_rows(), late & (late.sum() > 1)

    def attack_with(self, source: str, **wrappers: Any) -> None:
        """If the gradients that this gives are other ones."""
        if not len(rows := where(~self.cascade.broken)[:SAMPLE]):
            return
        own, other = self.problem.using(view=None), self.problem.using(view=None, **wrappers)
        try:
            a, b = (unit(p[rows].margin_gradient(p.x[rows])[1])[0] for p in (own, other))
        except (InputError, RuntimeError):
            if "substitute" in wrappers:
                raise
            return
        if b.any() and dot(a, b).min() < SAME_DIRECTION:
            with self.cascade.taking_gradients_from(source, other):
                self.attack()

    def fails(self, check: str) -> bool:
        return check in self.left and float(self.left[check][1].float().mean()) > MASKED_SHARE

    def test_gradients(self, rows: Tensor) -> None:
        """Whether the model's real response near the inputs is as the gradient says."""
        problem = self.cascade.problem[rows]
        logits = problem.oracle.outputs(problem.x, problem.rows)
        margin, rounding = problem.goal.margin(logits), problem.oracle.network.guard(logits)
        gradient = problem.margin_gradient(problem.x)[1]

        def kept_promise(share: float) -> Tensor:
            near = problem.aside(problem.threat.scaled(share))
            step = judged(near, full_step(near, gradient))
            promised = -dot(gradient, step.points - problem.x)
            return margin - problem.goal.margin(step.output) > KEPT_SHARE * promised - rounding

        # A staircase is flat over a short step, and a network bends over a long one.
        self.left["misleading"] = rows, ~(kept_promise(SHORT_STEP) | kept_promise(1))
        tiny = problem.aside(problem.threat.scaled(1e-3))
        moved = problem.goal.margin(judged(tiny, problem.x + noise(tiny)).output) - margin
        self.left["unstable"] = rows, moved.abs() > 0.1 * margin.abs() + rounding

    def is_masked(self) -> bool:
        """Whether a short random search improves on the gradient attacks' best points."""
        cascade = self.cascade
        if cascade.randomised or not len(rows := cascade.closest(4 * MASKING_ROWS)):
            return False  # Noise alone would look like a gain.
        rows = rows[:: -(-len(rows) // MASKING_ROWS)]
        cascade.best.score[rows] = judged(self.problem[rows], cascade.best.points[rows]).score
        before = cascade.best.score[rows]
        cascade.attack_rows("masking probe", rows, partial(cascade.randomly, 0.15), length=0.57)
        gain = before - cascade.best.score[rows]
        self.left["masked"] = rows, torch.zeros_like(rows, dtype=torch.bool)
        return int((gain > MASKED_GAIN * (1 - before).clamp(min=0.1)).sum()) >= min(2, len(rows))

    def weigh_random_search(self, before: Tensor, late: Tensor) -> None:
        """It settles a doubt of masking if it ran dry, and only added to what gradients found."""
        after = self.cascade.best.score.clamp(min=0)
        threat = self.problem.threat
        # Within a few levels of a grid, rounding is what holds a gradient step back.
        coarse = torch.as_tensor(threat.radius < FEW_LEVELS * threat.level).flatten()
        coarse = coarse | (threat.spacing is not None)  # So it does with whole-number features.
        rows = where((after < before) & ~(coarse.to(after.device) & (threat.norm.name != "linf")))
        led = (before - after > (1 - before).clamp(min=0.01))[rows]
        self.left["masked"] = rows, led & (led.sum() > 1)
        if late.sum() > 1:
            self.left["late"] = self.problem.all_rows(), late

    def try_larger_budgets(self, gradients: bool) -> None:
        """An attack that works gets further with four times the budget, and ends with any."""
        cascade, threat = self.cascade, self.problem.threat
        survivors = where(~cascade.broken)
        self.left["untied"] = survivors, cascade.best.score[survivors] >= 1
        saturated = at_a_floor(self.problem.clean)
        if isinstance(getattr(self.oracle.network, "head", None), Unsquash):
            saturated |= at_a_floor(-self.problem.clean, least_share=0)
        self.left["saturated"] = survivors, saturated[survivors]
        rows = survivors[: SAMPLE // 2]

        def stays_above(lead: Tensor, wider: Threat) -> Tensor:
            problem = self.problem.aside(wider)[rows]
            best = climb(problem, problem.x, 4) if gradients else Closest.at_inputs(problem)
            if gradients and len(left := where(best.score >= lead)):
                again = problem[left]
                best.offer(left, climb(again, again.x + noise(again), 30, smoothing=2.0))
            if len(left := where(best.score >= lead)):
                best.offer(left, push_windows(problem[left], best[left], 400, 0.6))
            return best.score >= lead

        reached = cascade.best.score[rows].clamp(min=0)
        self.left["plateau"] = rows, stays_above(reached, threat.scaled(4))
        if threat.bounds and threat.mask is None:
            whole = replace(threat, norm=NORMS["linf"], eps=threat.span, radii=None)
            self.left["unbounded"] = rows, stays_above(0 * reached, whole)


def at_a_floor(logits: Tensor, least_share: float = 0.1) -> Tensor:
    """The rows with a score at the very lowest value, if its class often has, but not always."""
    lowest = logits == logits.where(logits > RULED_OUT, torch.inf).min()
    shared = (lowest.sum(0) >= max(least_share * len(logits), 3)) & ~lowest.all(0)
    return lowest[:, shared].any(1)
