"""The detection job: an attack on an object detector, and its mean average precision."""

import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor

from yoao.attacks.config import AttackConfig
from yoao.attacks.detection import DetectionRunner, Mask
from yoao.attacks.outlasting import outlasting
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.outcome import boxes_of
from yoao.core.records import Box
from yoao.core.samples import as_tensor
from yoao.data.masks import mask_files, read_mask
from yoao.report.summary import STATUSES
from yoao.runs.chunks import ChunkRun, Done
from yoao.runs.job import Job
from yoao.runs.manifest import manifest_of
from yoao.runs.survival import sample_survival
from yoao.store.identity import tensor_digest
from yoao.store.results import as_text, columns_of, stem
from yoao.store.tensors import raw
from yoao.tasks.detection.precision import figures_of
from yoao.tasks.detection.task import DetectionTask


def run_detection(job: Job, settings: AttackConfig, task: DetectionTask, mask: Any = None) -> Done:
    """`mask` is a tensor, a list of them, "objects", or the path of an image or a folder."""
    masks, sources = masks_of(job, mask)
    runner = DetectionRunner(
        job.model, job.data, job.annotations, job.resolved(settings), task, masks
    )

    sample_survival(job, runner)

    def identity() -> dict[str, Any]:
        digests = b"".join(hashlib.sha256(content(source)).digest() for source in sources)
        own = {"mask": hashlib.sha256(digests).hexdigest()}
        each = isinstance(task.box, Tensor) and len(task.box) > 1
        return own | ({"list of boxes": tensor_digest(task.box)} if each else {})  # type: ignore[arg-type]

    def manifest() -> dict[str, Any]:
        box = task.box if task.box is None or isinstance(task.box, str) else task.box.squeeze(0)
        named = str(mask) if isinstance(mask, str | Path) else "from Python"
        return manifest_of(
            job, runner, identity, goal=task.name, threshold=task.threshold, classes=task.classes,
            box=box, targets=task.target, mask=None if mask is None else named,
        )  # fmt: skip

    def figures(diagnostics: Diagnostics, summary: dict[str, Any]) -> dict[str, Any]:
        annotations = job.annotations if job.folder else runner.annotations
        if job.folder:
            pairs = zip(job.data.ids, run.details(), strict=True)
            boxes = (box for name, pair in pairs for box in boxes_of(name, pair, job.names))
            job.folder.write_table("detections.csv", map(as_text, boxes), columns_of(Box))
        found = figures_of(run.details(), run.records(), annotations, task.threshold)
        found |= outlasting(diagnostics)
        return found | {"no_objects": summary["count"] - sum(summary[key] for key in STATUSES)}

    return (run := ChunkRun(job, job.placed(runner), figures)).complete(manifest)


def masks_of(job: Job, mask: Any) -> tuple[Mask, list[Any]]:
    """Also gives the files or tensors that the masks come from."""
    if isinstance(mask, list | tuple):
        if len(mask) != (count := len(job.data)):
            raise InputError(f"There are {len(mask)} masks for {count} images; pass one for each.")
        return mask.__getitem__, list(mask)
    if not isinstance(mask, Path):
        return mask, [] if mask is None or isinstance(mask, str) else [mask]
    if str(mask) == "objects" and not mask.exists():
        return "objects", []
    folder = (path := mask.expanduser()).is_dir()
    job.reads(files := mask_files(path, job.data.ids, stem) if folder else [path])
    return (lambda place: read_mask(files[place])) if folder else read_mask(path), files


def content(mask: Any) -> bytes | memoryview:
    if isinstance(mask, Path):
        return mask.read_bytes()
    return b"" if mask is None else raw(as_tensor(mask, "mask's entries"))
