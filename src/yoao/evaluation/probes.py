"""The measurements of what kind of model this is. siege.py takes those of the search."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yoao.core.bypass import name_of
from yoao.core.classifier import VOTES
from yoao.core.front_end import FAITHFUL
from yoao.core.goals import Goal
from yoao.core.probe import Probe
from yoao.core.problem import Problem
from yoao.errors import NoGradientError
from yoao.findings import Findings

# The share of the logits' spread by which a batch may move them. Dynamic quantisation stays under.
MOST_COUPLING = 0.1


class Differentiating(TorchFunctionMode):
    """Notices a forward pass that computes gradients."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.seen |= name_of(func) in ("grad", "backward")
        return func(*args, **(kwargs or {}))


def examine_model(probe: Probe, x: Tensor) -> Findings:
    """From a few inputs, on a probe that allows for the model's quirks already."""
    found, classifier = Findings(), probe.classifier
    rows = torch.arange(len(x), device=x.device)

    def record(check: str, failed: bool) -> None:
        found.record(check, rows, torch.full_like(rows, failed, dtype=torch.bool))

    def state() -> list[tuple[int, int]]:
        model = classifier.model
        tensors = (*model.parameters(), *model.buffers()) if isinstance(model, nn.Module) else ()
        return [(id(t), 0 if t.is_inference() else t._version) for t in tensors]

    before = state()
    with Differentiating() as differentiating:
        probe.draws(x[:2], rows[:2], 1)
    record("active", differentiating.seen or state() != before)
    record("randomised", classifier.randomised)
    if not classifier.randomised:
        record("coupled", classifier.coupling > MOST_COUPLING)
    record("probabilities", classifier.gives_probabilities or classifier.head is not None)
    try:
        margins = probe.differentiate(x, rows, lambda z, _: Goal(z.argmax(1)).margin(z), draws=1)
        record("no gradient", not margins[1].any())
    except NoGradientError:
        record("no gradient", True)
    if probe.stand_in:
        record("inexact", probe.stand_in.agreement < FAITHFUL)
    return found


def examine_gradients(problem: Problem, findings: Findings) -> None:
    """Once the search is over."""
    cost = problem.probe.cost
    missing = cost.bad_gradient[problem.rows] | problem.probe.bypass
    findings.record("bypassed", problem.rows, missing)


def examine_draws(pool: Problem, points: Tensor, findings: Findings) -> None:
    """How many of the best points a randomised model gets right, draw by draw."""
    draws = pool.probe.draws(points.nan_to_num(0, 0, 0), pool.rows, VOTES)
    right = (draws.argmax(2) == pool.goal.labels) & pool.clean.isfinite().all(1)
    for draw, count in enumerate(right.sum(1).tolist()):
        findings.add(f"right in draw/{draw}", count)
