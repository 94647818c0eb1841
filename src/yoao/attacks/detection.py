"""Runs an attack on a detector, an image at a time."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.build import chunk_mask
from yoao.attacks.config import AttackConfig
from yoao.attacks.custom import AttackFunction
from yoao.attacks.runner import Runner
from yoao.core.errors import InputError
from yoao.core.problem import Problem
from yoao.core.samples import Samples
from yoao.data.coco import Annotations
from yoao.data.imageset import ImageSet
from yoao.tasks.detection.detector import Detector
from yoao.tasks.detection.task import DetectionGoal, DetectionTask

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
    network: Detector

    def __init__(
        self, detector: Any, data: ImageSet, annotations: Annotations | None,
        settings: AttackConfig, task: DetectionTask, mask: Mask = None,
    ) -> None:  # fmt: skip
        if isinstance(mask, str) and (
            mask != "objects" or (task.name == "fabricate" and task.box is None)
        ):
            raise InputError(
                "The one mask with a name is 'objects', and for fabricate it needs a box."
            )
        self.annotations, self.mask = annotations, mask
        super().__init__(detector, data, None, replace(settings, task=task))
        if self.network.dtype is None:  # Without weights to go by, the images stay put.
            self.network.device = data.pixels([0]).device

    def build_problem(self, samples: Samples) -> Problem:
        chunk = super().build_problem(replace(samples, labels=None))
        assert isinstance(chunk.goal, DetectionGoal)
        if self.annotations and chunk.goal.valid(chunk.clean).all():
            name = self.data.ids[samples.start]
            self.annotations.images[samples.start].check_size(name, samples.inputs.shape)
            self.annotations = self.annotations.labelled_for(*self.network.classes)
        if not isinstance(self.mask, str):
            return chunk
        (goal,) = chunk.goal.images
        mask = inside(goal.chosen.boxes if goal.place is None else goal.place, chunk.oracle.shape)
        return chunk.within(replace(chunk.threat, mask=mask.flatten()[None]))

    def mask_of(self, samples: Samples) -> Tensor | None:
        mask = self.mask(samples.start) if callable(self.mask) else self.mask
        shape = samples.inputs.shape[1:]
        return (
            None if isinstance(mask, str) else chunk_mask(mask, shape, samples.places, self.count)
        )


def inside(boxes: Tensor, shape: torch.Size) -> Tensor:
    mask = torch.zeros(shape, dtype=torch.bool, device=boxes.device)
    for left, top, right, bottom in boxes.clamp(min=0).tolist():
        mask[:, int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = True
    return mask
