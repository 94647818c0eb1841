"""`yoao universal`: one perturbation, fitted and then scored like any attack's examples."""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yoao.attacks.runner import Runner
from yoao.cli.chunks import ChunkRun
from yoao.cli.job import Job, model_settings, started
from yoao.cli.options import UniversalOptions
from yoao.cli.terminal import figure_table, show
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.figures import share
from yoao.core.norms import NORMS
from yoao.core.progress import progress_bar
from yoao.data.arrays import read_npy
from yoao.data.indexed import Indexed
from yoao.data.outputs import CHECKPOINT, PERTURBATION
from yoao.data.overlap import apart
from yoao.data.pictures import to_picture
from yoao.data.splits import for_training
from yoao.report.page import difference_picture
from yoao.report.pages import write_report
from yoao.report.summary import circumstances
from yoao.report.universal import universal_headline
from yoao.store.files import replacing, write_whole
from yoao.store.identity import tensor_digest
from yoao.store.run_folder import RunFolder
from yoao.store.tensors import read_tensors, write_tensors
from yoao.training.universal import Fitter, UniversalConfig, applying, fooling_rate, split

STEPS_BETWEEN_CHECKPOINTS = 100


def run_universal(options: UniversalOptions) -> None:
    given = read_perturbation(options.perturbation) if options.perturbation else None
    eps: Any = options.eps
    if given is not None:
        if options.eps or options.test or options.epochs:
            raise InputError(
                "A saved perturbation is not fitted; leave out --eps, --test, --epochs."
            )
        eps = float(NORMS.get(options.norm.lower(), NORMS["linf"]).size(given.flatten()))
    resolve = partial(
        UniversalConfig.resolve, options.method, options.norm, eps, options.epochs, levels=256,
        **model_settings(options),
    )  # fmt: skip
    resolve()  # refuses what it can before the model is fetched
    with started(options, "universal", Job) as job:
        config = resolve(targets=job.class_index(options.targets), levels=job.data.levels)
        fit_and_score(job, options, config, given)
        if job.group.leads:
            write_report(folder := job.folder)
            figures = figure_table(universal_headline(folder.summary()))
            show(folder, circumstances(folder.manifest()), figures)


def separated(job: Job, options: UniversalOptions) -> tuple[Job, list[int], Job]:
    """The job and its rows to fit on, and the job to score on."""
    data, test = for_training(job.data)
    job = job.with_data(data)
    scored = job.on(options.test) if options.test else job.with_data(test) if test else None
    if scored:
        return job, apart(data, scored.data), scored
    rows, held_out = split(len(data), options.seed)
    return job, rows, job.on_rows(held_out)


def fit_and_score(
    job: Job, options: UniversalOptions, config: UniversalConfig, given: Tensor | None
) -> None:
    folder = job.folder
    job, rows, scored = (
        separated(job, options) if given is None else (job, list(range(len(job.data))), job)
    )
    # The fooling rate is of changed predictions, whatever the labels say.
    labels, unlabelled = scored.data.labels, replace(scored.data, labels=None)
    fitter = Fitter(job.model, Indexed.of(job.data, None), rows, config)
    v = torch.zeros(job.data.shape) if given is None else given
    runner = Runner(job.model, unlabelled, None, applying(config.settings, v))

    def manifest() -> dict[str, Any]:
        fitting = (
            {"epochs": config.epochs} if given is None else {"from": str(options.perturbation)}
        )
        own = scored.manifest_of(runner, eps=config.settings.eps, options=fitting)
        own["identity"] |= {"fitting data": job.data_digest, "perturbation": tensor_digest(v)}
        own["settings"]["method"] = config.settings.name if given is None else "universal"
        return own

    def fit_and_save() -> None:
        if given is not None:
            runner.try_one()
        elif folder.resumed and (folder.path / PERTURBATION).exists():
            return
        found = fit(fitter, folder, options.progress) if given is None else given
        folder.begin()
        save_perturbation(folder, found)
        (folder.path / CHECKPOINT).unlink(missing_ok=True)

    def prepare() -> None:
        job.group.share(fit_and_save)
        v.copy_(read_perturbation(folder.path / PERTURBATION))

    def figures(diagnostics: Diagnostics, summary: dict[str, Any]) -> dict[str, Any]:
        found = list(folder.rows())

        def accuracy(column: str) -> float | None:
            if labels is None:
                return None
            pairs = zip(found, labels.tolist(), strict=True)
            return sum(row[column] == str(label) for row, label in pairs) / len(found)

        return {
            "fooling_rate": summary["success_rate"],
            "noise_rate": share(
                *fooling_rate(job.model, unlabelled, config.settings, fitter.noise())
            ),
            "clean_accuracy": accuracy("clean_class"),
            "perturbed_accuracy": accuracy("predicted"),
            "fitted_on": len(rows) if given is None else None,
        }

    ChunkRun(scored, runner, folder).complete(manifest, options.overwrite, figures, prepare)


def fit(fitter: Fitter, folder: RunFolder, progress: bool | None) -> Tensor:
    if folder.resumed and (folder.path / CHECKPOINT).exists():
        fitter.restore(read_tensors(folder.path / CHECKPOINT)[0])
    with progress_bar("Fitting", fitter.steps, progress, fitter.done) as advance:

        def progressed(count: int) -> None:
            advance(count)
            if not fitter.done % STEPS_BETWEEN_CHECKPOINTS:
                folder.begin()
                write_tensors(folder.path / CHECKPOINT, fitter.state())

        return fitter.fit(progressed)


def save_perturbation(folder: RunFolder, v: Tensor) -> None:
    with replacing(folder.path / "perturbation.png") as file:
        to_picture(difference_picture(0 * v, v)[0]).save(file, "PNG")
    np.save(array := io.BytesIO(), v.numpy())
    write_whole(folder.path / PERTURBATION, array.getvalue())


def read_perturbation(path: Path) -> Tensor:
    array = read_npy(path.expanduser())
    is_image = isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.ndim == 3
    if not (is_image and array.size and (np.abs(array) <= np.finfo(np.float32).max).all()):
        raise InputError(f"{path} is not a perturbation; name a run's {PERTURBATION}.")
    return torch.tensor(np.array(array, np.float32))
