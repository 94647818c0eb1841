"""The measurements behind the self-checks. The costly ones take a sample of the first pool."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yoao.attacks.ascent import budget
from yoao.core.bypass import name_of
from yoao.core.classifier import VOTES
from yoao.core.goals import Goal
from yoao.core.norms import NORMS, TINY, dot, unit
from yoao.core.outputs import spread
from yoao.core.probe import Probe
from yoao.core.problem import Problem
from yoao.core.rows import where
from yoao.errors import NoGradientError
from yoao.evaluation.cascade import Cascade, accounted
from yoao.evaluation.search import Closest, climb, full_step, judged, noise, search_randomly
from yoao.findings import Findings

SAMPLE = 32
NOISE_POINTS = 32  # for each survivor of the sample


class Differentiating(TorchFunctionMode):
    """Notices a forward pass that computes gradients."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.seen |= name_of(func) in ("grad", "backward")
        return func(*args, **(kwargs or {}))


def examine_model(probe: Probe, x: Tensor) -> Findings:
    """What kind of model this is, from a few inputs. The probe is set up to suit it."""
    found, classifier = Findings(), probe.classifier
    rows = torch.arange(len(x), device=x.device)

    def record(check: str, failed: bool | Tensor) -> None:
        found.record(check, rows, torch.as_tensor(failed, device=x.device).expand(len(x)))

    def state() -> list[tuple[int, int]]:
        model = classifier.model
        tensors = (*model.parameters(), *model.buffers()) if isinstance(model, nn.Module) else ()
        return [(id(t), 0 if t.is_inference() else t._version) for t in tensors]

    first, before = probe.draws(x, rows, 1)[0], state()
    with Differentiating() as differentiating:
        again = probe.draws(x, rows, 4)
    record("active", differentiating.seen or state() != before)
    differs = (again - first).abs().amax((0, 2)) > 1e-4 * spread(first)
    if differs.any() and not found["failed/active"]:  # by a generator of the model's own
        classifier.take_as_randomised()
        probe.view, probe.doubt = None, 0.0
    record("randomised", classifier.randomised)
    if not classifier.randomised and probe.batch_size > 1 and len(x) > 1:
        alone = torch.cat([probe.logits(x[row, None], rows[:1]) for row in rows])
        record("coupled", (alone - first).abs().amax(1) > 10 * classifier.guard(first))
    record("probabilities", classifier.gives_probabilities)
    record("few classes", first.shape[1] < 4)
    try:
        gradient = probe.differentiate(x, rows, lambda z, _: Goal(z.argmax(1)).margin(z))[1]
        record("no gradient", not gradient.any())
    except NoGradientError:
        record("no gradient", True)
    return found


def examine_gradients(problem: Problem, findings: Findings, gradients: bool) -> None:
    """Whether the margin near the inputs is as the gradient says."""
    problem = problem[problem.all_rows()[:SAMPLE]]
    if problem.probe.classifier.randomised:
        return
    threat, eps = replace(problem.threat, levels=None), budget(problem)
    near = problem.aside(replace(threat, eps=eps / 20))
    logits = problem.probe.logits(problem.x, problem.rows)
    margin = problem.goal.margin(logits)
    findings.record("zero budget", problem.rows, problem.goal.reached(logits))
    # Rounding alone moves a margin by about its guard.
    rounding = problem.probe.classifier.guard(logits)
    tiny = problem.aside(replace(threat, eps=eps / 1000))
    moved = (judged(tiny, problem.x + noise(tiny)).margin - margin).abs()
    findings.record("unstable", problem.rows, moved > 0.1 * margin.abs() + rounding)
    if not gradients:
        return
    gradient = problem.margin_gradient(problem.x)[1]
    if not problem.probe.bypass:  # A staircase is flat over a small step, and is known of.
        step = judged(near, full_step(near, gradient))
        promised = -dot(gradient, step.point - problem.x)
        findings.record("misleading", problem.rows, (step.margin >= margin) & (promised > rounding))
    scaled = problem.gradient(problem.x, lambda goal, z: goal.margin(z / 100))[1]
    alike = dot(unit(scaled)[0], unit(gradient)[0]) > 0.9
    findings.record("scale", problem.rows, ~alike & gradient.any(1))


def examine_survivors(cascade: Cascade, gradients: bool) -> None:
    """Simple attacks should not beat the cascade, and a larger budget should."""

    def try_on_sample(check: str, stage: str, search: Callable[[Problem], Closest]) -> None:
        rows = cascade.closest(0, SAMPLE)
        broke = cascade.attack_rows(stage, rows, lambda problem, _: search(problem))
        cascade.findings.record(check, cascade.problem.rows[rows], broke)

    try_on_sample("noise", "noise", best_of_noise)
    if gradients:
        try_on_sample("fgsm", "FGSM", lambda p: judged(p, full_step(p, -p.gradient(p.x)[1])))
    if not len(rows := where(~cascade.broken)[: SAMPLE // 4]):
        return

    def stays_above(margin: Tensor, **changes: Any) -> Tensor:
        wider = cascade.problem[rows].aside(replace(cascade.problem.threat[rows], **changes))
        best = climb(wider, wider.x, 12) if gradients else Closest.at_inputs(wider)
        if gradients and len(left := where(best.margin >= margin)):
            again = wider[left]
            best.offer(left, climb(again, again.x + noise(again), 30, smoothing=2.0))
        if len(left := where(best.margin >= margin)):
            best.offer(left, search_randomly(wider[left], best[left], 400, 0.6))
        return best.margin >= margin.clamp(min=0)

    threat, places = cascade.problem.threat, cascade.problem.rows[rows]
    findings, reached = cascade.findings, cascade.best.margin[rows]
    with accounted("checks", cascade.problem, findings):
        findings.record("plateau", places, stays_above(reached, eps=4 * budget(cascade.problem)))
        if threat.bounds and threat.mask is None:
            stuck = stays_above(0 * reached, norm=NORMS["linf"], eps=threat.span)
            findings.record("unbounded", places, stuck)


def best_of_noise(problem: Problem) -> Closest:
    best = Closest.none(problem)
    for _ in range(NOISE_POINTS):
        best.offer(problem.all_rows(), judged(problem, problem.x + noise(problem)))
    return best


def examine_search(cascade: Cascade, gradients: bool) -> None:
    """What the finished cascade shows by itself, on all its survivors."""
    problem, findings = cascade.problem, cascade.findings
    cost, rows = problem.probe.cost, where(~cascade.broken)
    if gradients:
        dead = cost.zero_gradient[problem.rows]
        flat = dead & (cascade.best.margin >= problem.goal.margin(problem.clean))
        missing = cost.bad_gradient[problem.rows] | flat | bool(problem.probe.bypass)
        findings.record("bypassed", problem.rows, missing)
    if not len(rows):
        return
    if gradients:
        late = torch.tensor([stage == "restarts" for stage in cascade.stage], device=rows.device)
        # One input in a small set is over a point, and yet says little.
        findings.record("late", problem.rows, late & (late.sum() > 1))
    survivors, best = problem[rows], cascade.best[rows]
    reach = survivors.threat.distance(best.point) / max(budget(problem), TINY)
    findings.record("inside", survivors.rows, reach < 0.1)
    findings.record("untied", survivors.rows, best.margin >= survivors.goal.margin(survivors.clean))
    if not problem.probe.classifier.randomised:
        seen = survivors.verdicts.points[survivors.rows]
        findings.record("lost", survivors.rows, survivors.threat.allows(seen))


def examine_draws(pool: Problem, points: Tensor, findings: Findings) -> None:
    """How many of the best points a randomised model gets right, draw by draw."""
    draws = pool.probe.draws(points.nan_to_num(0, 0, 0), pool.rows, VOTES)
    right = (draws.argmax(2) == pool.goal.labels) & pool.clean.isfinite().all(1)
    for draw, count in enumerate(right.sum(1).tolist()):
        findings.add(f"right in draw/{draw}", count)
