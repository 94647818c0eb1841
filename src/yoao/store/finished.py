"""A finished run, in memory or in a folder: what pages, plots and results are made from."""

import hashlib
import heapq
import io
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.outcome import Outcome, boxes_of, by_input
from yoao.core.records import Box, Record, SceneRecord
from yoao.core.result import Result
from yoao.data.depth import DEEP, SHALLOW
from yoao.data.outputs import MANIFEST, PERTURBATION, PIECES, SUMMARY, outputs_in
from yoao.store.files import write_whole
from yoao.store.results import (
    ImageWriter,
    as_text,
    columns_of,
    is_picture,
    parsed,
    parsed_as,
    write_feature_table,
)
from yoao.store.run_folder import RunFolder

ORIGINALS_SAVED = 12  # for the report's pictures
# In memory more are kept, so that most results can show any row, but never enough to matter.
ORIGINALS_HELD, ORIGINALS_BYTES = 256, 32 << 20
SUMS = "sums "  # begins the digest of inputs that were in memory


class Images(Protocol):
    def __getitem__(self, name: str, /) -> Tensor:
        """The `image` or `original` of a record, in the inputs' own units."""


@dataclass(frozen=True)
class Run:
    manifest: dict[str, Any]
    summary: dict[str, Any]
    records: Iterable[Any] = ()  # It can be gone through again and again.
    images: Images = field(default_factory=dict[str, Tensor])
    boxes: Iterable[Box] = ()
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)  # to save
    files: Mapping[str, bytes] = field(default_factory=dict)  # to save
    parts: Mapping[str, "Run"] = field(default_factory=dict)  # by their folders
    perturbation: Tensor | None = None
    result: Result | None = None  # the exact values, if they are in memory
    found: "Run | None" = None  # of `result`, where other examples are the ones to save
    exhibits: Mapping[str, Any] = field(default_factory=dict)  # by id, for the report
    folder: RunFolder | None = None  # if it holds just this run

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest["settings"]

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        """Tables and images are read only when they are needed."""
        folder = RunFolder(folder.path.absolute())
        manifest, summary = folder.manifest(), folder.summary()
        record = partial(parsed, figures=summary.get("columns", ()))
        command, stored = manifest["command"], StoredFiles(folder)
        parts = [f"methods/{name}" for name in manifest.get("methods", ()) if command == "compare"]
        parts += ["evaluation"] * (command == "train")
        of_inputs = command not in ("compare", "train", "reproduce")
        boxes = StoredTable(stored, "detections.csv", partial(parsed_as, Box))
        return cls(
            manifest, summary,
            records=StoredTable(stored, "results.csv", record) if of_inputs else (),
            images=stored,
            boxes=boxes if command == "detect" else (),
            parts={name: cls.read(folder.part(name)) for name in parts},
            perturbation=stored[PERTURBATION] if command == "universal" else None,
            exhibits=folder.exhibits(),
            folder=folder,
        )  # fmt: skip

    def write(self, folder: RunFolder) -> None:
        """Into a folder that is open for this run, which it finishes."""
        folder.begin()
        if self.folder:
            self._copy(self.folder, folder)
        else:
            self._write_files(folder)
        folder.finish(self.folder.summary() if self.folder else self.summary)

    def _copy(self, source: RunFolder, folder: RunFolder) -> None:
        assert isinstance(self.images, StoredFiles)
        self.images.check_unchanged()
        for name in set(outputs_in(source.path)) - {MANIFEST, SUMMARY, PIECES, "report.html"}:
            if (path := source.path / name).is_dir():
                shutil.copytree(path, folder.path / name, symlinks=True, dirs_exist_ok=True)
            elif path.exists():
                shutil.copy(path, folder.path / name, follow_symlinks=False)

    def _write_files(self, folder: RunFolder) -> None:
        for name, part in self.parts.items():
            (inner := folder.part(name)).open(part.manifest, overwrite=False)
            part.write(inner)
        if records := list(self.records):
            (folder.path / "images").mkdir(exist_ok=True)
            folder.write_table("results.csv", map(as_text, self._with_files(records, folder)))
            shown = (record.id for record in self.shown(ORIGINALS_SAVED))
            folder.store_exhibits({n: self.exhibits[n] for n in shown if n in self.exhibits})
            write_feature_table(folder, self.manifest)
        if self.manifest["command"] == "detect":
            folder.write_table("detections.csv", map(as_text, self.boxes), columns_of(Box))
        for name, rows in self.tables.items():
            folder.write_table(
                name, self._of_parts(rows, folder) if name == "results.csv" else rows
            )
        for name, content in self.files.items():
            write_whole(folder.path / name, content)
        if self.perturbation is not None:
            np.save(array := io.BytesIO(), self.perturbation.cpu().numpy())
            write_whole(folder.path / PERTURBATION, array.getvalue())

    def _of_parts(self, rows: Iterable[Mapping[str, Any]], folder: RunFolder) -> Iterator[Any]:
        """A comparison's rows, with the files that its parts have just been given."""
        own = ((name, row["image"]) for name in self.parts for row in folder.part(name).rows())
        for row, (name, image) in zip(rows, own, strict=True):
            yield {**row, "image": image and f"{name}/{image}"}

    def _with_files(self, records: Sequence[Record], folder: RunFolder) -> Iterator[Record]:
        # A PNG has 16 bits only where 8 would not hold its image.
        writer = ImageWriter(folder, [r.id for r in records], self.settings["bounds"], DEEP)
        shown = {id(record) for record in self.shown(ORIGINALS_SAVED)}
        for place, record in enumerate(records):
            image, original, png = record.image, "", record.image.endswith(".png")
            if image:
                image = writer.save("images", place, record, self.images[image], png)
            if record.original and id(record) in shown:
                original = writer.save(
                    "originals", place, record, self.images[record.original], png
                )
            yield replace(record, image=image, original=original)

    def shown(self, most: int) -> list[Any]:
        """The records whose examples are shown: first those whose originals were kept."""
        saved = (record for record in self.records if record.image)
        return heapq.nsmallest(most, saved, lambda record: (not record.original, rank(record)))


def rank(record: Record) -> float:
    """An evaluation shows its nearest examples, and an attack its first ones."""
    return math.inf if record.status == "already_wrong" else getattr(record, "closest", 0)


class StoredFiles:
    """A folder's images. Once another run has taken its place, nothing more is read."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._stamp = self._modified()
        self.bounds = folder.manifest().get("settings", {}).get("bounds") or (0, 1)

    def _modified(self) -> int | None:
        path = self.folder.path / MANIFEST
        return path.stat().st_mtime_ns if path.exists() else None

    def lies_in(self, path: Path) -> bool:
        return self.folder.path.resolve().is_relative_to(path.resolve()) and bool(outputs_in(path))

    def check_unchanged(self) -> None:
        if self._modified() != self._stamp:
            raise InputError(
                f"The run in {self.folder.path} was moved or replaced after it was opened; "
                "open it again with load_run."
            )

    def __getitem__(self, name: str) -> Tensor:
        self.check_unchanged()
        if name.endswith(".npy"):
            return self.folder.load_image(name, (0, 1))  # which leaves its values as they are
        low, high = self.bounds
        return self.folder.load_image(name, (low, high)) * (high - low) + low


@dataclass(frozen=True)
class StoredTable:
    files: StoredFiles
    name: str
    parse: Callable[[Mapping[str, str]], Any]

    def __iter__(self) -> Iterator[Any]:
        self.files.check_unchanged()
        return map(self.parse, self.files.folder.rows(self.name))


@dataclass(frozen=True)
class HeldImages:
    examples: Any  # by place: a batch, or a list of images of any sizes
    places: Mapping[str, int]
    others: Mapping[str, Tensor]  # the originals, and examples that are saved in another form

    def __getitem__(self, name: str) -> Tensor:
        return (
            self.others[name] if name in self.others else self.examples[self.places[name]]
        ).cpu()


class Collector:
    """Gathers the chunks of a run that has no folder. `levels` are the data's own."""

    def __init__(self, class_names: Sequence[str] = (), levels: int = SHALLOW) -> None:
        self.class_names, self.levels = class_names, levels
        self.records: list[Any] = []
        self.details: list[Any] = []
        self._found: list[Record] = []
        self._results: list[Result] = []
        self._places: dict[str, int] = {}
        self._saved: dict[str, Tensor] = {}
        self._originals: list[
            tuple[float, int, Tensor]
        ] = []  # a heap, with the last to show on top
        self._sums = hashlib.sha256()

    def add(self, outcome: Outcome, ids: Sequence[str]) -> None:
        result, inputs, start = outcome.result, outcome.samples.inputs, len(self.records)
        records, saved = outcome.records(ids, self.class_names), outcome.saved or result
        pictures = is_picture(inputs.shape[1:])
        fits_png = pictures and result.adversarial.dtype == torch.float32
        room = max(min(ORIGINALS_BYTES // inputs[0].nbytes, ORIGINALS_HELD), ORIGINALS_SAVED)
        differs = [False] * len(records)
        if saved is not result:
            differs = (saved.adversarial != result.adversarial).flatten(1).any(1).tolist()
        held = inputs.to("cpu", result.adversarial.dtype) if pictures else inputs
        examples = saved.adversarial.cpu() if any(differs) else held
        for row, record in enumerate(records):
            if record.status not in outcome.saves:
                continue
            png = outcome.as_png[row] if outcome.as_png else result.levels == self.levels
            record.image = f"images/{start + row}.{'png' if png and fits_png else 'npy'}"
            self._places[record.image] = start + row
            if differs[row]:
                self._saved[record.image] = examples[row].clone()
            order = -rank(record), -(start + row)
            if pictures and (len(self._originals) < room or order > self._originals[0][:2]):
                original = held[row].clone()
                heapq.heappush(self._originals, (*order, original))
                while len(self._originals) > room:
                    heapq.heappop(self._originals)
        if outcome.saved:
            self._found += replace(outcome, saved=None).records(ids, self.class_names)
        # Enough to tell other inputs apart, and far quicker than a digest of them all.
        self._sums.update(inputs.flatten(1).sum(1).float().cpu().numpy().tobytes())
        self.records += records
        self.details += by_input(outcome.details)
        self._results.append(result)

    def finish(
        self, manifest: Mapping[str, Any], summary: Mapping[str, Any], exhibits: Mapping[str, Any]
    ) -> Run:
        originals, boxes = {}, []
        for _, place, original in self._originals:
            self.records[-place].original = name = f"originals/{-place}"
            originals[name] = original
        if isinstance(self.records[0], SceneRecord):  # Each image may have a size of its own.
            examples: Any = [image for result in self._results for image in result.adversarial]
            result = Result.joined([replace(r, adversarial=r.success) for r in self._results])
            result = replace(result, adversarial=examples)
            for record, details in zip(self.records, self.details, strict=True):
                boxes += boxes_of(record.id, details, self.class_names)
        else:
            result = Result.joined(self._results)
        known = {"identity": {"data": SUMS + self._sums.hexdigest()}, **manifest}
        known["settings"] = known["settings"] | {"levels": result.levels}
        images = HeldImages(result.adversarial, self._places, originals)
        run = Run(
            known, dict(summary), self.records, images, boxes, result=result, exhibits=exhibits
        )
        if not self._found:
            return run
        others = originals | self._saved
        places = {f"found/{place}.npy": place for place in self._places.values()}
        for name, place in places.items():
            self._found[place].image = name
            self._found[place].original = self.records[place].original
        found = replace(run, records=self._found, images=replace(images, places=places))
        return replace(run, images=replace(images, others=others), found=found)
