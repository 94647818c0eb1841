"""The measurements of what kind of model this is. escalation.py takes those of the search."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yoao.core.bypass import name_of
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import NoGradientError
from yoao.core.front_end import FAITHFUL
from yoao.core.goals import NOT_FOOLED
from yoao.core.network import VOTES
from yoao.core.oracle import Oracle
from yoao.core.problem import Problem
from yoao.core.task import Request, Task
from yoao.tasks.classification.classifier import Classifier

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


def examine_model(oracle: Oracle, x: Tensor, task: Task, request: Request) -> Diagnostics:
    """From a few inputs, on an oracle that allows for the model's quirks already."""
    found, classifier = Diagnostics(), oracle.network
    rows = torch.arange(len(x), device=x.device)

    def record(check: str, failed: bool) -> None:
        found.record(check, rows, torch.full_like(rows, failed, dtype=torch.bool))

    def state() -> list[tuple[int, int]]:
        model = classifier.model
        tensors = (*model.parameters(), *model.buffers()) if isinstance(model, nn.Module) else ()
        return [(id(t), 0 if t.is_inference() else t._version) for t in tensors]

    def margin(output: Tensor, part: slice) -> Tensor:
        asked = replace(request[rows[part]], network=classifier)
        return task.goal(output.detach(), asked).margin(output)

    before = state()
    with Differentiating() as differentiating:
        oracle.draw(x[:2], rows[:2])
    record("active", differentiating.seen or state() != before)
    record("randomised", classifier.randomised)
    if not classifier.randomised:
        record("coupled", classifier.coupling > MOST_COUPLING)
    if isinstance(classifier, Classifier):
        record("probabilities", classifier.gives_probabilities or classifier.head is not None)
    request = task.prepared(oracle, request)
    try:
        gradient = oracle.differentiate(x, rows, margin, draws=1)[1]
        record("no gradient", not gradient.any())
    except NoGradientError:
        record("no gradient", True)
    if oracle.source.stand_in:
        record("inexact", oracle.source.stand_in.agreement < FAITHFUL)
    return found


def examine_gradients(problem: Problem, diagnostics: Diagnostics) -> None:
    """Once the search is over."""
    cost = problem.oracle.cost
    missing = cost.bad_gradient[problem.rows] | problem.oracle.source.bypass
    diagnostics.record("bypassed", problem.rows, missing)


def examine_draws(chunk: Problem, points: Tensor, diagnostics: Diagnostics) -> None:
    """How many of the best points a randomised model gets right, draw by draw."""
    draws = chunk.oracle.draws(points.nan_to_num(0, 0, 0), chunk.rows, VOTES)
    right = torch.stack([chunk.goal.status(z) == NOT_FOOLED for z in draws])
    right &= chunk.goal.valid(chunk.clean)
    for draw, count in enumerate(right.sum(1).tolist()):
        diagnostics.add(f"right in draw/{draw}", count)
