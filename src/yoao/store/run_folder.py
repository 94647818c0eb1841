"""The run folder, as docs/run-folder.md lays it out."""

import csv
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from operator import index
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.data.outputs import LOCK, MANIFEST, PIECES, SUMMARY, contents, outputs_in
from yoao.store.files import remove, replacing, write_whole
from yoao.store.identity import differences
from yoao.store.images import load_image

FORMAT_VERSION = 1
REPLACEMENT, EXHIBITS = ".replacement", "originals/exhibits.json"
# What reading an edited file can raise.
DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    csv.Error,
)
TEXT_COLUMNS = "id", "clean_name", "predicted_name", "label_name", "model"
# A spreadsheet runs a cell that starts with one of these. The quote is there to be reversible.
FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r", "'"


def as_text_cell(text: str) -> str:
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text


class RunFolder:
    """A run that replaces another is written beside it, and takes its place only when finished."""

    def __init__(self, path: Path, whole: "RunFolder | None" = None) -> None:
        self._place, self._whole = path, whole
        self.replaces = False  # whether an earlier run still stands in `home`
        self.found_finished = False  # by an earlier process
        self._waiting: Mapping[str, Any] | None = None  # the manifest of a run not yet begun

    @property
    def home(self) -> Path:
        return self._whole.path / self._place if self._whole else self._place

    @property
    def path(self) -> Path:
        """Where this run's files are now. It changes at `open` and at `finish`."""
        return self.home / REPLACEMENT if self.replaces else self.home

    def part(self, name: str) -> "RunFolder":
        """A run within this one, which moves with it."""
        return RunFolder(Path(name), self)

    def check_usable(self, names: Iterable[str]) -> None:
        """Refuses a folder in which a run would overwrite what is not its own."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; name a folder with --out.")
        ours = outputs_in(self.path)
        for name in names:
            if name not in ours and (self.path / name).exists():
                raise InputError(
                    f"{self.path} has a {name} that is no part of a run, and would be "
                    "overwritten; choose a new --out."
                )

    def removal_test(self, written: Iterable[str]) -> Callable[[Path], bool]:
        """Tells whether a run that writes these names here could remove a path."""
        names = {REPLACEMENT, *outputs_in(self.home), *written}

        def within(path: Path) -> bool:
            # Links can lead into the run or out of it, and some file systems ignore case.
            parent = path.parent
            if path.name.lower() in names and parent.exists() and parent.samefile(self.home):
                return True
            if parent != path and enclosing(parent):
                return True
            return path.is_symlink() and path.exists() and within(path.resolve())

        enclosing = cache(within)
        return lambda path: within(path.absolute())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock when its process dies."""
        made = not self.home.exists()
        self.home.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.home / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is writing {self.home}; wait for it, or choose a new --out."
            ) from None
        try:
            if self.has_finished_replacement:
                self._move_in()
            yield
        finally:
            if made and {path.name for path in self.home.iterdir()} <= {LOCK}:
                shutil.rmtree(self.home, ignore_errors=True)
            lock.release()

    def open(self, manifest: Mapping[str, Any], overwrite: bool) -> None:
        """Goes on with a stored run if it is this one. Nothing is written before `begin`."""
        self._waiting = manifest = json.loads(json.dumps({"program": "yoao", **manifest}))
        if self._whole and not self._whole.resumed:
            return
        self.check_usable(contents(manifest["command"], manifest["model"]))
        if not self.is_run():
            return
        found = self._differences(manifest)
        if found and not overwrite:
            raise InputError(
                f"{self.path} holds another run ({'; '.join(found[:4])}); "
                "choose a new --out, or add --overwrite."
            )
        if found or (overwrite and (self.path / SUMMARY).exists()):
            self.replaces = True
            if not self.is_run() or self._differences(manifest):
                return
        self._waiting, self.found_finished = None, (self.path / SUMMARY).exists()
        for draft in self.path.glob(".*.draft"):
            draft.unlink()

    def _differences(self, manifest: Mapping[str, Any]) -> list[str]:
        stored = self.manifest()
        try:
            found = list(differences(stored, manifest))
            if not found and "pool_size" in manifest and index(stored["pool_size"]) < 1:
                raise ValueError("chunk_size is not positive")
            return found
        except DAMAGE as error:
            return [f"its {MANIFEST} is damaged: {brief(error)}"]

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Once a run is `found_finished`, only its files are read, so an error lies in them."""
        try:
            yield
        except DAMAGE as error:
            if isinstance(error, InputError) or not self.found_finished:
                raise
            raise InputError(
                f"{self.home} is damaged or was edited ({brief(error)}); "
                "run its command again with --overwrite."
            ) from error

    def begin(self) -> None:
        """Stores the manifest, once the run has something to keep."""
        if self._waiting is None:
            return
        if self._whole:
            self._whole.begin()
        if self.replaces:  # An attempt with other settings may have been left unfinished.
            remove(self.path / MANIFEST)
            remove(self.path)
        self._write_json(MANIFEST, self._waiting)
        self._waiting = None

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._write_json(SUMMARY, summary)
        shutil.rmtree(self.path / PIECES, ignore_errors=True)
        if self.replaces:
            self.replaces = False
            self._move_in()

    @property
    def has_finished_replacement(self) -> bool:
        """True only if a process died within `finish`. Taking the lock completes its work."""
        return (self.home / REPLACEMENT / SUMMARY).exists()

    def _move_in(self) -> None:
        """Can be taken up after any step: the manifest moves first, and the summary last."""
        new = self.home / REPLACEMENT
        if (new / MANIFEST).exists():
            for name in outputs_in(self.home):
                if name != MANIFEST:
                    remove(self.home / name)
            (new / MANIFEST).replace(self.home / MANIFEST)
        for path in sorted(new.glob("[!.]*"), key=lambda path: path.name == SUMMARY):
            path.replace(self.home / path.name)
        remove(new)

    @property
    def resumed(self) -> bool:
        return self._waiting is None

    @property
    def finished(self) -> bool:
        return self.resumed and (self.path / SUMMARY).exists()

    def is_run(self) -> bool:
        return bool(outputs_in(self.path))

    def of_method(self, name: str) -> "RunFolder":
        """One method's own run within a comparison."""
        return self.part(f"methods/{name}")

    def manifest(self) -> dict[str, Any]:
        return self._read_json(MANIFEST)

    def summary(self) -> dict[str, Any]:
        return self._read_json(SUMMARY)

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
            writer.writerow(map(as_text_cell, header or first[0]))
            for row in chain(first, rows):
                writer.writerow(
                    as_text_cell(cell) if column in TEXT_COLUMNS else cell
                    for column, cell in row.items()
                )

    def rows(self, name: str = "results.csv") -> Iterator[dict[str, str]]:
        with (self.path / name).open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                yield row | {c: row[c].removeprefix("'") for c in TEXT_COLUMNS if c in row}

    def exhibits(self) -> dict[str, Any]:
        """By id, what the report shows of some inputs beyond their images."""
        return self._read_json(EXHIBITS)["inputs"] if (self.path / EXHIBITS).exists() else {}

    def store_exhibits(self, exhibits: Mapping[str, Any]) -> None:
        if exhibits:
            self._write_json(EXHIBITS, {"inputs": exhibits}, indent=None)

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
