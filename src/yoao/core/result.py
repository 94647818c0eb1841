"""What an attack found."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

Status = Literal["fooled", "not_fooled", "already_wrong", "invalid"]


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

    def __len__(self) -> int:
        return len(self.status)

    def __repr__(self) -> str:
        counts = (f"{status}={self.status.count(status)}" for status in sorted(set(self.status)))
        return f"Result({', '.join(counts)})"

    def to(self, device: torch.device) -> "Result":
        tensors = {name: v.to(device) for name, v in vars(self).items() if isinstance(v, Tensor)}
        return Result(status=self.status, **tensors)

    @classmethod
    def joined(cls, results: Sequence["Result"]) -> "Result":
        def join(name: str) -> Any:
            parts = [getattr(result, name) for result in results]
            return list(chain(*parts)) if name == "status" else torch.cat(parts)

        if len(results) == 1:
            return results[0]
        return cls(**{field.name: join(field.name) for field in fields(cls)})
