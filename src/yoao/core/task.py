"""What the core has to know of a kind of model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from yoao.core.goals import Goal, Output
from yoao.core.network import Model, Network, Normalize
from yoao.core.oracle import Oracle
from yoao.core.outcome import Outcome
from yoao.core.problem import Problem


@dataclass(frozen=True)
class Request:
    """What the caller has said of some rows."""

    places: Tensor  # among all the inputs
    labels: Tensor | None = None
    targets: Tensor | None = None
    confidence: float | None = None

    def __getitem__(self, rows: Tensor) -> "Request":
        labels, targets = (None if v is None else v[rows] for v in (self.labels, self.targets))
        return Request(self.places[rows], labels, targets, self.confidence)


class Task(ABC):
    """Reads a model's output, and makes each row's goal. Only `goal` has to be written."""

    @abstractmethod
    def goal(self, clean: Output, request: Request) -> Goal:
        """From the output at the inputs themselves."""

    def network(self, model: Model, normalize: Normalize | None, device: torch.device) -> Network:
        return Network(model, normalize, device)

    def examine(self, oracle: Oracle, x: Tensor, request: Request, thorough: bool) -> None:  # noqa: B027
        """Looks at the model once, on a few inputs, to allow for its quirks or to refuse it."""

    def complete(self, outcome: Outcome, chunk: Problem, final: Output, thorough: bool) -> Outcome:
        """Adds the task's own figures and diagnostics, given the output at each example."""
        return outcome
