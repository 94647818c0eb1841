"""Runs an attack on a detector, in batches where the images are all of one size."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.build import chunk_mask
from yoao.attacks.config import AttackConfig
from yoao.attacks.custom import AttackFunction
from yoao.attacks.runner import Runner
from yoao.core.errors import InputError
from yoao.core.fitting import fitted
from yoao.core.oracle import Cost, Oracle
from yoao.core.problem import Problem
from yoao.core.samples import Samples
from yoao.core.threat import Threat
from yoao.data.coco import Annotations
from yoao.data.imageset import ImageSet
from yoao.tasks.detection.detector import Detector
from yoao.tasks.detection.task import DetectionGoal, DetectionTask

# One mask for all images, "objects" for the chosen objects' boxes, or each image's by its place.
Mask = Tensor | str | Callable[[int], Any] | None
MOST_ROWS = 64  # in a chunk, as each image keeps all its candidates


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
        self._tuned: Oracle | None = None
        shapes = (data.pixels([row]).shape[1:] for row in range(len(data)))
        first = next(shapes)
        if first == tuple(data.shape) and all(shape == first for shape in shapes):
            self.own_sizes, self.fixed_chunk_size = False, None

    def chunk_size(self, entries: int) -> int:
        return self.fixed_chunk_size or min(super().chunk_size(entries), MOST_ROWS)

    def fitted(self, oracle: Oracle, x: Tensor, head: Threat) -> Oracle:
        """Once, on the first image. Until then, only a batch of one is safe."""
        settings = self.settings
        if self._tuned is None:
            image = self.data.read([0]).inputs.to(x).nan_to_num(0, 0, 0)
            first = Oracle(self.network, image.shape[1:], settings.batch_size or 1)
            first.cost = Cost.zero(1, x.device)
            half = settings.precision == "auto" and x.is_cuda  # On a CPU it slows DETR by half.
            self._tuned = fitted(
                first.using(substitute=self.substitute), image.flatten(1), len(self.data),
                settings.method.gradients, half, not settings.batch_size,
            )  # fmt: skip
        return oracle.using(self._tuned.batch_size, view=self._tuned.source.view)

    def build_problem(self, samples: Samples) -> Problem:
        chunk = super().build_problem(replace(samples, labels=None))
        assert isinstance(chunk.goal, DetectionGoal)
        if self.annotations and any(valid := chunk.goal.valid(chunk.clean).tolist()):
            for place in compress(range(samples.start, samples.places.stop), valid):
                name = self.data.ids[place]
                self.annotations.images[place].check_size(name, samples.inputs.shape)
            self.annotations = self.annotations.labelled_for(*self.network.classes)
        if not isinstance(self.mask, str):
            return chunk
        boxes = (
            goal.chosen.boxes if goal.place is None else goal.place for goal in chunk.goal.images
        )
        mask = torch.stack([inside(own, chunk.oracle.shape) for own in boxes])
        return chunk.within(replace(chunk.threat, mask=mask.flatten(1)))

    def mask_of(self, samples: Samples) -> Tensor | None:
        mask, shape, places = self.mask, samples.inputs.shape[1:], samples.places
        if not callable(mask):
            return None if isinstance(mask, str) else chunk_mask(mask, shape, places, self.count)
        each = (
            chunk_mask(mask(place), shape, slice(place, place + 1), self.count)
            for place in range(places.start, places.stop)
        )
        everything = torch.ones(1, shape.numel(), dtype=torch.bool)
        return torch.cat([everything if own is None else own.cpu() for own in each])


def inside(boxes: Tensor, shape: torch.Size) -> Tensor:
    mask = torch.zeros(shape, dtype=torch.bool, device=boxes.device)
    for left, top, right, bottom in boxes.clamp(min=0).tolist():
        mask[:, int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = True
    return mask
