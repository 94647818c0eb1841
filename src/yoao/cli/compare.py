"""`yoao compare`: several methods on the same inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich import box
from rich.table import Table
from torch import Tensor

from yoao.attacks.config import AttackConfig, find_method
from yoao.attacks.method import Method
from yoao.attacks.runner import Runner
from yoao.cli.attack import runner_for, settings_for
from yoao.cli.chunks import ChunkRun
from yoao.cli.job import Job, started
from yoao.cli.options import CompareOptions
from yoao.cli.terminal import show
from yoao.cli.values import parse_options
from yoao.core.classifier import Classifier
from yoao.core.errors import InputError
from yoao.core.goals import Goal
from yoao.report.comparison import (
    cells,
    figures,
    shared_circumstances,
    threat_text,
)
from yoao.report.pages import write_report
from yoao.store.images import save_image
from yoao.store.results import read_records
from yoao.store.run_folder import RunFolder

RECHECK_BATCH = 32
ORIGINALS_KEPT = 6  # for the report's pictures


def run_compare(options: CompareOptions) -> None:
    every = all_settings(options)
    with started(options, "compare", Job) as job:
        runners = [runner_for(job, options, settings) for settings in every]
        judges = {"saved": Classifier(job.model, every[0].normalize, torch.device("cpu"))}
        if options.transfer:
            judges["transfer"] = second_model(job, options.transfer, judges["saved"])
        # One input meets any fault before the folder is taken, and warms each method up.
        for runner in runners:
            runner.try_one()
        manifests = {
            runner.settings.name: job.manifest_of(runner) | {"command": "attack"}
            for runner in (runners if job.group.leads else ())
        }
        if not job.open(lambda: whole_manifest(job, options, manifests, judges)):
            for runner in runners:
                run = ChunkRun(job, runner, job.folder.of_method(name := runner.settings.name))
                run.complete(partial(manifests.__getitem__, name), overwrite=False)
            if job.group.leads:
                assemble(job, runners, judges)
        if job.group.leads:
            write_report(job.folder)
            print_table(job.folder)


def whole_manifest(
    job: Job, options: CompareOptions, manifests: dict[str, Any], judges: dict[str, Classifier]
) -> dict[str, Any]:
    first = next(iter(manifests.values()))
    second = {"second model": job.identify(judges["transfer"])} if options.transfer else {}
    return first | {
        "command": "compare",
        "methods": list(manifests),
        "method_settings": {name: manifest["settings"] for name, manifest in manifests.items()},
        "transfer": options.transfer,
        "identity": first["identity"] | second,
    }


def assemble(job: Job, runners: list[Runner], judges: dict[str, Classifier]) -> None:
    table: list[dict[str, Any]] = []
    notes: dict[str, None] = {}

    def all_rows() -> Iterator[dict[str, Any]]:
        for runner in runners:
            folder = job.folder.of_method(runner.settings.name)
            write_report(folder)
            yield from (rows := list(rechecked(job, folder, judges, runner.settings)))
            verdicts = {j: [None if r[j] == "" else bool(r[j]) for r in rows] for j in judges}
            own = folder.summary(), folder.manifest()["settings"], read_records(folder)
            table.append(figures(runner.settings.name, *own, verdicts))
            notes.update(dict.fromkeys(folder.summary()["notes"]))

    job.folder.write_table("results.csv", all_rows())
    job.folder.write_table("compare.csv", table)
    first = job.folder.of_method(runners[0].settings.name).summary()
    shared = {key: first[key] for key in ("count", "clean_accuracy")}
    job.folder.finish(shared | {"methods": table, "notes": list(notes)})


def print_table(folder: RunFolder) -> None:
    table = folder.summary()["methods"]
    terminal = Table(*cells(table[0]), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    terminal.caption = "Ranges are 95% intervals. F and B: forward and backward passes per image."
    for method in table:
        terminal.add_row(*("\n".join(filter(None, cell)) for cell in cells(method).values()))
    show(folder, shared_circumstances(folder.manifest()), terminal)


def all_settings(options: CompareOptions) -> list[AttackConfig]:
    """Each method's settings, under one norm and one budget."""
    names = list(dict.fromkeys(name.strip() for name in options.methods.split(",")))
    own: dict[str, dict[str, Any]] = {name: {} for name in names}
    for key, value in parse_options(options.options).items():
        method, _, option = key.rpartition(".")
        if (method := method.replace("_", "-")) not in own:
            raise InputError(f"--option {key} names none of --methods; write it as pgd.steps=40.")
        own[method][option] = value
    methods = {name: find_method(name)[1] for name in names}
    # A budget without a norm is left to be refused where it has two meanings.
    norm = options.norm or (None if options.eps else common_norm(methods))

    def resolve(name: str, eps: Any) -> AttackConfig:
        rest, known = dict(own[name]), methods[name].options
        usual = {"norm": norm, "eps": eps, "steps": options.steps}
        shared = {key: rest.pop(key, value) for key, value in usual.items()}
        if "steps" not in known:
            shared["steps"] = None
        if options.transfer and "early_stop" in known and rest.setdefault("early_stop", False):
            raise InputError(
                f"An attack that stops early understates transfer; leave {name}.early_stop out."
            )
        return settings_for(name, replace(options, **shared), rest)

    every = [resolve(name, options.eps) for name in names]
    if defaults := [s.eps for s in every if s.eps is not None and "eps" not in own[s.name]]:
        every = [resolve(name, options.eps or min(defaults)) for name in names]
    threats = {threat_text(s.norm.name, s.eps): s.name for s in every}
    if len({(s.norm.name, s.eps) for s in every}) > 1:
        found = ", ".join(f"{name} has {threat}" for threat, name in threats.items())
        raise InputError(
            f"One table holds one threat, but {found}; give --norm and --eps for all methods, "
            "or make a run for each threat."
        )
    return every


def common_norm(methods: dict[str, Method]) -> str:
    """The first that all have. Methods that need a budget choose first."""
    choosers = sorted(methods.values(), key=lambda method: not any(method.norms.values()))
    for norm in choosers[0].norms:
        if all(norm in method.norms for method in choosers):
            return norm
    found = "; ".join(f"{name}: {', '.join(method.norms)}" for name, method in methods.items())
    raise InputError(f"These methods share no norm ({found}); make a run for each norm.")


def second_model(job: Job, spec: str, first: Classifier) -> Classifier:
    second = first.alongside(job.load(spec))
    image = job.data.read(slice(1)).inputs.nan_to_num(0)
    ours, theirs = (logits_of(judge, image).shape[1] for judge in (first, second))
    if ours != theirs:
        raise InputError(f"{spec} has {theirs} classes, not {ours}; both must have the same ones.")
    return second


def logits_of(judge: Classifier, images: Tensor, seed: int = 0) -> Tensor:
    with judge.borrowed(seed):
        return judge(images.to(judge.device)).cpu()


def rechecked(
    job: Job, folder: RunFolder, judges: dict[str, Classifier], settings: AttackConfig
) -> Iterator[dict[str, Any]]:
    """The method's rows, each with whether its example, as an image file, fools each judge.

    That is empty for an input that was not attacked, or that the judge gets wrong anyway.
    """
    every, (low, high), kept = list(folder.rows()), job.data.bounds, 0
    top = job.data.levels - 1
    for start in range(0, len(every), RECHECK_BATCH):
        rows: list[dict[str, Any]] = list(every[start : start + RECHECK_BATCH])
        clean = job.data.read(slice(start, start + len(rows))).inputs.nan_to_num(0)
        saved = clean.clone()
        for place, row in enumerate(rows):
            if row["image"]:
                levels = (folder.load_image(row["image"], (low, high)) * top).round()
                saved[place] = levels * (high - low) / top + low
        labels = torch.tensor([int(row["label"] or 0) for row in rows])
        targets = (
            None if (target := settings.targets) is None else 0 * labels + torch.tensor(target)
        )
        attacked = torch.tensor([row["status"] in ("fooled", "not_fooled") for row in rows])
        for name, judge in judges.items():
            # The floor on confidence is a demand on the attacked model alone.
            goal = Goal(labels, targets, settings.confidence if name == "saved" else None)
            fooled = goal.reached(logits_of(judge, saved, settings.seed))
            counts = attacked.clone()
            if name == "transfer":
                counts &= logits_of(judge, clean, settings.seed).argmax(1) == labels
            for row, counted, success in zip(rows, counts, fooled, strict=True):
                row[name] = int(success) if counted else ""
        for row, original, was_attacked in zip(rows, clean, attacked, strict=True):
            row["image"] = row["image"] and f"methods/{settings.name}/{row['image']}"
            row["original"] = ""
            if was_attacked and kept < ORIGINALS_KEPT:
                kept += 1
                row["original"] = f"originals/{kept}.png"
                name = f"originals/{kept}"
                save_image(job.folder.path, name, original, (low, high), True, job.data.levels)
            yield {"method": settings.name, **row}
