"""Takes a run's chunks into its folder, or into memory where there is none."""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.runner import Runner
from yoao.core.diagnostics import Diagnostics
from yoao.core.measures import summary_of
from yoao.core.outcome import Outcome, by_input
from yoao.core.progress import progress_bar
from yoao.core.records import Record
from yoao.core.result import Result
from yoao.core.samples import working_dtype
from yoao.core.threads import background
from yoao.data.depth import SHALLOW
from yoao.report.queries import by_queries
from yoao.report.summary import summarize
from yoao.runs import exhibits
from yoao.runs.job import Job
from yoao.runs.manifest import input_format
from yoao.runs.queried import keep_answers
from yoao.runs.results import result_of
from yoao.store.finished import ORIGINALS_SAVED, Collector, Run, rank
from yoao.store.journal import AnswerJournal
from yoao.store.results import ImageWriter, as_text, parsed, read_records, write_feature_table
from yoao.store.run_folder import RunFolder

Manifest = Callable[[], dict[str, Any]]
Figures = Callable[[Diagnostics, dict[str, Any]], dict[str, Any]]


@dataclass
class Done:
    """What every job ends with: a run in its folder, or else `held` in memory."""

    folder: RunFolder | None
    data: Any  # that was attacked
    held: Run | None = None
    nearest: Callable[[Result], Tensor] | None = None  # an evaluation's search below its budgets

    @cached_property
    def run(self) -> Run:
        if self.held is not None:
            return self.held
        assert self.folder
        return Run.read(self.folder)

    def result(self) -> Any:
        """The type that Python returns. An input that has no stored example stands in for it."""
        inputs = (lambda rows: self.data.read(rows).inputs) if self.folder else None
        return result_of(self.run, inputs=inputs, nearest=self.nearest)


@dataclass
class ChunkRun:
    job: Job
    runner: Runner
    figures: Figures = lambda diagnostics, summary: {}  # the job's own, for its summary
    keep: Callable[[Outcome], None] = lambda outcome: None  # sees each chunk if there is no folder

    def complete(self, manifest: Manifest, prepare: Callable[[], None] = lambda: None) -> Done:
        """Takes the chunks that the folder lacks, shared among the group.

        Only the leader calls `manifest` and `figures`. All call `prepare` once the folder is known
        to be this run's, if any chunk is missing.
        """
        job, group, self._exhibits = self.job, self.job.group, exhibits.Exhibits()
        if not job.folder:
            prepare()
            return Done(None, job.data, self._in_memory(manifest))
        self.folder, bounds = job.folder, job.data.bounds if job.has_pictures else None
        self.images = ImageWriter(self.folder, job.data.ids, bounds, job.data.levels)
        opened = group.share(lambda: self._open(manifest(), job.config.overwrite))
        self.folder.replaces, self.runner.fixed_chunk_size, missing = opened
        keep_answers(self.runner, self.folder)
        if missing:
            prepare()
        self._work(missing)
        group.meet()
        if group.leads and not self.folder.finished:
            self._assemble()
        return Done(self.folder, job.data)

    def records(self) -> Iterable[Any]:
        return read_records(self.folder) if self.job.folder else self._kept.records

    def details(self) -> Iterable[Any]:
        if not self.job.folder:
            return self._kept.details
        pieces = (self.folder.piece(start) for start in self.starts)
        return (own for piece in pieces for own in by_input(piece["details"]))

    def _in_memory(self, manifest: Manifest) -> Run:
        runner, parts, inputs, own = self.runner, [], {}, []
        self._kept = Collector(self.job.names, runner.settings.stored_levels)
        start = time.perf_counter()
        with progress_bar(runner.settings.name, runner.count, self.job.progress) as advance:

            def receive(outcome: Outcome) -> None:
                self._kept.add(outcome, self.job.ids_at(outcome.samples.places))
                parts.append(outcome.diagnostics)
                own.append(self._of_task(outcome))
                inputs.update(input_format(outcome.samples.inputs))
                self.keep(outcome)
                advance(len(outcome.samples))

            runner.run(receive)
        summary = self._summary(parts, own, time.perf_counter() - start)
        shown = exhibits.shown(exhibit for part in own for exhibit in part.get("exhibits", ()))
        return self._kept.finish(manifest() | inputs, summary, shown)

    def _of_task(self, outcome: Outcome) -> dict[str, Any]:
        """What is kept of a chunk beyond its rows and findings, as JSON holds it."""
        shown = self._exhibits.of(outcome, self.job.ids_at(outcome.samples.places))
        own = {"totals": outcome.totals, "columns": list(outcome.figures), "exhibits": shown}
        return {name: content for name, content in own.items() if content}

    def _summary(
        self, parts: list[Diagnostics], own: list[dict[str, Any]], seconds: float
    ) -> dict[str, Any]:
        diagnostics = Diagnostics.joined(parts)
        summary = summarize(self.records(), bool(diagnostics["labelled"]), seconds)
        summary |= summary_of(self.runner.task, (part.get("totals", {}) for part in own))
        summary |= {"columns": own[0]["columns"]} if "columns" in own[0] else {}
        summary |= by_queries(diagnostics.nearest)
        return summary | {"notes": diagnostics.warnings()} | self.figures(diagnostics, summary)

    @property
    def starts(self) -> range:
        return range(0, len(self.job.data), self.runner.chunk_size(math.prod(self.job.data.shape)))

    def _open(self, manifest: dict[str, Any], overwrite: bool) -> tuple[bool, int, list[int]]:
        folder = self.folder
        folder.open(manifest | {"pool_size": self.starts.step}, overwrite)
        if folder.resumed:  # perhaps on another device, which would choose other chunks
            self.runner.fixed_chunk_size = folder.manifest()["pool_size"]
        elif self.job.group.size > 1:  # The others cannot wait for the leader's first results.
            self.runner.try_one()
            folder.begin()
        missing = [] if folder.finished else [s for s in self.starts if not folder.has_piece(s)]
        return folder.replaces, self.starts.step, missing

    def _work(self, missing: list[int]) -> None:
        group, count = self.job.group, len(self.job.data)
        claims, done = group.claim(missing), group.counter()
        left = sum(min(self.starts.step, count - start) for start in missing)
        show = self.job.progress if missing else False
        saving: Future[None] | None = None
        self._clock, shown = time.perf_counter(), 0
        with (
            progress_bar(self.runner.settings.name, count, show, count - left) as advance,
            background() as saver,
        ):

            def receive(outcome: Outcome) -> None:
                """Saves each chunk while the next is attacked."""
                nonlocal saving, shown
                if saving:
                    saving.result()
                self.folder.begin()
                saving = saver.submit(self._store, outcome, self._of_task(outcome))
                advance((total := done(len(outcome.samples))) - shown)
                shown = total
                group.check()

            self.runner.run(receive, claims)
            if saving:
                saving.result()

    def _store(self, outcome: Outcome, own: dict[str, Any]) -> None:
        start, examples = outcome.samples.start, (outcome.saved or outcome.result).adversarial
        rows = outcome.records(self.job.ids_at(outcome.samples.places), self.job.names)
        # A PNG is written only where it gives back the very example.
        on_grid = self.runner.settings.levels in (SHALLOW, self.job.data.levels)
        for place, row in enumerate(rows):
            if row.status in outcome.saves:
                png = outcome.as_png[place] if outcome.as_png else on_grid
                png &= examples.dtype == torch.float32
                row.image = self.images.save("images", start + place, row, examples[place], png)
        before, self._clock = self._clock, time.perf_counter()
        seconds = (self._clock - before) / self.job.group.size
        # After its images, so that a row never names a missing file.
        piece = {
            "rows": [*map(as_text, rows)],
            "findings": asdict(outcome.diagnostics),
            "task": own,
        }
        self.folder.store_piece(start, piece | {"seconds": seconds, "details": outcome.details})
        AnswerJournal(self.folder, start).discard()

    def _assemble(self) -> None:
        folder, parts, own, seconds = self.folder, [], [], 0.0
        nearest: list[tuple[float, int]] = []
        for start in self.starts:
            piece = folder.piece(start)
            parts.append(Diagnostics(**piece["findings"]))
            own.append(piece.get("task", {}))
            seconds += piece["seconds"]
            records = enumerate(map(parsed, piece["rows"]), start)
            ranked = [(rank(record), place) for place, record in records if record.image]
            nearest = heapq.nsmallest(ORIGINALS_SAVED, nearest + ranked)
        (folder.path / "images").mkdir(exist_ok=True)
        shown = {place for _, place in nearest if self.job.has_pictures}
        folder.write_table(
            "results.csv", map(as_text, self._rows(shown, own[0].get("columns", ())))
        )
        folder.store_exhibits(exhibits.shown(e for part in own for e in part.get("exhibits", ())))
        write_feature_table(folder, folder.manifest())
        folder.finish(self._summary(parts, own, seconds))

    def _rows(self, shown: set[int], figures: Sequence[str]) -> Iterator[Record]:
        for start in self.starts:
            for place, cells in enumerate(self.folder.piece(start)["rows"], start):
                row = parsed(cells, figures)
                if place in shown:
                    image, png = self.job.data.read([place]).inputs[0], row.image.endswith("png")
                    image = image.to(working_dtype(image))
                    row.original = self.images.save("originals", place, row, image, png)
                yield row
