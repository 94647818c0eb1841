"""What a run reads, so that it never removes that, or takes its own output for data."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch

from yoao.core.errors import InputError
from yoao.data.outputs import contents
from yoao.store.run_folder import RunFolder

_watchers: list[set[str]] = []


@contextmanager
def taken(folder: RunFolder, command: str, model: str, named: Iterable[Path]) -> Iterator[None]:
    """Holds the folder for this run, unless writing it would harm a file that is not the run's."""
    folder.check_usable(contents(command, model))
    with folder.locked(), folder.showing():
        keep_apart(named, folder, command, model)
        yield


def keep_apart(paths: Iterable[Path], folder: RunFolder, command: str, model: str = "") -> None:
    if path := next(filter(folder.removal_test(contents(command, model)), paths), None):
        raise InputError(
            f"This run reads {path}, which is part of the run in {folder.home}; choose a new --out."
        )


def paths_in(spec: str) -> Iterator[Path]:
    """As in FILE.pt2, FILE.py:FUNCTION, hf:FOLDER and timm:local-dir:FOLDER."""
    parts = spec, *spec.rpartition(":")[::2], spec.partition(":")[2]
    return map(Path, filter(os.path.exists, map(os.path.expanduser, parts)))


@contextmanager
def files_opened() -> Iterator[set[str]]:
    """Those that Python opens meanwhile, such as a model's modules and what its code loads."""
    opened: set[str] = set()
    reader: Any = safetensors.torch
    safe_open = reader.safe_open

    def noting(filename: str | os.PathLike[str], *arguments: Any, **options: Any) -> Any:
        opened.add(os.fspath(filename))
        return safe_open(filename, *arguments, **options)

    _listen()
    _watchers.append(opened)
    # `load_file`, the usual way to read a run's weights, opens its file outside Python.
    reader.safe_open = noting
    try:
        yield opened
    finally:
        reader.safe_open = safe_open
        _watchers.pop()


@cache
def _listen() -> None:
    """Python cannot remove an audit hook, so there is one for good."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if _watchers and event == "open" and not isinstance(arguments[0], int):
            _watchers[-1].add(os.fsdecode(arguments[0]))

    sys.addaudithook(note)
