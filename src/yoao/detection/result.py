"""What an attack on a detector found."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from yoao.core.objects import Objects
from yoao.data.coco import Annotations
from yoao.detection.precision import as_annotation, mean_average_precision
from yoao.detection.runner import COUNTS, SceneOutcome


@dataclass(frozen=True, repr=False)
class Detection:
    """One entry per image, and the run's figures. docs/detectors.md describes each field."""

    adversarial: list[Tensor]
    status: list[str]
    success: Tensor
    distance: Tensor
    before: list[dict[str, Tensor]]
    after: list[dict[str, Tensor]]
    steps: Tensor
    forwards: Tensor
    backwards: Tensor
    map_clean: float | None
    map_attacked: float | None
    map50_clean: float | None
    map50_attacked: float | None
    objects: int
    objects_left: int
    clean_detections: int
    detections: int

    def __len__(self) -> int:
        return len(self.status)

    def __repr__(self) -> str:
        counts = (f"{status}={self.status.count(status)}" for status in sorted(set(self.status)))
        return f"Detection({', '.join(counts)}, mAP {self.map_clean} to {self.map_attacked})"

    @classmethod
    def of(
        cls, outcomes: Sequence[SceneOutcome], annotations: Annotations | None, threshold: float
    ) -> "Detection":
        results, details = [o.result for o in outcomes], [o.details for o in outcomes]
        nothing: Any = [{"boxes": [], "labels": [], "scores": []}] * 2
        before, after = ([vars(Objects.of((d or nothing)[i], "")) for d in details] for i in (0, 1))
        names = "success", "distance", "steps", "forwards", "backwards"
        fields = figures_of(details, [o.cells for o in outcomes], annotations, threshold)
        fields |= {name: torch.cat([getattr(r, name) for r in results]) for name in names}
        return cls(
            adversarial=[result.adversarial[0] for result in results],
            status=[outcome.status for outcome in outcomes], before=before, after=after, **fields,
        )  # fmt: skip


def figures_of(
    details: Iterable[Any], rows: Iterable[Mapping[str, Any]], annotations: Annotations | None,
    threshold: float,
) -> dict[str, Any]:  # fmt: skip
    """From each image's detections and counts. An invalid image has none, and is left out."""
    pairs = {
        place: [Objects.of(found, "") for found in pair]
        for place, pair in enumerate(details)
        if pair
    }
    truth = [
        annotations.images[place] if annotations else as_annotation(clean, threshold)
        for place, (clean, _) in pairs.items()
    ]
    figures: dict[str, Any] = dict.fromkeys(COUNTS, 0)
    for row in rows:
        figures = {name: total + int(row.get(name) or 0) for name, total in figures.items()}
    for side, stage in enumerate(("clean", "attacked")):
        precisions = mean_average_precision(truth, [pair[side] for pair in pairs.values()])
        figures[f"map_{stage}"], figures[f"map50_{stage}"] = precisions
    return figures
