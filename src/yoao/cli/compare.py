"""`yoao compare`: several methods on the same inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich import box
from rich.table import Table
from torch import Tensor

from yoao.cli.job import Job, settings_for
from yoao.cli.options import CompareOptions
from yoao.cli.terminal import show
from yoao.cli.values import parse_options
from yoao.core.classifier import Classifier
from yoao.core.goals import Goal
from yoao.errors import InputError
from yoao.report.comparison import cells, figures, shared_circumstances, write_comparison
from yoao.runner import Runner
from yoao.settings import Settings, find_method
from yoao.store.run_folder import RunFolder

RECHECK_BATCH = 32
ORIGINALS_KEPT = 6  # for the report's pictures


def run_compare(options: CompareOptions) -> None:
    every = all_settings(options)
    job = Job(options)
    judges = {"saved": Classifier(job.model, every[0].normalize, torch.device("cpu"))}
    if options.transfer:
        judges["transfer"] = second_model(job, options.transfer, judges["saved"], every[0])
    # One input meets any fault before the folder is taken, and warms each method up.
    for settings in every:
        first = replace(job.data, ids=job.data.ids[:1])
        trial = replace(settings, targets=job.target, cache=None)
        Runner(job.model, first, None, trial).run(lambda samples, result: None)

    def start(folder: RunFolder, manifest: dict[str, Any]) -> None:
        if manifest["settings"]["method"] == every[0].name:
            names = [settings.name for settings in every]
            ours = {"command": "compare", "methods": names, "transfer": options.transfer}
            job.folder.start(manifest | ours, options.overwrite)
        folder.start(manifest, overwrite=False)

    table = []
    notes: dict[str, None] = {}
    for settings in every:
        folder = job.folder.of_method(settings.name)
        job.run(settings, folder, partial(start, folder))
        rows = list(rechecked(job, folder, judges, settings))
        job.folder.append_rows(rows)
        table.append(figures(settings.name, folder, rows))
        notes |= dict.fromkeys(folder.summary()["notes"])
    job.folder.write_table("compare.csv", table)
    shared = {key: folder.summary()[key] for key in ("count", "clean_accuracy")}
    job.folder.write_summary(shared | {"methods": table, "notes": list(notes)})
    write_comparison(job.folder)

    terminal = Table(*cells(table[0]), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    terminal.caption = "Ranges are 95% intervals. F and B: forward and backward passes per image."
    for method in table:
        terminal.add_row(*("\n".join(filter(None, cell)) for cell in cells(method).values()))
    show(job.folder, shared_circumstances(job.folder.manifest()), terminal)


def all_settings(options: CompareOptions) -> list[Settings]:
    names = list(dict.fromkeys(name.strip() for name in options.methods.split(",")))
    own: dict[str, dict[str, Any]] = {name: {} for name in names}
    for key, value in parse_options(options.options).items():
        method, _, option = key.rpartition(".")
        if (method := method.replace("_", "-")) not in own:
            raise InputError(f"--option {key} names none of --methods; write it as pgd.steps=40.")
        own[method][option] = value

    def resolve(name: str) -> Settings:
        shared = {
            key: own[name].pop(key, getattr(options, key)) for key in ("norm", "eps", "steps")
        }
        if "steps" not in find_method(name)[1].options:
            shared["steps"] = None
        return settings_for(name, replace(options, **shared), own[name])

    return [resolve(name) for name in names]


def second_model(job: Job, spec: str, first: Classifier, settings: Settings) -> Classifier:
    model = job.load(spec)
    normalize = None if hasattr(model, "normalization") else settings.normalize
    second = Classifier(model, normalize, torch.device("cpu"))
    image = job.data.read(slice(1)).inputs.nan_to_num(0)
    ours, theirs = (logits_of(judge, image, settings).shape[1] for judge in (first, second))
    if ours != theirs:
        raise InputError(f"{spec} has {theirs} classes, not {ours}; both must have the same ones.")
    return second


def logits_of(judge: Classifier, images: Tensor, settings: Settings) -> Tensor:
    with judge.borrowed(settings.seed):
        return judge(images.to(judge.device)).cpu()


def rechecked(
    job: Job, folder: RunFolder, judges: dict[str, Classifier], settings: Settings
) -> Iterator[dict[str, Any]]:
    """The method's rows, each with whether its example, as an 8-bit file, fools each judge.

    That is empty for an input that was not attacked, or that the judge gets wrong anyway.
    """
    every, (low, high), kept = list(folder.rows()), job.data.bounds, 0
    for start in range(0, len(every), RECHECK_BATCH):
        rows: list[dict[str, Any]] = list(every[start : start + RECHECK_BATCH])
        clean = job.data.read(slice(start, start + len(rows))).inputs.nan_to_num(0)
        saved = clean.clone()
        for place, row in enumerate(rows):
            if row["image"]:
                levels = (folder.load_image(row["image"], (low, high)) * 255).round()
                saved[place] = levels * (high - low) / 255 + low
        labels = torch.tensor([int(row["label"] or 0) for row in rows])
        targets = None if job.target is None else torch.full_like(labels, job.target)
        attacked = torch.tensor([row["status"] in ("fooled", "not_fooled") for row in rows])
        for name, judge in judges.items():
            # The floor on confidence is a demand on the attacked model alone.
            goal = Goal(labels, targets, settings.confidence if name == "saved" else None)
            fooled = goal.reached(logits_of(judge, saved, settings))
            counts = attacked.clone()
            if name == "transfer":
                counts &= logits_of(judge, clean, settings).argmax(1) == labels
            for row, counted, success in zip(rows, counts, fooled, strict=True):
                row[name] = int(success) if counted else ""
        for row, original, was_attacked in zip(rows, clean, attacked, strict=True):
            row["image"] = row["image"] and f"methods/{settings.name}/{row['image']}"
            row["original"] = ""
            if was_attacked and kept < ORIGINALS_KEPT:
                kept += 1
                row["original"] = f"originals/{kept}.png"
                if not (job.folder.path / row["original"]).exists():
                    job.folder.save_image(f"originals/{kept}", original, (low, high), png=True)
            yield {"method": settings.name, **row}
