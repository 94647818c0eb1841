"""The objects in one image: annotated, or as a detector sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.core.rows import Rows


@dataclass
class Objects(Rows):
    boxes: Tensor  # (n, 4): left, top, right and bottom, in pixels
    labels: Tensor
    scores: Tensor  # 1 for an annotation

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def of(cls, given: Any, source: str, scored: bool = True) -> "Objects":
        """From a dictionary in torchvision's convention."""
        try:
            boxes, labels = (torch.as_tensor(given[key]) for key in ("boxes", "labels"))
            scores = torch.as_tensor(given["scores"]) if scored else torch.ones(len(labels))
            boxes = boxes.as_subclass(Tensor).float().reshape(len(labels), 4)
            return cls(boxes, labels.long(), scores.to(boxes).reshape(len(labels)))
        except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
            found = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise InputError(
                f"{source} {found} ({brief(error)}); each image needs a dictionary of boxes (n, 4)"
                f"{', scores (n)' * scored} and labels (n)."
            ) from error

    def as_lists(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in vars(self).items()}

    def to(self, device: torch.device | str) -> "Objects":
        return Objects(*(values.detach().to(device) for values in vars(self).values()))


def overlaps(a: Tensor, b: Tensor) -> Tensor:
    """The intersection over union of each box in `a` with each in `b`."""
    a, b = a[:, None], b[None]
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(2)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(2) for boxes in (a, b)]
    return shared / (areas[0] + areas[1] - shared).clamp(min=1e-9)
