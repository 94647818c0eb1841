"""A detector as a function from a batch of images to its answer for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.errors import InputError
from yoao.core.network import Network
from yoao.core.objects import Objects
from yoao.core.rows import where
from yoao.tasks.detection.goals import DetectorOutput

# How far past the threshold a score must be, in log-odds, for other rounding not to undo it.
# TensorFloat-32, which CUDA convolutions use by default, keeps only ten bits.
GUARD, CUDA_GUARD = 1e-3, 2e-2
STRONGEST, LOG_ODDS_SPREAD = 20, 10.0  # from a sure detection to the background


@dataclass
class Outputs:
    """The answers for some images. They differ in length, so no tensor can hold them."""

    images: list[DetectorOutput]
    device: torch.device
    ndim = 1

    def __getitem__(self, rows: Tensor) -> "Outputs":
        return Outputs([self.images[row] for row in rows.tolist()], self.device)

    def __setitem__(self, rows: Tensor, other: "Outputs | float") -> None:
        """A number takes the place of every score."""
        for place, row in enumerate(rows.tolist()):
            if isinstance(other, Outputs):
                self.images[row] = other.images[place]
            else:
                self.images[row] = replace(self.images[row], log_odds=torch.full((1, 1), other))

    def __add__(self, other: "Outputs") -> "Outputs":
        return Outputs(self.images + other.images, self.device)

    def where(self, condition: Tensor, other: "Outputs") -> "Outputs":
        choices = zip(condition.tolist(), self.images, other.images, strict=True)
        return Outputs([ours if kept else theirs for kept, ours, theirs in choices], self.device)

    def equal(self, other: "Outputs") -> bool:
        pairs = zip(self.images, other.images, strict=True)
        return all(a.log_odds.equal(b.log_odds) and a.boxes.equal(b.boxes) for a, b in pairs)

    def clone(self) -> "Outputs":
        return Outputs(list(self.images), self.device)

    def detach(self) -> "Outputs":
        return Outputs([image.detach() for image in self.images], self.device)

    def lerp(self, other: "Outputs", weight: float) -> "Outputs":
        """Detections have no mean, so one draw stands for all."""
        return self


class Detector(Network):
    softens_attention, gives_tensors = True, False
    labels: list[int] | None = None  # those that it can give, once its candidates have told

    def read(self, inputs: Tensor) -> Outputs:
        answers = self.model(list(inputs))  # type: ignore[arg-type]
        if not isinstance(answers, Sequence) or len(answers) != len(inputs):
            raise InputError(
                f"The detector returned a {type(answers).__name__} for a list of {len(inputs)} "
                "images; it must return a dictionary for each, as docs/detectors.md describes."
            )
        images = [output_of(answer) for answer in answers]
        if inputs.requires_grad:
            images = [replace(one, anchor=x.sum()) for one, x in zip(images, inputs, strict=True)]
        self.labels = self.labels or labels_in(images[0])
        return Outputs(images, inputs.device)

    def guard(self, clean: Outputs) -> Tensor:
        guard = CUDA_GUARD if clean.device.type == "cuda" else GUARD
        return torch.full((len(clean.images),), guard, device=clean.device)

    def discrepancy(self, output: Outputs, reference: Outputs) -> float:
        """Of the strongest candidates' log-odds, sorted, as their own order may vary."""
        errors = [0.0]
        for pair in zip(output.images, reference.images, strict=True):
            count = min(STRONGEST, *(len(image.boxes) for image in pair))
            if count:
                a, b = (image.log_odds.amax(1).topk(count).values for image in pair)
                errors.append(float((a - b).abs().nan_to_num(torch.inf).mean()) / LOG_ODDS_SPREAD)
        return max(errors)

    def rounding_share(self, reference: Outputs) -> float:
        return float(self.guard(reference)[0]) / LOG_ODDS_SPREAD

    @property
    def classes(self) -> tuple[Sequence[str] | None, Sequence[int] | None]:
        """Their names and labels, as far as they are known."""
        return getattr(self.model, "class_names", None), self.labels


def labels_in(output: DetectorOutput) -> list[int] | None:
    known = output.complete and len(output.boxes)
    return where(~output.log_odds.isneginf().all(0)).tolist() if known else None


def output_of(answer: Mapping[str, Any]) -> DetectorOutput:
    found = Objects.of(answer, "The detector returned")
    if (found.scores < 0).any() or (found.scores > 1).any():
        raise InputError("The detector's scores must be between 0 and 1; apply its sigmoid.")
    if "candidate_logits" in answer:
        boxes, log_odds = answer.get("candidate_boxes"), answer["candidate_logits"]
        if boxes is None or log_odds.ndim != 2 or boxes.shape != (len(log_odds), 4):
            raise InputError(
                "The detector's candidate_logits must be (n, classes), with candidate_boxes (n, 4)."
            )
        return DetectorOutput(found, boxes.float(), log_odds.float())
    own = F.one_hot(found.labels, 1 + max(found.labels.tolist(), default=0)).bool()
    return DetectorOutput(
        found, found.boxes, found.scores.logit(1e-7)[:, None].where(own, -torch.inf), False
    )
