"""The trainer, for a detector. The recipes attack, and then descend, the detector's own loss."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from yoao.attacks.detection import DetectionRunner, detection_settings
from yoao.core.errors import InputError
from yoao.core.objects import Objects
from yoao.core.outcome import by_input
from yoao.core.rows import where
from yoao.core.samples import Samples
from yoao.core.seeds import own_random_numbers
from yoao.data.coco import Annotations
from yoao.data.imageset import ImageSet
from yoao.data.indexed import Indexed
from yoao.models.detectors import HuggingFaceDetector, TorchvisionDetector
from yoao.tasks.detection.precision import figures_of, require_extra
from yoao.tasks.detection.task import DetectionTask
from yoao.tasks.own_loss import OwnLoss
from yoao.training.config import TrainingConfig
from yoao.training.trainer import Trainer

RECIPES = "once", "standard", "fgsm-rs", "n-fgsm", "pgd"  # The others read a class's logits.
STEPS_WATCHED, STEPS_JUDGED = 5, 20  # of the attack after each epoch, and at the end


class BatchLoss(nn.Module):
    """A detector's loss L on a batch of images that are padded to one size.

    L is the batch's, so it is the same in every row.
    """

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector, self.training = detector, detector.training
        self.sizes: list[torch.Size] = []
        self.targets: list[dict[str, Tensor]] = []

    def forward(self, padded: Tensor) -> Tensor:
        if len(padded) != len(self.sizes):  # The attack has halved the batch.
            raise InputError("Memory ran out on a batch of these images; lower batch_size.")
        images = [image[:, :h, :w] for image, (_, h, w) in zip(padded, self.sizes, strict=True)]
        with self._giving_losses(padded.device):
            losses = self.detector(images, self.targets)
        if not isinstance(losses, Mapping):
            raise InputError(
                "Given targets, the detector must return a dictionary of losses, as "
                "docs/detectors.md describes."
            )
        return torch.stack(list(losses.values())).sum().float().expand(len(images))

    @contextmanager
    def _giving_losses(self, device: torch.device) -> Iterator[None]:
        """Most detectors do so only in training mode, which an attack must keep from statistics
        and dropout. Its passes all draw the same random numbers, and so the same proposals."""
        if self.training or isinstance(self.detector, HuggingFaceDetector):
            yield
            return
        try:
            for module in self.detector.modules():
                module.training = not isinstance(module, _BatchNorm | _DropoutNd)
            with own_random_numbers(torch.initial_seed(), device):
                yield
        finally:
            for module in self.detector.modules():
                module.training = False


class DetectorTrainer(Trainer):
    figures, reader = ("map_clean", "map_attacked"), OwnLoss

    def __init__(
        self, detector: Any, scenes: ImageSet, annotations: Annotations | None,
        config: TrainingConfig, rank: int = 0, size: int = 1,
    ) -> None:  # fmt: skip
        require_extra()
        if annotations is None:
            raise InputError("Training a detector needs annotations; give a COCO file of them.")
        if config.recipe not in RECIPES:
            raise InputError(f"For a detector, choose a recipe from {', '.join(RECIPES)}.")
        if config.augment not in ("auto", "none"):
            raise InputError("A detector's images are not shifted or flipped; leave augment out.")
        if config.threat.normalize or config.threat.bounds != (0, 1):
            raise InputError("A detector takes pixels in [0, 1]; leave bounds and normalize out.")
        self.scenes, self.annotations = scenes, annotations
        self.batch_loss = BatchLoss(detector) if isinstance(detector, nn.Module) else detector
        data = Indexed(len(scenes), self._padded)
        super().__init__(self.batch_loss, data, replace(config, augment="none"), rank, size)
        self.half = False  # bfloat16 would move a box's edge by several pixels.

    @property
    def subject(self) -> nn.Module:
        return self.batch_loss.detector

    @property
    def network(self) -> nn.Module:
        ours = isinstance(self.subject, HuggingFaceDetector | TorchvisionDetector)
        return self.subject.get_submodule("network") if ours else self.subject

    @property
    def held_out_scenes(self) -> tuple[ImageSet, Annotations]:
        return self.scenes.subset(self.held_out), self.annotations.subset(self.held_out)

    def attack(
        self, scenes: ImageSet, annotations: Annotations | None, steps: int
    ) -> DetectionRunner:
        """The untargeted attack at the full budget."""
        threat = self.config.threat
        levels = scenes.levels if self.config.eps >= 1 / (scenes.levels - 1) else None
        settings = detection_settings(
            DetectionTask.name,
            None,
            threat.norm.name,
            self.config.eps,
            steps,
            {},
            levels=levels,
            seed=threat.seed,
        )
        return DetectionRunner(
            self.batch_loss.detector, scenes, annotations, settings, DetectionTask()
        )

    def measure(self, attack: bool) -> tuple[float, float]:
        """The held-out mAP, clean and attacked."""
        runner = self.attack(*self.held_out_scenes, STEPS_WATCHED if attack else 1)
        details: list[Any] = []
        runner.run(lambda outcome: details.extend(by_input(outcome.details)))
        self.known_classes = runner.network.classes
        self.annotations = self.annotations.labelled_for(*self.known_classes)
        self.classes, done = 1, figures_of(details, (), runner.annotations, 0.5)
        return done["map_clean"] or 0.0, done["map_attacked"] or 0.0

    def is_trained(self, clean: float) -> bool:
        # An untrained detector finds nothing, so any real precision tells of trained weights.
        return clean > 0.05

    def _padded(self, rows: Any) -> Samples:
        """Each row's label is its place in the data."""
        images = [self.scenes.read([row]).inputs[0] for row in rows]
        self._shapes = {row: image.shape for row, image in zip(rows, images, strict=True)}
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
        return Samples(torch.stack(padded), torch.tensor(rows))

    def _read(self, rows: list[int]) -> Samples:
        samples = super()._read(rows)
        assert samples.labels is not None
        readable = samples.labels.tolist()
        self.batch_loss.sizes = [self._shapes[row] for row in readable]
        self.batch_loss.targets = [self._target(row) for row in readable]
        return Samples(samples.inputs, torch.zeros_like(samples.labels))

    def _target(self, row: int) -> dict[str, Tensor]:
        """Without crowds, and without empty boxes, which detectors refuse."""
        annotation = self.annotations.images[row]
        annotation.check_size(self.scenes.ids[row], self._shapes[row])
        boxes = annotation.objects.boxes
        real = where(~annotation.crowd & (boxes[:, 2:] > boxes[:, :2]).all(1))
        objects: Objects = annotation.objects[real].to(self.device)
        return {"boxes": objects.boxes, "labels": objects.labels}
