"""Takes a run's chunks into its folder: those not yet there, shared among the group."""

import heapq
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from yoao.attacks.runner import Runner
from yoao.cli.job import Job
from yoao.core.diagnostics import Diagnostics
from yoao.core.outcome import Outcome
from yoao.core.progress import progress_bar
from yoao.core.records import Record
from yoao.report.summary import summarize
from yoao.store.results import ImageWriter, as_text, parsed, read_records
from yoao.store.run_folder import RunFolder

ORIGINALS_KEPT = 12  # for the report's pictures
Figures = Callable[
    [Diagnostics, dict[str, Any]], dict[str, Any]
]  # a command's own, for the summary


@dataclass
class ChunkRun:
    job: Job
    runner: Runner
    folder: RunFolder

    def __post_init__(self) -> None:
        data = self.job.data
        self.images = ImageWriter(self.folder, data.ids, data.bounds, data.levels)
        self.png = bool(self.runner.settings.levels)

    def complete(
        self,
        manifest: Callable[[], dict[str, Any]],
        overwrite: bool,
        figures: Figures = lambda diagnostics, summary: {},
        prepare: Callable[[], None] = lambda: None,
    ) -> None:
        """Afterwards the folder is finished. Only the leader calls `manifest` and `figures`.

        All call `prepare` once the folder is known to be this run's, if any chunk is missing.
        """
        group = self.job.group
        opened = group.share(lambda: self._open(manifest(), overwrite))
        self.folder.replaces, self.runner.fixed_chunk_size, missing = opened
        if missing:
            prepare()
        self._work(missing)
        group.meet()
        if group.leads and not self.folder.finished:
            self._assemble(figures)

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
        show = self.job.options.progress if group.leads and missing else False
        saving: Future[None] | None = None
        self._clock, shown = time.perf_counter(), 0
        with (
            progress_bar(self.runner.settings.name, count, show, count - left) as advance,
            ThreadPoolExecutor(1) as saver,
        ):

            def receive(outcome: Outcome) -> None:
                """Saves each chunk while the next is attacked."""
                nonlocal saving, shown
                if saving:
                    saving.result()
                self.folder.begin()
                saving = saver.submit(self._store, outcome)
                advance((total := done(len(outcome.samples))) - shown)
                shown = total
                group.check()

            self.runner.run(receive, claims)
            if saving:
                saving.result()

    def _store(self, outcome: Outcome) -> None:
        start, examples = outcome.samples.start, (outcome.saved or outcome.result).adversarial
        rows = outcome.records(self.job.data.ids[outcome.samples.places], self.job.names)
        for place, row in enumerate(rows):
            if row.status in outcome.saves:
                png = outcome.as_png[place] if outcome.as_png else self.png
                row.image = self.images.save("images", start + place, row, examples[place], png)
        before, self._clock = self._clock, time.perf_counter()
        seconds = (self._clock - before) / self.job.group.size
        # After its images, so that a row never names a missing file.
        piece = {
            "rows": [*map(as_text, rows)],
            "findings": asdict(outcome.diagnostics),
            "seconds": seconds,
        }
        self.folder.store_piece(start, piece | {"details": outcome.details})

    def _assemble(self, figures: Figures) -> None:
        folder, parts, seconds = self.folder, [], 0.0
        nearest: list[tuple[float, int]] = []
        for start in self.starts:
            piece = folder.piece(start)
            parts.append(Diagnostics(**piece["findings"]))
            seconds += piece["seconds"]
            fooled = [
                (p, row) for p, row in enumerate(map(parsed, piece["rows"]), start) if row.image
            ]
            # An evaluation shows its weakest inputs, and an attack its first ones.
            ranked = [(getattr(row, "closest", 0), place) for place, row in fooled]
            nearest = heapq.nsmallest(ORIGINALS_KEPT, nearest + ranked)
        (folder.path / "images").mkdir(exist_ok=True)
        folder.write_table("results.csv", map(as_text, self._rows({place for _, place in nearest})))
        diagnostics = Diagnostics.joined(parts)
        summary = summarize(read_records(folder), self.job.data.labels is not None, seconds)
        folder.finish(summary | {"notes": diagnostics.warnings()} | figures(diagnostics, summary))

    def _rows(self, shown: set[int]) -> Iterator[Record]:
        for start in self.starts:
            for place, row in enumerate(map(parsed, self.folder.piece(start)["rows"]), start):
                if place in shown:
                    image, png = self.job.data.read([place]).inputs[0], row.image.endswith("png")
                    row.original = self.images.save("originals", place, row, image, png)
                yield row
