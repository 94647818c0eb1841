"""What an attack on a detector found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from yoao.core.objects import Objects
from yoao.core.outcome import Outcome
from yoao.data.coco import Annotations
from yoao.detection.precision import figures_of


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
        cls, outcomes: Sequence[Outcome], annotations: Annotations | None, threshold: float
    ) -> "Detection":
        results, details = [o.result for o in outcomes], [o.details for o in outcomes]
        nothing: Any = [{"boxes": [], "labels": [], "scores": []}] * 2
        before, after = ([vars(Objects.of((d or nothing)[i], "")) for d in details] for i in (0, 1))
        names = "success", "distance", "steps", "forwards", "backwards"
        records = [record for o in outcomes for record in o.records([""], ())]
        fields = figures_of(details, records, annotations, threshold)
        fields |= {name: torch.cat([getattr(r, name) for r in results]) for name in names}
        return cls(
            adversarial=[result.adversarial[0] for result in results],
            status=[record.status for record in records], before=before, after=after, **fields,
        )  # fmt: skip
