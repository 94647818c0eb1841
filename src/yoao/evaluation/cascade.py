"""The attacks at one budget, cheapest first. Each goes down the ranking while that pays."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.attacks import apgd
from yoao.attacks.margin_pgd import Closest, climb, full_step, gap_or_margin, judged, noise
from yoao.attacks.tight import tight
from yoao.attacks.whole import rounded_well
from yoao.core.diagnostics import Diagnostics
from yoao.core.goals import column
from yoao.core.norms import L1, TINY, Linf
from yoao.core.problem import Problem
from yoao.core.rows import where
from yoao.evaluation.black_box import by_differences, push_windows
from yoao.evaluation.planes import Planes, class_slopes, labels_of
from yoao.evaluation.ranking import Patience, go_down
from yoao.tasks.classification.task import ClassGoal

# docs/benchmarks.md says how these were chosen. The dearer a try, the fewer.
FIRST_STEPS, RIVAL_STEPS, STEPS, QUERIES = 6, 2, 16, 56
BRIEF = Patience(run=32, odds=0.01, sample=8)
USUAL = Patience(run=16, odds=0.02, sample=6)
THOROUGH = Patience(run=48, odds=0.1)
WIDEST = Patience(run=128, odds=0.1)
DEAR = Patience(run=8, odds=0.04)
QUERYING = Patience(run=16, odds=0.04, sample=4)
# Exact gradients are best in a small ball, and smoothed ones where the entries may move far.
SMOOTHING = 2.0
LESSER_DISCOUNT, LESSER_LENGTH = 0.1, 0.75  # on how far behind a lesser rival is; on its steps
# The longest run, in tries for each survivor, so that a small job stays small.
LESSER_TRIES, SPARSE_TRIES = 1.3, 3
SHRINKING, SPARSE_STEPS = (3, 2), 60  # as in L1-APGD (Croce and Hein 2021)
NEAR_MISS, NEAR_MISS_LENGTH = 0.015, 6  # So little of a lead often falls to a long run.
# A search is run again, each time so much longer, while it yields so many breaks.
TURNS, GROWTH, WORTHWHILE = 4, 1.6, 0.2
# So many planes meet nearly every piece of a class that has three. The last bounds their memory.
FIRST_PLANES, PLANES_A_CLASS, PLANE_ENTRIES = 16, 24, 2**18
CLEAR_GAIN = 0.1  # of a lead

# Given some rows' problem, those rows, a rival for each, and a factor on its length.
Search = Callable[[Problem, Tensor, Tensor, float], Closest]


class Cascade:
    """Holds each row's best point. `stage` names the stage that broke it, or is empty."""

    def __init__(self, problem: Problem, effort: float, diagnostics: Diagnostics) -> None:
        self.problem, self.diagnostics = problem, diagnostics
        self.more = math.sqrt(effort)  # of the rows, and again of the steps
        self.best = Closest.at_inputs(problem)
        self.stage = [""] * len(problem)
        self.broken = torch.zeros_like(problem.rows, dtype=torch.bool)
        self.source = ""  # of the gradients, if they are not the model's own

    @contextmanager
    def taking_gradients_from(self, source: str, problem: Problem) -> Iterator[None]:
        own, self.source, self.problem = self.problem, source, problem
        yield
        self.source, self.problem = "", own

    def first_steps(self) -> None:
        self.attack_rows("first steps", where(~self.broken), self.soft_margin)

    def with_gradients(self) -> Tensor:
        """The stages after the first steps. Says which rows fell in the very last turn."""
        with accounted("each rival", self.problem, self.diagnostics):
            expected = self.expected_leads()
        self.attack("each rival", BRIEF, self.from_input, expected)
        of_classes = isinstance(self.problem.goal, ClassGoal)
        if of_classes and not self.randomised and not self.broken.all():
            self.with_distant_planes(expected.amin(0).argsort(stable=True))
        norm = self.problem.threat.norm
        if not isinstance(norm, Linf) and not self.randomised:
            # Where each entry may move far, gradients near the input can miss what lies further.
            self.attack("tight", BRIEF if isinstance(norm, L1) else USUAL, self.tight)
        exact, smoothed = partial(self.from_noise, 0, 0), partial(self.from_noise, SMOOTHING, 0)
        self.attack("exact gradients", USUAL, exact, self.best.leads)
        if self.randomised:  # Its noise smooths the gradients, and makes each try a restart.
            return self.persist({"polish": self.from_best}, DEAR, {})
        self.attack("soft margin", THOROUGH, self.soft_margin_from_noise)
        self.attack(
            "lesser rivals",
            self.at_most(WIDEST, LESSER_TRIES),
            exact,
            self.lesser_rivals(),
            LESSER_LENGTH,
        )
        if isinstance(norm, L1):  # Each few entries are a basin of their own.
            for name, search in ("shrinking budget", self.shrinking), ("sparse steps", self.sparse):
                every = self.lesser_rivals().minimum(self.best.leads)
                self.attack(name, self.at_most(WIDEST, SPARSE_TRIES), search, every)
        rough = self.attack("smoothed gradients", USUAL, smoothed, self.best.leads) >= 1
        searches: dict[str, Search] = {"polish": self.from_best, "restarts": exact}
        # Where smoothing finds what exact gradients miss, each restart is a new chance.
        late = self.persist(searches, DEAR, {"smoothed restarts": smoothed} if rough else {})
        near = where(~self.broken & (self.best.score < NEAR_MISS * self.more))
        self.attack_rows("near misses", near, exact, length=NEAR_MISS_LENGTH)
        return late

    def with_distant_planes(self, classes: Tensor) -> None:
        """Twice as many each time, while they help or the model is seen to consist of them."""
        problem, reference = self.problem, (labels := labels_of(self.problem)).mode().values
        count, most = FIRST_PLANES, max(PLANE_ENTRIES // problem.x.shape[1], FIRST_PLANES)
        done, rows = 0, where(~self.broken)
        with accounted("distant planes", problem, self.diagnostics):
            own = Planes.at(problem[rows], problem.x[rows], labels[rows], reference)
        while done < self.more * PLANES_A_CLASS * len(classes) and not self.broken.all():
            with accounted("distant planes", problem, self.diagnostics):
                turn = (done + torch.arange(count, device=rows.device)) % len(classes)
                planes = Planes.far_from(problem, classes[turn], reference)
            before = self.best.score.clone()
            self.try_planes(planes, rows, own)
            helped = (self.best.score < before - CLEAR_GAIN).any()
            if not (helped or planes.are_pieces_of(problem, reference)):
                return
            done, count = done + count, min(2 * count, most)

    def try_planes(self, planes: Planes, survivors: Tensor, own: Planes) -> None:
        def attempt(places: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
            def search(problem: Problem, rows: Tensor, rivals: Tensor, _: float) -> Closest:
                start = full_step(problem, own.w[places] - planes.w[chosen])
                return climb(problem, start, 1, rival=rivals, smoothing=0)

            rows, rivals = survivors[places], planes.classes[chosen]
            found = self.attack_rows("distant planes", rows, search, rivals)
            return column(found.leads, rivals), self.broken[rows]

        leads = planes.leads_of(own, self.problem[survivors])
        hopeful = (leads < self.best.score[survivors, None]) & ~self.broken[survivors, None]
        # A wild prediction must not make all the others seem due.
        expected = F.leaky_relu(leads.clamp(min=-1), 1e-4).where(hopeful, math.inf)
        go_down(expected, attempt, USUAL.times(self.more))

    def deepen(self) -> None:
        """An example that fools a randomised model only on most draws is pushed further."""
        guard = self.problem.goal.guard
        assert guard is not None
        margin = self.problem.goal.margin(self.best.output)
        if len(rows := where(self.broken & (margin > -guard))):
            with accounted("polish", self.problem, self.diagnostics):
                rivals = self.best.leads[rows].argmin(1)
                self.best.offer(rows, self.from_best(self.problem[rows], rows, rivals, self.more))

    def with_averaged_gradients(self) -> None:
        self.attack("averaged gradients", DEAR, partial(self.from_noise, 1, 0.3), length=4)

    def with_estimated_gradients(self) -> None:
        self.attack("estimated gradients", QUERYING, self.by_differences)

    def without_gradients(self, from_scratch: bool) -> Tensor:
        """Says which rows fell in the very last turn."""
        if from_scratch:
            self.attack("random search", QUERYING, partial(self.randomly, 0.6), length=10)
        narrow, wide = partial(self.randomly, 0.15), partial(self.randomly, 0.4)
        searches: dict[str, Search] = {"wide random search": wide}
        searches |= {} if from_scratch else {"polish": self.from_best}
        return self.persist(searches, QUERYING, {"random search": narrow})

    def persist(
        self, searches: dict[str, Search], patience: Patience, lasting: dict[str, Search]
    ) -> Tensor:
        """Takes searches in turns: each while it pays, and the `lasting` ones while any does.

        Says which rows fell in the last turn that is allowed.
        """
        for turn in range(1, TURNS + 1):
            before, worthwhile = self.broken.clone(), min(WORTHWHILE * turn**2 / self.more, 0.99)
            paid = {
                name
                for name, search in (lasting | searches).items()
                if self.attack(name, patience, search, None, GROWTH**turn) > worthwhile
            }
            if not paid:
                break
            searches = {name: search for name, search in searches.items() if name in paid}
        return self.broken & ~before

    def attack(
        self, name: str, patience: Patience, search: Search, expected: Tensor | None = None,
        length: float = 1,
    ) -> float:  # fmt: skip
        """Says what it yields. Without `expected` leads, a row has only its nearest rival."""
        each_rival = expected is not None
        if expected is None:
            leads = self.best.leads
            expected = leads.where(F.one_hot(leads.argmin(1), leads.shape[1]).bool(), math.inf)

        def attempt(rows: Tensor, rivals: Tensor) -> tuple[Tensor, Tensor]:
            found = self.attack_rows(name, rows, search, rivals, length)
            return column(found.leads, rivals) if each_rival else found.leads.amin(1), self.broken[
                rows
            ]

        expected = expected.where(~self.broken[:, None], math.inf)
        return go_down(expected, attempt, patience.times(self.more))

    def attack_rows(
        self, name: str, rows: Tensor, search: Search, rivals: Tensor | None = None,
        length: float = 1,
    ) -> Closest:  # fmt: skip
        """Runs a search on some survivors."""
        if not len(rows):
            return self.best[rows]
        name = self.source or name
        rivals = self.best.leads[rows].argmin(1) if rivals is None else rivals
        with accounted(name, self.problem, self.diagnostics):
            found = search(self.problem[rows], rows, rivals, length * self.more)
            self.broken[rows] = confirmed(self.problem[rows], found)
            # Its example replaces any point.
            self.best.score[rows] = self.best.score[rows].where(~self.broken[rows], math.inf)
            self.best.offer(rows, found)
        broken = [row for row in rows.where(self.broken[rows], -1).tolist() if row >= 0]
        for row in broken:
            self.stage[row] = name
        self.diagnostics.add(f"broke/{name}", len(broken))
        return found

    @property
    def randomised(self) -> bool:
        return self.problem.oracle.network.randomised

    def closest(self, count: int) -> Tensor:
        """The survivors with the least lead left."""
        survivors = where(~self.broken)
        return survivors[self.best.score[survivors].argsort(stable=True)[:count]].sort().values

    def expected_leads(self) -> Tensor:
        """Each rival's gap is taken to fall as the strongest one's did, scaled by their slopes."""
        problem, leads = self.problem, self.best.leads
        rates = class_slopes(problem) / (-problem.goal.gaps(problem.clean)).clamp(min=TINY)
        strongest = problem.goal.gaps(self.best.output).argmax(1)
        taken = (1 - column(leads, strongest)).clamp(min=0) / column(rates, strongest)
        return (1 - taken[:, None] * rates).fmin(leads).where(leads.isfinite(), math.inf)

    def at_most(self, patience: Patience, tries: float) -> Patience:
        return replace(patience, run=min(patience.run, math.ceil(tries * (~self.broken).sum())))

    def lesser_rivals(self) -> Tensor:
        """Their leads come mostly from attacks on others, so they are nearer than they look."""
        leads = self.best.leads
        least = leads.amin(1, keepdim=True)
        return (least + (leads - least) * LESSER_DISCOUNT).where(leads > least, math.inf)

    def soft_margin(self, problem: Problem, rows: Tensor, _: Tensor, length: float) -> Closest:
        assert problem.first_gradient is not None
        start = problem.x if self.source else full_step(problem, problem.first_gradient)
        return climb(problem, start, math.ceil(FIRST_STEPS * length))

    def soft_margin_from_noise(
        self, problem: Problem, rows: Tensor, _: Tensor, length: float
    ) -> Closest:
        start, steps = problem.x + noise(problem), math.ceil(STEPS * LESSER_LENGTH * length)
        return climb(problem, start, steps, smoothing=0.5)

    def from_input(self, problem: Problem, rows: Tensor, rivals: Tensor, length: float) -> Closest:
        """Its first step is exact on a linear model."""
        problem.count_step()
        gap = gap_or_margin(problem, rivals, 0)
        gradient = problem.oracle.differentiate(problem.x, problem.rows, gap, smoothing=0.5)[1]
        start, steps = full_step(problem, gradient), math.ceil(RIVAL_STEPS * length)
        return climb(problem, start, steps, rival=rivals, smoothing=0.5)

    def from_noise(
        self, smoothing: float, jitter: float, problem: Problem, rows: Tensor, rivals: Tensor,
        length: float,
    ) -> Closest:  # fmt: skip
        # Exact gradients stick to a facet, so they start further out and take longer steps.
        stride, steps = 1 if smoothing else 2, math.ceil(STEPS * length)
        start = problem.x + stride * noise(problem) / 2
        return climb(
            problem, start, steps, rival=rivals, smoothing=smoothing, jitter=jitter, stride=stride
        )

    def shrinking(self, problem: Problem, rows: Tensor, rivals: Tensor, length: float) -> Closest:
        """From where larger budgets lead. No success within those ends their search."""
        u, steps = problem.x + noise(problem), math.ceil(STEPS * LESSER_LENGTH * length)
        never = replace(problem.goal, guard=100 * problem.goal.scale(problem.clean))
        for factor in SHRINKING:
            wider = replace(problem.aside(problem.threat.scaled(factor)), goal=never)
            u = climb(wider, u, steps, rival=rivals).points
        return climb(problem, u, steps, rival=rivals)

    def sparse(self, problem: Problem, rows: Tensor, rivals: Tensor, length: float) -> Closest:
        goal, steps = apgd.towards(problem.goal, rivals), math.ceil(SPARSE_STEPS * length)
        return judged(problem, apgd.run(problem, goal, apgd.ratio_loss, steps, True)[0])

    def from_best(self, problem: Problem, rows: Tensor, rivals: Tensor, length: float) -> Closest:
        """On the model itself, since the last of a lead is under the tuned view's error."""
        start, steps = self.best.points[rows], math.ceil(STEPS * length)
        return climb(
            problem.using(view=None), start, steps, rival=rivals, smoothing=0.2, stride=0.3
        )

    def tight(self, problem: Problem, rows: Tensor, _: Tensor, length: float) -> Closest:
        """The nearest boundary at any distance, brought back into the budget."""
        steps = None if length <= 1 else math.ceil(30 * length)
        points = rounded_well(free := problem.unlimited(), tight(free, steps=steps))
        found = judged(problem, problem.threat.continuous.nearest(points))
        # Its distance says more than the point that is left of it.
        beyond = judged(problem.unlimited(), points)
        lead = 1 - problem.threat.radius / problem.threat.distance(points)[:, None]
        found.leads = found.leads.where(~(beyond.leads < 0), found.leads.minimum(lead.clamp(min=0)))
        return found

    def by_differences(self, problem: Problem, rows: Tensor, _: Tensor, length: float) -> Closest:
        return by_differences(problem, self.best[rows], math.ceil(3 * length))

    def randomly(
        self, widest: float, problem: Problem, rows: Tensor, _: Tensor, length: float
    ) -> Closest:
        # The best point's lead may be the tuned view's, which is not quite the model's.
        start = judged(problem, self.best.points[rows])
        return push_windows(problem, start, math.ceil(QUERIES * length), widest)


def confirmed(problem: Problem, found: Closest) -> Tensor:
    """Which points fool the model itself. A search may have used a faster view of it.

    Near the boundary, `found` gets the model's own answers.
    """
    goal, broken = (
        replace(problem.goal, guard=None),
        torch.zeros_like(problem.rows, dtype=torch.bool),
    )
    if len(rows := where(goal.margin(found.output) < problem.doubt())):
        real = Closest.at(
            problem[rows], found.points[rows], problem[rows].recall(found.points[rows])
        )
        real.leads = real.leads.minimum(found.leads[rows]).maximum(real.score[:, None])
        found[rows], broken[rows] = real, goal[rows].reached(real.output)
    return broken


@contextmanager
def accounted(name: str, problem: Problem, diagnostics: Diagnostics) -> Iterator[None]:
    """Charges the passes and the time to the stage `name`."""
    cost = problem.oracle.cost

    def passes() -> Tensor:
        return torch.stack([cost.forwards.sum(), cost.backwards.sum()])

    before, start = passes(), time.perf_counter()
    yield
    for meter, value in zip(("forwards", "backwards"), (passes() - before).tolist(), strict=True):
        diagnostics.add(f"{meter}/{name}", value)
    diagnostics.add(f"seconds/{name}", time.perf_counter() - start)
