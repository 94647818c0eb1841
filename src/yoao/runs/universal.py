"""The universal job: one perturbation, fitted and then scored like any attack's examples."""

import io
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yoao.attacks.detection import DetectionRunner
from yoao.attacks.runner import Runner
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.figures import share
from yoao.core.norms import NORMS
from yoao.core.outcome import Outcome
from yoao.core.progress import progress_bar
from yoao.core.records import Record, SceneRecord
from yoao.core.samples import as_tensor
from yoao.data.arrays import read_npy
from yoao.data.imageset import ImageSet
from yoao.data.outputs import CHECKPOINT, PERTURBATION
from yoao.data.overlap import apart
from yoao.data.pictures import SUFFIXES
from yoao.data.splits import for_training
from yoao.runs.chunks import ChunkRun, Done
from yoao.runs.job import Job
from yoao.runs.manifest import manifest_of
from yoao.runs.patch import checked_patch, read_patch
from yoao.store.files import write_whole
from yoao.store.identity import tensor_digest
from yoao.store.run_folder import RunFolder
from yoao.store.tensors import read_tensors, write_tensors
from yoao.tasks.detection.task import DetectionTask
from yoao.training.patch import DetectorPatchFitter, PatchFitter, pasting
from yoao.training.universal import Fitter, UniversalConfig, applying, split

STEPS_BETWEEN_CHECKPOINTS = 100  # a few seconds' work on a small network, and a minute's on a large
LARGEST = np.finfo(np.float32).max
Tally = tuple[int, int]  # how many were fooled, and of how many


def saved_one(given: Any, patch: float | None, bounds: tuple[float, float] | None) -> Tensor | None:
    """A perturbation or a patch that is to be scored: a tensor, or a run's file."""
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        given = as_tensor(given, "perturbation").cpu()
    elif (path := Path(given)).suffix.lower() not in SUFFIXES:
        given = read_perturbation(path)
    elif patch is None:
        raise InputError(
            f"{path} is an image, which can only be a patch; give its share of the area as patch, "
            f"such as 0.1, or name a run's {PERTURBATION}."
        )
    else:
        given = read_patch(path, bounds)
    return given if patch is None else checked_patch(given, bounds)


def budget_of(
    given: Tensor | None, norm: str, eps: Any, *fitting: Any, patch: float | None = None
) -> Any:
    """`eps`, or the size of a `given` perturbation, which takes no options for `fitting`."""
    if given is None:
        return eps
    if any(option is not None for option in (eps, *fitting)):
        raise InputError("A saved perturbation is not fitted; leave out --eps, --test, --epochs.")
    if patch is not None:
        return None
    return float(NORMS.get(norm.lower(), NORMS["linf"]).size(given.flatten()))


def run_universal(
    job: Job, config: UniversalConfig, test: Job | None, given: Tensor | None, source: str = ""
) -> Done:
    """A `given` perturbation, which came from `source`, is only scored."""
    settings, folder = job.resolved(config.settings), job.folder
    if isinstance(job.data, ImageSet):
        settings = replace(settings, stored_levels=job.data.levels)
    everything = list(range(job.indexed.count))
    job, rows, scored = separated(job, test) if given is None else (job, everything, job)
    task, patch = settings.task, config.patch
    kind = DetectorPatchFitter if job.config.detects else PatchFitter if patch else Fitter
    fitter = kind(
        job.model, job.indexed, rows, replace(config, settings=settings), job.input_device
    )
    v = torch.zeros_like(fitter.finished(fitter.v)) if given is None else given

    def adding(perturbation: Tensor) -> Runner:
        """The fooling rate is of changed predictions, whatever the labels say."""
        data = scored.data
        own = pasting(settings, perturbation, patch) if patch else applying(settings, perturbation)
        if isinstance(task, DetectionTask):
            return job.placed(DetectionRunner(job.model, data, None, own, task))
        if isinstance(data, ImageSet):
            data = replace(data, labels=None)
        else:
            data = scored.indexed.inputs(range(scored.indexed.count))
        return job.placed(Runner(job.model, data, None, own))

    def identity() -> dict[str, Any]:
        return {"fitting data": job.data_digest, "perturbation": tensor_digest(v)}

    def manifest() -> dict[str, Any]:
        fitting = {"epochs": config.epochs} if given is None else {"from": source}
        method = settings.name if given is None or patch else "universal"
        own: dict[str, Any] = {"patch": patch} if patch else {}
        if isinstance(task, DetectionTask):
            own |= {"goal": task.name, "threshold": task.threshold, "classes": task.classes}
        return manifest_of(
            scored, runner, identity, eps=settings.eps, options=fitting, method=method, **own
        )

    def prepare() -> None:
        if folder and given is None and folder.resumed and (folder.path / PERTURBATION).exists():
            v.copy_(read_perturbation(folder.path / PERTURBATION, pictures=False))
            return
        if given is None:
            v.copy_(fit(fitter, folder, job.progress))
        elif folder:
            runner.try_one()
        if folder:
            folder.begin()
            np.save(array := io.BytesIO(), v.numpy())
            write_whole(folder.path / PERTURBATION, array.getvalue())
            (folder.path / CHECKPOINT).unlink(missing_ok=True)

    def noise_tally() -> Tally:
        """With the same seeds, so that a patch of noise lies just where the fitted one did."""
        records: list[Record] = []

        def receive(outcome: Outcome) -> None:
            records.extend(outcome.records(scored.ids_at(outcome.samples.places), ()))

        adding(fitter.noise(v)).run(receive)
        return tally_of(records)

    def figures(diagnostics: Diagnostics, summary: dict[str, Any]) -> dict[str, Any]:
        labels = getattr(scored.data, "labels", None) if scored.labels is None else scored.labels

        def accuracy(column: str) -> float | None:
            if not isinstance(labels, Tensor):
                return None
            pairs = zip(run.records(), labels.tolist(), strict=True)
            return sum(getattr(record, column) == label for record, label in pairs) / len(labels)

        # Inputs that are in the target class already are simply not counted.
        told = replace(diagnostics, counts=diagnostics.counts | {"is target": 0}).warnings()
        fooled, count = tally_of(run.records())
        return {
            "notes": list(dict.fromkeys([*fitter.network.notes, *told])),
            "fooling_rate": share(fooled, count),
            "noise_rate": share(*noise_tally()),
            "clean_accuracy": accuracy("clean_class"),
            "perturbed_accuracy": accuracy("predicted"),
            "fitted_on": len(rows) if given is None else None,
        } | ({"objects": count, "vanished": fooled} if job.config.detects else {})

    runner = adding(v)
    done = (run := ChunkRun(scored, runner, figures)).complete(manifest, prepare)
    if done.held:
        done.held = replace(
            done.held, perturbation=v.to(job.data.device if isinstance(job.data, Tensor) else "cpu")
        )
    return done


def tally_of(records: Iterable[Record]) -> Tally:
    """Of the images, or for a detector of their chosen objects."""
    fooled = count = 0
    for record in records:
        if isinstance(record, SceneRecord):
            count += record.objects or 0
            fooled += (record.objects or 0) - (record.objects_left or 0)
        else:
            count, fooled = count + record.attacked, fooled + (record.status == "fooled")
    return fooled, count


def separated(job: Job, test: Job | None) -> tuple[Job, list[int], Job]:
    """The job and its rows to fit on, and the job to score on."""
    if isinstance(job.data, ImageSet):
        data, own = for_training(job.data)
        job, test = job.with_data(data), test or (job.with_data(own) if own else None)
    if test:
        both = (
            part.data if isinstance(part.data, ImageSet) else part.indexed for part in (job, test)
        )
        return job, apart(*both), test
    rows, held_out = split(job.indexed.count, job.config.seed)
    return job, rows, job.on_rows(held_out)


def fit(fitter: Fitter, folder: RunFolder | None, progress: bool | None) -> Tensor:
    if folder and folder.resumed and (folder.path / CHECKPOINT).exists():
        fitter.restore(read_tensors(folder.path / CHECKPOINT)[0])
    with progress_bar("Fitting", fitter.steps, progress, fitter.done) as advance:

        def progressed(count: int) -> None:
            advance(count)
            if folder and not fitter.done % STEPS_BETWEEN_CHECKPOINTS:
                folder.begin()
                write_tensors(folder.path / CHECKPOINT, fitter.state())

        return fitter.fit(progressed)


def read_perturbation(path: Path, pictures: bool = True) -> Tensor:
    array = read_npy(path.expanduser())
    shaped = isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size
    if not shaped or (pictures and array.ndim != 3) or not (np.abs(array) <= LARGEST).all():
        raise InputError(f"{path} is not a perturbation; name a run's {PERTURBATION}.")
    return torch.tensor(np.array(array, np.float32 if pictures else None))
