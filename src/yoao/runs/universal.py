"""The universal job: one perturbation, fitted and then scored like any attack's examples."""

import io
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yoao.attacks.runner import Runner
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.figures import share
from yoao.core.norms import NORMS
from yoao.core.progress import progress_bar
from yoao.data.arrays import read_npy
from yoao.data.imageset import ImageSet
from yoao.data.outputs import CHECKPOINT, PERTURBATION
from yoao.data.overlap import apart
from yoao.data.splits import for_training
from yoao.runs.chunks import ChunkRun, Done
from yoao.runs.job import Job
from yoao.runs.manifest import manifest_of
from yoao.store.files import write_whole
from yoao.store.identity import tensor_digest
from yoao.store.run_folder import RunFolder
from yoao.store.tensors import read_tensors, write_tensors
from yoao.training.universal import Fitter, UniversalConfig, applying, split

STEPS_BETWEEN_CHECKPOINTS = 100  # a few seconds' work on a small network, and a minute's on a large
LARGEST = np.finfo(np.float32).max


def budget_of(given: Tensor | None, norm: str, eps: Any, *fitting: Any) -> Any:
    """`eps`, or the size of a `given` perturbation, which takes no options for `fitting`."""
    if given is None:
        return eps
    if any(option is not None for option in (eps, *fitting)):
        raise InputError("A saved perturbation is not fitted; leave out --eps, --test, --epochs.")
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
    fitter = Fitter(
        job.model, job.indexed, rows, replace(config, settings=settings), job.input_device
    )
    v = (
        torch.zeros_like(fitter.v, device="cpu").view(fitter.oracle.shape)
        if given is None
        else given
    )

    def adding(perturbation: Tensor) -> Runner:
        """The fooling rate is of changed predictions, whatever the labels say."""
        data = scored.data
        if isinstance(data, ImageSet):
            data = replace(data, labels=None)
        else:
            data = scored.indexed.inputs(range(scored.indexed.count))
        return job.placed(Runner(job.model, data, None, applying(settings, perturbation)))

    def identity() -> dict[str, Any]:
        return {"fitting data": job.data_digest, "perturbation": tensor_digest(v)}

    def manifest() -> dict[str, Any]:
        fitting = {"epochs": config.epochs} if given is None else {"from": source}
        method = settings.name if given is None else "universal"
        return manifest_of(
            scored, runner, identity, eps=settings.eps, options=fitting, method=method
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

    def noise_rate() -> float | None:
        by_noise = Counter[str]()
        adding(fitter.noise()).run(lambda outcome: by_noise.update(outcome.result.status))
        return share(by_noise["fooled"], by_noise["fooled"] + by_noise["not_fooled"])

    def figures(diagnostics: Diagnostics, summary: dict[str, Any]) -> dict[str, Any]:
        labels = getattr(scored.data, "labels", None) if scored.labels is None else scored.labels

        def accuracy(column: str) -> float | None:
            if not isinstance(labels, Tensor):
                return None
            pairs = zip(run.records(), labels.tolist(), strict=True)
            return sum(getattr(record, column) == label for record, label in pairs) / len(labels)

        # Inputs that are in the target class already are simply not counted.
        told = replace(diagnostics, counts=diagnostics.counts | {"is target": 0}).warnings()
        return {
            "notes": list(dict.fromkeys([*fitter.classifier.notes, *told])),
            "fooling_rate": summary["success_rate"],
            "noise_rate": noise_rate(),
            "clean_accuracy": accuracy("clean_class"),
            "perturbed_accuracy": accuracy("predicted"),
            "fitted_on": len(rows) if given is None else None,
        }

    runner = adding(v)
    done = (run := ChunkRun(scored, runner, figures)).complete(manifest, prepare)
    if done.held:
        done.held = replace(
            done.held, perturbation=v.to(job.data.device if isinstance(job.data, Tensor) else "cpu")
        )
    return done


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
