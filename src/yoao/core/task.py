"""What the core has to know of a kind of model. docs/tasks.md shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from yoao.core.goals import Goal, Output
from yoao.core.network import Model, Network, Normalize
from yoao.core.oracle import Oracle
from yoao.core.outcome import Outcome
from yoao.core.problem import Problem
from yoao.core.repeatability import examine_repeatability
from yoao.core.samples import as_tensor


@dataclass(frozen=True)
class Request:
    """What the caller has said of some rows."""

    places: Tensor  # among all the inputs
    labels: Tensor | None = None  # each input's truth, as the task has `checked` it
    targets: Tensor | None = None
    confidence: float | None = None
    network: Network | None = None  # that gives the outputs, for a goal that needs their form

    def __getitem__(self, rows: Tensor) -> "Request":
        labels, targets = (None if v is None else v[rows] for v in (self.labels, self.targets))
        return replace(self, places=self.places[rows], labels=labels, targets=targets)


class Task(ABC):
    """Reads a model's output, and makes each row's goal. Only `goal` has to be written.

    A task is a frozen dataclass. Its fields are its settings, which a run records and is held to.
    """

    classifies: ClassVar[bool] = False  # The truth is a class, and the records speak of classes.
    takes_targets: ClassVar[bool] = True
    # Harm goes on past the goal, so `evaluate` looks for the worst point of every input.
    graded: ClassVar[bool] = False
    # The metric that stands as accuracy. By default that is the share of the inputs that hold.
    accuracy: ClassVar[str | None] = None
    separate_outputs: ClassVar[bool] = False  # Its gaps have unlike slopes, which `tight` weighs.
    searched_by: ClassVar[str | None] = None  # the method that looks for the worst points
    searched_steps: ClassVar[int | None] = None  # at an effort of 1, in place of that method's own

    @abstractmethod
    def goal(self, clean: Output, request: Request) -> Goal:
        """From the output at the inputs themselves."""

    @property
    def title(self) -> str:
        return type(self).__name__.lower()

    def settings(self) -> dict[str, Any]:
        task: Any = self
        names = [field.name for field in fields(task)] if is_dataclass(task) else vars(task)
        return {name: getattr(self, name) for name in names}

    def describe(self, targeted: bool) -> str:
        """The goal in words."""
        return f"that of the task {type(self).__name__}"

    # The model

    def network(self, model: Model, normalize: Normalize | None, device: torch.device) -> Network:
        return Network(model, normalize, device)

    def examine(self, oracle: Oracle, x: Tensor, request: Request, thorough: bool) -> None:
        """Looks at the model once, on a few inputs, to allow for its quirks or to refuse it."""
        if oracle.network.gives_tensors:
            examine_repeatability(oracle, x, thorough)

    # The truth and the targets

    def checked(self, values: Tensor, role: str) -> Tensor:
        """Refuses or converts a batch of "labels" or "targets". It may be given its own result.

        Targets have a row for each input, or one row for all.
        """
        return torch.atleast_1d(values)

    def read_truth(self, values: Any) -> Tensor:
        return self.checked(as_tensor(values, "labels"), "labels")

    def prepared(self, oracle: Oracle, request: Request) -> Request:
        """Once for each chunk, for a truth that has to go through the model."""
        return request

    @classmethod
    def is_shown_by(cls, truth: Tensor) -> bool:
        """Whether labels like these can only be meant for this task."""
        return False

    def load(self, path: Path, labels: Path | None, columns: Any, request: Any) -> Any:
        """The ImageSet at `path`, if the task has a reader of its own for it."""
        return None

    def read_targets(self, text: str, data: Any, model: Model) -> Any:
        """What `--targets` names, if that is not just numbers or a .npy file."""
        return None

    # The search

    def usual_method(self, budgeted: bool) -> str:
        return "once"

    def version_of(self, method: str) -> Callable[..., Tensor] | None:
        """The task's own form of a method, with the same options."""
        return None

    def search(self, problem: Problem, effort: float) -> Tensor | None:
        """If `graded`, the points within the budget that do most harm, by a search of its own."""
        return None

    def most_rows(self, entries: int) -> int | None:
        """In a chunk of inputs with so many entries, where the outputs are far larger."""
        return None

    # The figures. Each is taken at the clean inputs, and again at the examples.

    def figures(self, goal: Any, output: Output) -> dict[str, Tensor]:
        """A number for each row, under the name of its column."""
        return {"margin": goal.margin(output)}

    def tally(self, goal: Any, output: Output) -> dict[str, Tensor]:
        """Sums over the rows, from which `metrics` come. Those of a run's chunks are added up."""
        sums = {
            name: values.cpu().double().sum() for name, values in self.figures(goal, output).items()
        }
        return sums | {"count": torch.tensor(len(output))}

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        """The figures of a whole run. By default, the mean of each row's."""
        count = totals["count"]
        return {name: float(total / count) for name, total in totals.items() if name != "count"}

    def words(self, goal: Any, output: Output, names: Sequence[str]) -> list[str]:
        """A caption for each row. `names` are those of the model's classes, if it has any."""
        columns = [
            [f"{name.replace('_', ' ')} {value:.4g}" for value in values.tolist()]
            for name, values in self.figures(goal, output).items()
        ]
        return [", ".join(row) for row in zip(*columns, strict=True)] or [""] * len(output)

    def pictures(
        self, goal: Any, x: Tensor, example: Tensor, clean: Output, final: Output
    ) -> dict[str, Tensor]:
        """For the report, of one row: by title, (3, height, width) in [0, 1], as the images are."""
        return {}

    def complete(self, outcome: Outcome, chunk: Problem, final: Output, thorough: bool) -> Outcome:
        """Adds the task's own diagnostics, given the output at each example."""
        return outcome
