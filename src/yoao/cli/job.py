"""A command's model and data, and one method's run from them into a folder."""

import platform
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from yoao.cli import values
from yoao.cli.options import RunOptions
from yoao.core.classifier import Model
from yoao.core.result import Result
from yoao.core.samples import Samples
from yoao.data.load import load_data
from yoao.errors import InputError
from yoao.models.load import load_model
from yoao.progress import progress_bar
from yoao.report.page import write_attack_report
from yoao.report.summary import summarize
from yoao.runner import Runner
from yoao.settings import Settings
from yoao.store.results import ResultWriter
from yoao.store.run_folder import RunFolder


def settings_for(method: str, options: RunOptions, own: dict[str, Any]) -> Settings:
    return Settings.resolve(
        method, options.norm, options.eps, options.steps, own,
        confidence=options.confidence,
        levels=values.parse_levels(options.levels),
        bounds=values.parse_bounds(options.bounds),
        normalize=values.parse_normalize(options.normalize),
        mask=values.read_mask(options.mask),
        precision=options.precision,
        batch_size=options.batch_size,
        seed=options.seed,
        cache=options.cache,
        cache_gb=options.cache_gb,
    )  # fmt: skip


class Job:
    def __init__(self, options: RunOptions, data_title: str | None = None) -> None:
        """`data_title` stands in the report in place of the data's path."""
        self.options, self.data_title = options, data_title or str(options.data)
        # Whatever can be refused without the model is refused before it is fetched.
        self.folder = RunFolder(options.out.expanduser())
        self.folder.check_free(options.overwrite)
        if self.folder.holds(options.data.expanduser()):
            raise InputError(
                f"{options.data} is part of the run in {options.out}; choose a new --out."
            )
        self.device = values.parse_device(options.device)
        self.model = self.load(options.model)
        data = load_data(options.data, self.model, size=options.size, limit=options.limit)
        self.data = replace(data, bounds=values.parse_bounds(options.bounds))
        self.names = getattr(self.model, "class_names", None) or data.class_names or ()
        ids = getattr(self.model, "class_ids", None)
        self.target = values.parse_target(options.targets, self.names, ids)

    def load(self, spec: str) -> Model:
        model = load_model(spec)
        return model.to(self.device) if isinstance(model, nn.Module) else model

    def run(
        self, settings: Settings, folder: RunFolder, start: Callable[[dict[str, Any]], None]
    ) -> None:
        """`start` takes the folder, given the manifest. Only a run that has results calls it."""
        runner = Runner(self.model, self.data, None, replace(settings, targets=self.target))
        png, manifest = bool(settings.levels), self._manifest(runner)
        writer = ResultWriter(folder, self.data.ids, self.names, self.data.bounds, png)
        saving: Future[None] | None = None
        started = time.perf_counter()
        with (
            progress_bar(settings.name, runner.count, self.options.progress) as advance,
            ThreadPoolExecutor(1) as saver,
        ):

            def receive(samples: Samples, result: Result) -> None:
                """Saves each pool while the next is attacked."""
                nonlocal saving
                if saving:
                    saving.result()
                else:
                    start(manifest)
                saving = saver.submit(writer.write, samples, result)
                advance(len(samples))

            runner.run(receive)
            assert saving
            saving.result()
        seconds = time.perf_counter() - started
        summary = summarize(folder.rows(), self.data.labels is not None, seconds)
        folder.write_summary(summary | {"notes": runner.notes()})
        write_attack_report(folder)

    def _manifest(self, runner: Runner) -> dict[str, Any]:
        settings, device = runner.settings, runner.classifier.device
        statistics = settings.normalize or runner.classifier.own_normalization
        plain = "eps", "options", "targets", "confidence", "levels", "bounds", "normalize"
        return {
            "command": "attack",
            "model": self.options.model,
            "data": self.data_title,
            "limit": self.options.limit,
            "preprocessing": self.data.preprocessing,
            "normalization": "mean {}, deviation {}".format(*statistics)
            if statistics
            else "none declared: the model is given plain pixels",
            "settings": {
                "method": settings.name,
                "norm": settings.norm.name,
                "mask": self.options.mask and str(self.options.mask),
                **{n: getattr(settings, n) for n in (*plain, "precision", "batch_size", "seed")},
            },
            "device": torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"{device.type}, {torch.get_num_threads()} threads",
            "versions": {
                **{name: version(name) for name in ("yoao", "torch", "timm", "pillow")},
                "python": platform.python_version(),
            },
        }
