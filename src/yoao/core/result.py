"""What an attack found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

Status = Literal["fooled", "not_fooled", "already_wrong", "invalid"]


def status_counts(statuses: Sequence[str]) -> str:
    return ", ".join(f"{status}={statuses.count(status)}" for status in sorted(set(statuses)))


@dataclass(frozen=True, repr=False)
class Result:
    """One entry per input, in the inputs' order. docs/python.md describes each field."""

    adversarial: Tensor
    status: list[Status]
    success: Tensor
    distance: Tensor
    predicted: Tensor
    confidence: Tensor
    label: Tensor
    clean_class: Tensor
    clean_confidence: Tensor
    steps: Tensor
    forwards: Tensor
    backwards: Tensor
    norm: str
    eps: float | None
    levels: int | None  # of the grid, if every example lies on one
    survival: Tensor | None = None  # with `survive`: the share of draws that each example outlasts

    def __len__(self) -> int:
        return len(self.status)

    def __repr__(self) -> str:
        return f"Result({status_counts(self.status)})"

    def per_input(self) -> dict[str, Tensor]:
        return {name: v for name, v in vars(self).items() if isinstance(v, Tensor)}

    def to(self, device: torch.device) -> "Result":
        moved: dict[str, Any] = {name: v.to(device) for name, v in self.per_input().items()}
        return replace(self, **moved)

    def where(self, condition: Tensor, other: "Result") -> "Result":
        """With the entries of `other` where `condition` holds."""
        both, rows = Result.joined([self, other]), torch.arange(len(self), device=condition.device)
        rows = rows + len(self) * condition
        chosen: dict[str, Any] = {name: v[rows] for name, v in both.per_input().items()}
        return replace(both, status=[both.status[row] for row in rows.tolist()], **chosen)

    @classmethod
    def joined(cls, results: Sequence["Result"]) -> "Result":
        if len(results) == 1:
            return results[0]
        first, grids = results[0], {result.levels for result in results}
        whole: dict[str, Any] = {
            name: torch.cat([getattr(result, name) for result in results])
            for name in first.per_input()
        }
        status = [status for result in results for status in result.status]
        return replace(
            first, status=status, levels=first.levels if len(grids) == 1 else None, **whole
        )
