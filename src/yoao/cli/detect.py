"""`yoao detect`: an attack on an object detector, from files to a run folder."""

import hashlib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yoao.cli import values
from yoao.cli.chunks import ChunkRun
from yoao.cli.job import started
from yoao.cli.options import DetectOptions
from yoao.cli.scene_job import SceneJob
from yoao.cli.terminal import figure_table, show
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.outcome import boxes_of
from yoao.core.records import Box
from yoao.data.folders import find_images
from yoao.detection.aim import Aim
from yoao.detection.precision import figures_of, require_extra
from yoao.detection.runner import DetectionRunner, Mask, detection_settings
from yoao.report.detection import (
    detection_circumstances,
    detection_headline,
)
from yoao.report.pages import write_report
from yoao.report.summary import STATUSES
from yoao.store.results import as_text, columns_of, read_records, stem
from yoao.store.run_folder import RunFolder


def run_detect(options: DetectOptions) -> None:
    require_extra()
    settings = detection_settings(
        options.goal, options.method, options.norm, options.eps, options.steps,
        values.parse_options(options.options), levels="auto", seed=options.seed,
    )  # fmt: skip
    box: Any = options.box
    box = box if box in (None, "top") else values.numbers(box, "--box", "top or 40,60,200,310")
    classes = options.classes and [name for part in options.classes for name in part.split(",")]
    with started(options, "detect", SceneJob) as job:
        aim = Aim.resolve(
            options.goal, options.threshold, classes or None, options.targets, box, job.names,
            len(job.data),
        )  # fmt: skip
        mask, files = masks(options.mask, job)
        job.reads(files)
        settings = job.on_grid(settings)
        runner = DetectionRunner(job.model, job.data, job.annotations, settings, aim, mask)
        detect_into(job.folder, job, runner, options.overwrite, files)
        if job.group.leads:
            print_detection(job.folder, job.folder)


def masks(path: Path | None, job: SceneJob) -> tuple[Mask, list[Path]]:
    """Also gives the files that the masks come from."""
    if path is None or (str(path) == "objects" and not path.exists()):
        return None if path is None else "objects", []
    if not (path := path.expanduser()).is_dir():
        return values.read_mask(path), [path]

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", stem(name))

    known = {key(name): path / name for name in find_images(path)}
    if missing := [name for name in job.data.ids if key(name) not in known]:
        raise InputError(f"{path} has no mask for {missing[0]}; give each mask its image's name.")
    files = [known[key(name)] for name in job.data.ids]
    return lambda place: values.read_mask(files[place]), files


def detect_into(
    folder: RunFolder,
    job: SceneJob,
    runner: DetectionRunner,
    overwrite: bool,
    mask_files: list[Path],
) -> None:
    aim, run = runner.scene.aim, ChunkRun(job, runner, folder)

    def manifest() -> dict[str, Any]:
        box = aim.box if aim.box is None or isinstance(aim.box, str) else aim.box[0].tolist()
        own = job.manifest_of(
            runner, goal=aim.goal, threshold=aim.threshold, classes=aim.classes, box=box,
            targets=aim.target,
        )  # fmt: skip
        digests = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in mask_files)
        own["identity"]["mask"] = hashlib.sha256(digests).hexdigest()
        return own | {"command": "detect"}

    def details() -> Iterator[Any]:
        return (folder.piece(start)["details"] for start in run.starts)

    def figures(diagnostics: Diagnostics, summary: dict[str, Any]) -> dict[str, Any]:
        pairs = zip(job.data.ids, details(), strict=True)
        boxes = (box for name, pair in pairs for box in boxes_of(name, pair, job.names))
        folder.write_table("detections.csv", map(as_text, boxes), columns_of(Box))
        found = figures_of(details(), read_records(folder), job.annotations, aim.threshold)
        return found | {"no_objects": summary["count"] - sum(summary[key] for key in STATUSES)}

    run.complete(manifest, overwrite, figures)
    if job.group.leads:
        write_report(folder)


def print_detection(run: RunFolder, whole: RunFolder) -> None:
    """`whole` is the run that `run` is, or is part of."""
    manifest = run.manifest()
    table = figure_table(detection_headline(run.summary(), manifest))
    show(whole, detection_circumstances(manifest), table)
