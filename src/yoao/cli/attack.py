"""`yoao attack`: from files to a run folder."""

import platform
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from yoao.cli import values
from yoao.core.result import Result
from yoao.core.samples import Samples
from yoao.data.imageset import ImageSet
from yoao.data.load import load_data
from yoao.errors import InputError
from yoao.models.load import load_model
from yoao.progress import progress_bar
from yoao.report.page import write_report
from yoao.report.summary import circumstances, headline, summarize
from yoao.runner import Runner
from yoao.settings import Settings
from yoao.store.results import ResultWriter
from yoao.store.run_folder import RunFolder


@dataclass(frozen=True)
class AttackCommand:
    """The command's options, as typed."""

    model: str
    data: Path
    out: Path
    limit: int | None = None
    overwrite: bool = False
    method: str = "once"
    norm: str | None = None
    eps: str | None = None
    steps: int | None = None
    targets: str | None = None
    confidence: float | None = None
    mask: Path | None = None
    levels: str = "256"
    normalize: str | None = None
    bounds: str = "0,1"
    size: int | None = None
    device: str | None = None
    precision: str = "auto"
    batch_size: int | None = None
    seed: int = 0
    cache: Path | None = None
    cache_gb: float = 2.0
    options: list[str] | None = None
    progress: bool | None = None
    data_title: str | None = None  # for the report, in place of the path

    def run(self) -> None:
        # Whatever can be refused without the model is refused before it is fetched.
        settings, folder = self._settings(), RunFolder(self.out.expanduser())
        folder.check_free(self.overwrite)
        if folder.holds(self.data):
            raise InputError(f"{self.data} is part of the run in {self.out}; choose a new --out.")
        device = values.parse_device(self.device)
        model = load_model(self.model)
        if isinstance(model, nn.Module):
            model.to(device)
        data = load_data(self.data, model, size=self.size, limit=self.limit)
        data = replace(data, bounds=values.parse_bounds(self.bounds))
        names = getattr(model, "class_names", None) or data.class_names or ()
        target = values.parse_target(self.targets, names, getattr(model, "class_ids", None))
        settings = replace(settings, targets=target)

        runner = Runner(model, data, None, settings)
        writer = ResultWriter(folder, data.ids, names, data.bounds, png=bool(settings.levels))
        started = time.perf_counter()
        self._stream(runner, writer, self._manifest(runner, data))
        summary = summarize(folder.rows(), data.labels is not None, time.perf_counter() - started)
        folder.write_summary(summary | {"notes": runner.notes()})
        show(folder, write_report(folder))

    def _stream(self, runner: Runner, writer: ResultWriter, manifest: dict[str, Any]) -> None:
        """Saves each pool while the next is attacked."""
        saving: Future[None] | None = None
        with (
            progress_bar(runner.settings.name, runner.count, self.progress) as advance,
            ThreadPoolExecutor(1) as saver,
        ):

            def receive(samples: Samples, result: Result) -> None:
                nonlocal saving
                if saving:
                    saving.result()
                else:  # Only a run that has results takes the folder.
                    writer.folder.start(manifest, self.overwrite)
                saving = saver.submit(writer.write, samples, result)
                advance(len(samples))

            runner.run(receive)
            assert saving
            saving.result()

    def _settings(self) -> Settings:
        return Settings.resolve(
            self.method, self.norm, self.eps, self.steps, values.parse_options(self.options),
            confidence=self.confidence,
            levels=values.parse_levels(self.levels),
            bounds=values.parse_bounds(self.bounds),
            normalize=values.parse_normalize(self.normalize),
            mask=values.read_mask(self.mask),
            precision=self.precision,
            batch_size=self.batch_size,
            seed=self.seed,
            cache=self.cache,
            cache_gb=self.cache_gb,
        )  # fmt: skip

    def _manifest(self, runner: Runner, data: ImageSet) -> dict[str, Any]:
        settings, device = runner.settings, runner.classifier.device
        statistics = settings.normalize or runner.classifier.own_normalization
        plain = "eps", "options", "targets", "confidence", "levels", "bounds", "normalize"
        return {
            "command": "attack",
            "model": self.model,
            "data": self.data_title or str(self.data),
            "limit": self.limit,
            "preprocessing": data.preprocessing,
            "normalization": "mean {}, deviation {}".format(*statistics)
            if statistics
            else "none declared: the model is given plain pixels",
            "settings": {
                "method": settings.name,
                "norm": settings.norm.name,
                "mask": self.mask and str(self.mask),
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


def show(folder: RunFolder, report: Path) -> None:
    manifest, summary = folder.manifest(), folder.summary()
    console, table = Console(highlight=False, markup=False), Table.grid(padding=(0, 2))
    for name, text in circumstances(manifest):
        console.print(Text(f"{name}: {printable(text)}", style="dim"), soft_wrap=True)
    console.print()
    for name, value, explanation in headline(summary, manifest):
        table.add_row(name, Text(value, style="bold"), Text(explanation, style="dim"))
    console.print(table)
    console.print()
    for note in summary["notes"]:
        console.print(Text(f"Warning: {printable(note)}", style="yellow"), soft_wrap=True)
    console.print(Text(f"Report: {printable(str(report))}"), soft_wrap=True)


def printable(text: str) -> str:
    """File names can hold escape codes, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
