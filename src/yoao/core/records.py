"""What is kept of each input: a row of results.csv, typed. None is an empty cell."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class Record:
    """The fields are the columns, in their order. docs/run-folder.md describes each."""

    id: str
    label: int | None
    clean_class: int | None
    predicted: int | None
    status: str
    distance: float
    image: str
    l2: float | None
    clean_name: str
    predicted_name: str
    clean_confidence: float | None
    confidence: float | None
    steps: int
    forwards: int
    backwards: int
    original: str
    label_name: str
    figures: dict[str, float | None] = field(default_factory=dict, kw_only=True)  # a task's own

    @property
    def attacked(self) -> bool:
        return self.status in ("fooled", "not_fooled")

    @property
    def nearest(self) -> float:
        """The least distance at which this run saw the model err. A smaller one may exist."""
        return self.distance


@dataclass(slots=True)
class EvaluationRecord(Record):
    closest: float
    budget: float | None
    stage: str
    eight_bit: bool | None

    @property
    def nearest(self) -> float:
        return self.closest

    def holds_at(self, eps: float) -> bool:
        """Whether the input is right, and was not broken within the budget `eps`."""
        return self.status == "not_fooled" or (self.status == "fooled" and (self.budget or 0) > eps)


@dataclass(slots=True)
class SceneRecord(Record):
    objects: int | None
    objects_left: int | None
    clean_detections: int | None
    detections: int | None


OBJECT_COUNTS = "objects", "objects_left", "clean_detections", "detections"
RESERVED_COLUMNS = {
    *EvaluationRecord.__match_args__,
    *OBJECT_COUNTS,
    "method",
    "eps",
    "saved",
    "survival",
}


@dataclass(slots=True)
class Box:
    """A row of detections.csv."""

    id: str
    stage: str  # "clean" or "attacked"
    label: int
    label_name: str
    score: float
    left: float
    top: float
    right: float
    bottom: float


def class_name(names: Sequence[str], index: int | None) -> str:
    return names[index] if index is not None and 0 <= index < len(names) else ""
