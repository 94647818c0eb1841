"""COCO's mean average precision, from pycocotools."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any

import torch

from yoao.core.errors import InputError
from yoao.core.objects import Objects
from yoao.core.records import OBJECT_COUNTS, Record
from yoao.core.rows import where
from yoao.data.coco import Annotation, Annotations


def require_extra() -> None:
    if not all(map(find_spec, ("pycocotools", "scipy"))):
        raise InputError('Detectors need an extra; in yoao\'s folder, run pip install ".[detect]".')


def as_annotation(found: Objects, threshold: float) -> Annotation:
    """Clean detections, to stand in where there are no annotations."""
    objects = found[where(found.scores > threshold)]
    return Annotation(objects, torch.zeros(len(objects), dtype=torch.bool))


def mean_average_precision(
    truth: Sequence[Annotation], found: Sequence[Objects]
) -> tuple[float | None, float | None]:
    """Over overlaps from 0.5 to 0.95, and at 0.5. None if no image has an object."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def collection(annotations: Sequence[Annotation]) -> Any:
        entries = [e for image, own in enumerate(annotations) for e in entries_of(image, own)]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(annotations))],
            "categories": [{"id": label} for label in {e["category_id"] for e in entries}],
            "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
        }
        coco.createIndex()
        return coco

    if not any((~image.crowd).any() for image in truth):
        return None, None
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its progress.
        judge = COCOeval(
            collection(truth), collection([as_annotation(f, -1) for f in found]), "bbox"
        )
        # Objects of all sizes together, and the 100 best detections of an image.
        judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], [100]
        judge.evaluate()
        judge.accumulate()
    precision = judge.eval["precision"]  # by overlap, recall and class; −1 for an absent class
    return float(precision[precision >= 0].mean()), float(precision[0][precision[0] >= 0].mean())


def entries_of(image: int, annotation: Annotation) -> list[dict[str, Any]]:
    columns = (values.tolist() for values in (*vars(annotation.objects).values(), annotation.crowd))
    return [
        {
            "image_id": image, "category_id": label, "score": score, "iscrowd": int(crowd),
            "bbox": [left, top, right - left, bottom - top],
            "area": abs((right - left) * (bottom - top)),
        }
        for (left, top, right, bottom), label, score, crowd in zip(*columns, strict=True)
    ]  # fmt: skip


def figures_of(
    details: Iterable[Any], records: Iterable[Record], annotations: Annotations | None,
    threshold: float,
) -> dict[str, Any]:  # fmt: skip
    """From each image's detections and counts. An invalid image has none, and is left out."""
    pairs = {
        place: [Objects.of(found, "") for found in pair]
        for place, pair in enumerate(details)
        if pair
    }
    truth = [
        annotations.images[place] if annotations else as_annotation(clean, threshold)
        for place, (clean, _) in pairs.items()
    ]
    figures: dict[str, Any] = dict.fromkeys(OBJECT_COUNTS, 0)
    for record in records:
        figures = {name: total + (getattr(record, name) or 0) for name, total in figures.items()}
    for side, stage in enumerate(("clean", "attacked")):
        precisions = mean_average_precision(truth, [pair[side] for pair in pairs.values()])
        figures[f"map_{stage}"], figures[f"map50_{stage}"] = precisions
    return figures
