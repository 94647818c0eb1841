"""Runs an attack on a detector, an image at a time."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from yoao.attacks.build import chunk_mask
from yoao.attacks.config import AttackConfig
from yoao.attacks.custom import AttackFunction
from yoao.attacks.runner import Runner
from yoao.core.errors import InputError
from yoao.core.objects import Objects, overlaps
from yoao.core.oracle import Oracle
from yoao.core.outcome import Outcome
from yoao.core.problem import Problem
from yoao.core.records import SceneRecord
from yoao.core.rows import where
from yoao.core.samples import Samples
from yoao.core.threat import Threat
from yoao.data.coco import Annotations
from yoao.data.imageset import ImageSet
from yoao.detection.aim import Aim
from yoao.detection.goals import NEAR, SceneGoal
from yoao.detection.scene import Scene

# One mask for all images, "objects" for the chosen objects' boxes, or each image's by its place.
Mask = Tensor | str | Callable[[int], Any] | None


def detection_settings(
    goal: str, method: str | AttackFunction | None, norm: str | None, eps: float | str | None,
    steps: int | None, options: dict[str, Any], **others: Any,
) -> AttackConfig:  # fmt: skip
    usual = "once" if eps is None else "anneal"
    settings = AttackConfig.resolve(method or usual, norm, eps, steps, options, **others)
    # Mean average precision goes on falling after the objects are lost.
    if goal == "untargeted" and "early_stop" in settings.options and "early_stop" not in options:
        return replace(settings, options=settings.options | {"early_stop": False})
    return settings


class DetectionRunner(Runner):
    def __init__(
        self, detector: Any, data: ImageSet, annotations: Annotations | None,
        settings: AttackConfig, aim: Aim, mask: Mask = None,
    ) -> None:  # fmt: skip
        if isinstance(mask, str) and (
            mask != "objects" or (aim.goal == "fabricate" and aim.box is None)
        ):
            raise InputError(
                "The one mask with a name is 'objects', and for fabricate it needs a box."
            )
        self.scene, self.annotations, self.mask = Scene(detector, aim), annotations, mask
        # A function hides its modules, and the classifier looks for them only behind a function.
        is_module = isinstance(detector, nn.Module)
        super().__init__(self.scene if is_module else self.scene.forward, data, None, settings)
        if self.classifier.dtype is None:  # Without weights to go by, the images stay put.
            self.classifier.device = data.pixels([0]).device

    def solve(self, samples: Samples) -> Outcome:
        self.scene.begin(samples.start)
        outcome = super().solve(samples)
        status = outcome.result.status[0].replace("already_wrong", "no_objects")
        cells: dict[str, Any] = dict.fromkeys(
            ("label", "predicted", "clean_confidence", "confidence")
        )
        if status != "invalid":
            assert self.scene.goal
            before, after = map(
                self.scene.detections, (samples.inputs[0], outcome.result.adversarial[0])
            )
            outcome.details = [before.as_lists(), after.as_lists()]
            cells |= compared(self.scene.goal, after.to(self.classifier.device))
        cells |= {"status": status, "clean_class": cells["label"]}
        columns = {name: [cell] for name, cell in cells.items()}
        # All attacked images count towards the precision, so all are saved.
        return replace(outcome, columns=columns, kind=SceneRecord, saves=("fooled", "not_fooled"))

    def build_problem(self, samples: Samples) -> Problem:
        chunk = super().build_problem(replace(samples, labels=torch.zeros(1, dtype=torch.long)))
        if self.annotations and chunk.clean.isfinite().all():
            self.annotations.images[samples.start].check_size(
                self.data.ids[samples.start], samples.inputs.shape
            )
            self.annotations = self.annotations.labelled_for(*self.scene.classes)
        if not isinstance(self.mask, str):
            return chunk
        goal = self.scene.goal
        assert goal
        mask = inside(goal.chosen.boxes if goal.place is None else goal.place, chunk.oracle.shape)
        return chunk.within(replace(chunk.threat, mask=mask.flatten()[None]))

    def mask_of(self, samples: Samples) -> Tensor | None:
        mask = self.mask(samples.start) if callable(self.mask) else self.mask
        shape = samples.inputs.shape[1:]
        return (
            None if isinstance(mask, str) else chunk_mask(mask, shape, samples.places, self.count)
        )

    def set_up(self, oracle: Oracle, head: Threat) -> None:
        """No tuned view: frozen batch norm leaves it little to fold, and bfloat16 moves boxes."""
        oracle.softens_attention = True


def inside(boxes: Tensor, shape: torch.Size) -> Tensor:
    mask = torch.zeros(shape, dtype=torch.bool, device=boxes.device)
    for left, top, right, bottom in boxes.clamp(min=0).tolist():
        mask[:, int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = True
    return mask


def compared(goal: SceneGoal, after: Objects) -> dict[str, Any]:
    """The counts, and what became of the most confident of the chosen objects."""
    after = after[where(after.scores > goal.threshold)]
    cells: dict[str, Any] = {
        "objects": len(goal.chosen),
        "objects_left": int(goal.remaining(after).sum()),
        "clean_detections": len(goal.chosen) + len(goal.spared),
        "detections": len(after),
    }
    if len(goal.chosen):
        first = goal.chosen[goal.chosen.scores.argmax()[None]]
        cells |= {"label": int(first.labels), "clean_confidence": float(first.scores)}
        if len(after) and (overlap := overlaps(first.boxes, after.boxes)[0]).max() > NEAR:
            heir = after[overlap.argmax()]
            cells |= {"predicted": int(heir.labels), "confidence": float(heir.scores)}
    return cells
