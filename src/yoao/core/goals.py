"""What counts as success, for any task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from yoao.core.bypass import with_gradient_of
from yoao.core.outputs import spread
from yoao.core.samples import row_digests

# A model's output for some rows. It is a tensor of (rows, values), unless the task has a type of
# its own that can be indexed, cloned and detached like one.
Output = Any
STATUSES = "not_fooled", "fooled", "already_wrong", "invalid", "no_objects"
NOT_FOOLED, FOOLED, ALREADY_WRONG, INVALID, NO_OBJECTS = range(len(STATUSES))


@dataclass(frozen=True, kw_only=True)
class Goal(ABC):
    """What an attack has to achieve on each row. Only `gaps` has to be written.

    Tensor fields have an entry for each row. `guard` is how far past the boundary a row must be
    for its verdict to hold under other rounding.
    """

    guard: Tensor | None = None

    @abstractmethod
    def gaps(self, output: Output) -> Tensor:
        """A column for each boundary, above 0 where it is crossed. To cross any one is enough."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, **{n: v[rows] for n, v in vars(self).items() if isinstance(v, Tensor)})

    @property
    def targeted(self) -> bool:
        return False

    def margin(self, output: Output, temperature: Tensor | None = None) -> Tensor:
        """Negative where the goal is reached. A temperature shares out its gradient."""
        return self.guarded(-soft_maximum(self.gaps(output), temperature))

    def guarded(self, margin: Tensor) -> Tensor:
        return margin if self.guard is None else margin + self.guard

    def loss(self, output: Output) -> Tensor:
        """What the fixed-budget attacks raise."""
        return -self.margin(output)

    def harm(self, output: Output) -> Tensor:
        """For a graded task, what `evaluate` keeps the highest of. It needs no gradient."""
        return -self.margin(output)

    def soft_harm(self, output: Output, progress: float) -> Tensor:
        """What the search for that raises. `progress` goes from 0 to 1."""
        return self.loss(output)

    def own_score(self, output: Output) -> Tensor:
        """The score that the boundaries' scores have to pass, such as the label's logit."""
        return -self.gaps(output).amax(1)

    def valid(self, output: Output) -> Tensor:
        return output.isfinite().all(1)

    def reached(self, output: Output) -> Tensor:
        return (self.margin(output) < 0) & self.valid(output)

    def scale(self, clean: Output) -> Tensor:
        """The size of each row's output, which tolerances and temperatures are shares of."""
        return spread(torch.nn.functional.pad(clean, (0, 1)))

    def status(self, clean: Output) -> Tensor:
        """Each row's index in STATUSES before any attack. Those NOT_FOOLED are attacked.

        A row that is at its target already is invalid.
        """
        wrong = ALREADY_WRONG * (self.gaps(clean).amax(1) > 0)
        moot = (wrong == 0) & (self.margin(clean) < 0) if self.targeted else False
        return wrong.where(self.valid(clean) & ~torch.as_tensor(moot), INVALID)

    def answers(self, clean: Output, final: Output) -> dict[str, Tensor]:
        """The fields of a Result that speak of classes."""
        unknown = torch.full_like(self.margin(clean), torch.nan)
        classes = dict.fromkeys(
            ("label", "clean_class", "predicted"), unknown.nan_to_num(-1).long()
        )
        return classes | {"clean_confidence": unknown, "confidence": unknown}

    def cache_key(self) -> Tensor:
        """What `gaps` depends on besides the output, as a whole number for each row."""
        own = (v for n, v in vars(self).items() if isinstance(v, Tensor) and n != "guard")
        return row_digests(list(own))


@dataclass(frozen=True)
class DerivedGoal(Goal):
    """Has gaps of its own, made from those of another `goal` on the same outputs."""

    goal: Goal

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(super().__getitem__(rows), goal=self.goal[rows])

    def valid(self, output: Output) -> Tensor:
        return self.goal.valid(output)


def soft_maximum(values: Tensor, temperature: Tensor | None) -> Tensor:
    if temperature is None:
        return values.amax(1)
    return temperature * (values / temperature[:, None]).logsumexp(1)


def all_within(excesses: Tensor, temperature: Tensor | None) -> Tensor:
    """The margin of a goal that needs every excess under 0: the largest one.

    Without a temperature, each pulls in proportion to itself, so one step serves them all.
    """
    largest = soft_maximum(excesses, temperature)
    if temperature is not None or not excesses.requires_grad:
        return largest
    pull = excesses.clamp(min=0).norm(dim=1).where(largest > 0, largest)
    return with_gradient_of(largest, pull)


def column(values: Tensor, places: Tensor) -> Tensor:
    """Each row's entry at its own place."""
    return values.gather(1, places[:, None])[:, 0]
