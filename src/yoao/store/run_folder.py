"""The run folder, as docs/run-folder.md lays it out."""

import csv
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from yoao.errors import InputError, brief
from yoao.store.files import replacing, write_whole
from yoao.store.identity import differences
from yoao.store.images import load_image

FORMAT_VERSION = 1
MANIFEST, SUMMARY, PIECES, LOCK = "run.json", "summary.json", "pools", ".lock"
RESULTS = "results.csv", "images", "originals"
WEIGHTS, CHECKPOINT, PERTURBATION = (
    "model.safetensors",
    "checkpoint.safetensors",
    "perturbation.npy",
)
CONTENTS = {
    "attack": RESULTS,
    "evaluate": RESULTS,
    "compare": (*RESULTS, "compare.csv", "methods"),
    "detect": (*RESULTS, "detections.csv"),
    "train": (WEIGHTS, CHECKPOINT, "history.csv", "evaluation"),
    "universal": (*RESULTS, PERTURBATION, "perturbation.png", CHECKPOINT),
    "reproduce": ("table1.csv", "curves.csv", *(f"figure{number}.png" for number in range(6, 10))),
}
TEXT_COLUMNS = "id", "clean_name", "predicted_name", "label_name", "model"
# A spreadsheet runs a cell that starts with one of these. The quote is there to be reversible.
FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r", "'"


def contents(command: str) -> tuple[str, ...]:
    # The summary goes first, so that a half-cleared folder never looks finished.
    return SUMMARY, PIECES, "report.html", *CONTENTS.get(command, ())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting: Mapping[str, Any] | None = None  # the manifest of a run not yet begun

    def check_usable(self, command: str) -> None:
        """Refuses a folder in which a run would overwrite what is not its own."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; name a folder with --out.")
        ours = (MANIFEST, *contents(self.manifest()["command"])) if self.is_run() else ()
        for name in (*contents(command), MANIFEST):
            if name not in ours and (self.path / name).exists():
                raise InputError(
                    f"{self.path} has a {name} that is no part of a run, and would be "
                    "overwritten; choose a new --out."
                )

    def holds(self, path: Path) -> bool:
        """Whether starting a run here would remove `path`."""
        names = contents(self.manifest()["command"]) if self.is_run() else ()
        return any(path.resolve().is_relative_to((self.path / n).resolve()) for n in names)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock when its process dies."""
        made = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is writing {self.path}; wait for it, or choose a new --out."
            ) from None
        try:
            yield
        finally:
            if made and {path.name for path in self.path.iterdir()} <= {LOCK}:
                shutil.rmtree(self.path, ignore_errors=True)
            lock.release()

    def open(self, manifest: Mapping[str, Any], overwrite: bool) -> None:
        """Goes on with the stored run if it is this one. Nothing is cleared before `begin`."""
        self.check_usable(manifest["command"])
        self._waiting = manifest = json.loads(json.dumps({"program": "yoao", **manifest}))
        if not self.is_run():
            return
        found = list(differences(self.manifest(), manifest))
        if found and not overwrite:
            raise InputError(
                f"{self.path} holds another run ({'; '.join(found[:4])}); "
                "choose a new --out, or add --overwrite."
            )
        if not found and not (overwrite and (self.path / SUMMARY).exists()):
            self._waiting = None
            for draft in self.path.glob(".*.draft"):
                draft.unlink()

    def begin(self) -> None:
        """Replaces any earlier run, once the new one has shown that it works."""
        if self._waiting is None:
            return
        for name in contents(self.manifest()["command"]) if self.is_run() else ():
            if (path := self.path / name).is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        self._write_json(MANIFEST, self._waiting)
        self._waiting = None

    @property
    def resumed(self) -> bool:
        return self._waiting is None

    @property
    def finished(self) -> bool:
        return self.resumed and (self.path / SUMMARY).exists()

    def is_run(self) -> bool:
        try:
            return json.loads((self.path / MANIFEST).read_bytes())["program"] == "yoao"
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def of_method(self, name: str) -> "RunFolder":
        """One method's own run within a comparison."""
        return RunFolder(self.path / "methods" / name)

    def manifest(self) -> dict[str, Any]:
        return self._read_json(MANIFEST)

    def summary(self) -> dict[str, Any]:
        return self._read_json(SUMMARY)

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._write_json(SUMMARY, summary)
        shutil.rmtree(self.path / PIECES, ignore_errors=True)

    def has_piece(self, name: object) -> bool:
        return self.resumed and (self.path / PIECES / f"{name}.json").exists()

    def piece(self, name: object) -> Any:
        return self._read_json(f"{PIECES}/{name}.json")["content"]

    def store_piece(self, name: object, content: Any) -> None:
        """Keeps a finished part of the work, whole or not at all."""
        self._write_json(f"{PIECES}/{name}.json", {"content": content}, indent=None)

    def remembered(self, name: object, compute: Callable[[], Any]) -> Any:
        if not self.has_piece(name):
            content = compute()
            self.begin()
            self.store_piece(name, content)
        return self.piece(name)

    def write_table(
        self, name: str, rows: Iterable[Mapping[str, Any]], header: Iterable[str] = ()
    ) -> None:
        """A `header` is needed only where there may be no rows."""
        # A file name need not be valid Unicode.
        text = {"newline": "", "encoding": "utf-8", "errors": "backslashreplace"}
        with replacing(self.path / name, "w", **text) as file:
            writer = csv.writer(file)
            first = list(islice(rows := iter(rows), 1))
            writer.writerow(header or first[0])
            for row in chain(first, rows):
                writer.writerow(
                    f"'{cell}"
                    if column in TEXT_COLUMNS and cell.startswith(FORMULA_STARTS)
                    else cell
                    for column, cell in row.items()
                )

    def rows(self, name: str = "results.csv") -> Iterator[dict[str, str]]:
        with (self.path / name).open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                yield row | {c: row[c].removeprefix("'") for c in TEXT_COLUMNS if c in row}

    def load_image(self, name: str, bounds: tuple[float, float]) -> Tensor:
        return load_image(self.path, name, bounds)

    def _write_json(self, name: str, content: Mapping[str, Any], indent: int | None = 2) -> None:
        versioned = {"format_version": FORMAT_VERSION, **content}
        text = json.dumps(versioned, indent=indent, allow_nan=False)
        write_whole(self.path / name, f"{text}\n".encode())

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            content: dict[str, Any] = json.loads((self.path / name).read_bytes())
            version = content["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path / name} is damaged ({brief(error)}); delete it, and run again."
            ) from error
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer yoao; upgrade to read it.")
        return content
