"""A command's detector, images and annotations."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from yoao.cli.job import Job
from yoao.core.classifier import Classifier
from yoao.core.objects import Objects
from yoao.data.coco import Annotations
from yoao.data.scenes import scenes_of
from yoao.detection.aim import Aim
from yoao.detection.scene import Scene
from yoao.models.detectors import adapted
from yoao.store.answers import row_of_detections
from yoao.store.identity import model_identity


class SceneJob(Job):
    annotations: Annotations | None

    @property
    def label_file(self) -> Path | None:
        return self.options.annotations

    @property
    def annotation_digest(self) -> str | None:
        file = self.annotation_file
        return hashlib.sha256(file.expanduser().read_bytes()).hexdigest() if file else None

    def on_rows(self, rows: Sequence[int]) -> Self:
        other = super().on_rows(rows)
        other.annotations = self.annotations and self.annotations.subset(rows)
        return other

    def _read(self, path: Path, labels: Path | None, limit: int | None) -> None:
        self.model, self.annotation_file = adapted(self.model), labels
        self.data, self.annotations = scenes_of(path, labels, self.model, limit)

    def identify(self, classifier: Classifier) -> dict[str, Any]:
        """Also settles the annotations' labels, for which the detector has to be asked."""
        scene = Scene(self.model, Aim())

        def detections(image: Tensor) -> Objects:
            scene.begin(0)
            classifier.alongside(scene)(image[None])
            return scene.detections(image)

        def answer(images: Tensor) -> Tensor:
            return torch.cat([row_of_detections(detections(x), x.shape[1:]) for x in images])

        def scores(images: Tensor) -> Tensor:
            return detections(images[0]).scores.sort(descending=True).values[None]

        identity = model_identity(classifier, self.data, answer, scores)
        self.annotations = self.annotations and self.annotations.labelled_for(*scene.classes)
        return identity

    def manifest(self, classifier: Classifier, settings: dict[str, Any]) -> dict[str, Any]:
        manifest, file = super().manifest(classifier, settings), self.annotation_file
        manifest["identity"]["annotation file"] = self.annotation_digest
        return manifest | {"annotations": file and str(file)}
