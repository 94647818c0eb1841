"""A detector under a goal, as a model with two classes: 0 until the goal is reached, then 1.

That is all that the attacks, the oracle and the verifier need.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoao.core.bypass import with_gradient_of
from yoao.core.errors import InputError
from yoao.core.objects import Objects
from yoao.core.rows import where
from yoao.detection.aim import Aim
from yoao.detection.goals import SURE, SceneGoal, Sight

# How far past the threshold a score must be, in log-odds, for other rounding not to undo it.
# TensorFloat-32, which CUDA convolutions use by default, keeps only ten bits.
GUARD, CUDA_GUARD = 1e-3, 2e-2


class Scene(nn.Module):
    """After `begin`, the first image that it is shown is the clean one, and sets the goal."""

    def __init__(self, detector: Any, aim: Aim) -> None:
        super().__init__()
        self.detector, self.aim = detector, aim
        self.labels: list[int] | None = None  # those that the detector can give, if it tells
        self.training = getattr(detector, "training", False)
        self.takes_exact_pixels = getattr(detector, "takes_exact_pixels", False)
        self.begin(0)

    def begin(self, place: int) -> None:
        self.place = place
        self.goal: SceneGoal | None = None
        # The last success and the last failure, one of which an attack returns.
        self._seen: dict[bool | None, tuple[Tensor, Objects]] = {}

    def forward(self, images: Tensor) -> Tensor:
        sights = look(self.detector, images, self.aim.goal in ("mislabel", "fabricate"))
        margins = torch.stack([self._margin(*pair) for pair in zip(images, sights, strict=True)])
        return torch.stack([margins, -margins], 1) / 2

    @property
    def classes(self) -> tuple[Sequence[str] | None, Sequence[int] | None]:
        """Their names and labels, as far as they are known."""
        return getattr(self.detector, "class_names", None), self.labels

    def detections(self, image: Tensor) -> Objects:
        """The detector's answer to the very pass that was judged, if that is still known."""
        for seen, found in self._seen.values():
            if torch.equal(seen, image.to(seen)):
                return found
        like = self._seen[None][0]
        return look(self.detector, image[None].to(like))[0].found.to("cpu")

    def _margin(self, image: Tensor, sight: Sight) -> Tensor:
        answer = image.detach(), sight.found.to("cpu")
        if self.goal is None:
            if sight.complete and len(sight.boxes):
                self.labels = where(~sight.log_odds.isneginf().all(0)).tolist()
                self.aim.check_classes(self.labels)
            self.goal = self.aim.goal_in(sight.found.to(image.device), self.place)
            self._seen[None] = answer
        margin = self.goal.margin(sight) + (CUDA_GUARD if image.is_cuda else GUARD)
        if self.goal.is_moot or not len(sight.boxes):
            # Nothing is left to push on, and a missing gradient would be taken for a fault.
            margin = with_gradient_of(
                margin.clamp(max=-SURE if self.goal.is_moot else SURE), image.sum()
            )
        if not image.requires_grad:
            self._seen[bool(margin < 0)] = answer
        return margin.where(
            sight.found.scores.isfinite().all() & ~sight.log_odds.isnan().any(), torch.nan
        )


def look(detector: Any, images: Tensor, need_candidates: bool = False) -> list[Sight]:
    answers = detector(list(images))
    if not isinstance(answers, Sequence) or len(answers) != len(images):
        raise InputError(
            f"The detector returned a {type(answers).__name__} for a list of {len(images)} images; "
            "it must return a dictionary for each, as docs/detectors.md describes."
        )
    return [sight_of(answer, need_candidates) for answer in answers]


def sight_of(answer: Mapping[str, Tensor], need_candidates: bool) -> Sight:
    found = Objects.of(answer, "The detector returned")
    if (found.scores < 0).any() or (found.scores > 1).any():
        raise InputError("The detector's scores must be between 0 and 1; apply its sigmoid.")
    if "candidate_logits" in answer:
        boxes, log_odds = answer.get("candidate_boxes"), answer["candidate_logits"]
        if boxes is None or log_odds.ndim != 2 or boxes.shape != (len(log_odds), 4):
            raise InputError(
                "The detector's candidate_logits must be (n, classes), with candidate_boxes (n, 4)."
            )
        return Sight(found, boxes.float(), log_odds.float())
    if need_candidates:
        raise InputError(
            "This goal needs the scores of classes that are not detected; have the detector return "
            "candidate_boxes and candidate_logits too, as docs/detectors.md describes."
        )
    own = F.one_hot(found.labels, 1 + max(found.labels.tolist(), default=0)).bool()
    return Sight(
        found, found.boxes, found.scores.logit(1e-7)[:, None].where(own, -torch.inf), False
    )
