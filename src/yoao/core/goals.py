"""What counts as success."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F


def logit(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -math.inf)


def soft_maximum(logits: Tensor, temperature: Tensor | None) -> Tensor:
    if temperature is None:
        return logits.amax(1)
    return temperature * (logits / temperature[:, None]).logsumexp(1)


@dataclass(frozen=True)
class Goal:
    """Leave the class `labels`, or if `targets` is set, arrive at that class.

    `confidence` is a floor on the new class's probability. `guard` is how far past the boundary
    a row must be, in logits, for its verdict to hold under other rounding.
    """

    labels: Tensor
    targets: Tensor | None = None
    confidence: float | None = None
    guard: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        targets = None if self.targets is None else self.targets[rows]
        guard = None if self.guard is None else self.guard[rows]
        return replace(self, labels=self.labels[rows], targets=targets, guard=guard)

    def margin(self, logits: Tensor, temperature: Tensor | None = None) -> Tensor:
        """Negative where the goal is reached. A temperature spreads the gradient over rivals."""
        if self.targets is None:
            rivals = without(logits, self.labels)
            margin = logit(logits, self.labels) - soft_maximum(rivals, temperature)
        else:
            rivals = without(logits, self.targets)
            margin = soft_maximum(rivals, temperature) - logit(logits, self.targets)
        if self.confidence:
            new = rivals.argmax(1) if self.targets is None else self.targets
            log_odds = logit(logits, new) - without(logits, new).logsumexp(1)
            floor = math.log(self.confidence / (1 - self.confidence))
            margin = torch.maximum(margin, floor - log_odds)
        return margin if self.guard is None else margin + self.guard

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """A loss that rises towards the goal."""
        if self.targets is not None:
            return -F.cross_entropy(logits, self.targets, reduction="none")
        # On very confident logits its gradient rounds to 0. The log-odds have the same direction.
        log_odds = without(logits, self.labels).logsumexp(1) - logit(logits, self.labels)
        return F.cross_entropy(logits, self.labels, reduction="none").where(
            log_odds > -35, log_odds
        )

    def reached(self, logits: Tensor) -> Tensor:
        return (self.margin(logits) < 0) & logits.isfinite().all(1)
