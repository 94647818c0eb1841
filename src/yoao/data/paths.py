"""From an image's name, as a table gives it, to its file."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from yoao.core.errors import InputError
from yoao.data.folders import find_images

ELSEWHERE = r"/|~|\.\./|\w+:"  # how a path starts that does not lie below the table's folder


def loose(name: str) -> str:
    # A spreadsheet drops the zeros in front of a number.
    return normalize("NFKC", name).casefold().lstrip("0")


def tails(name: str) -> list[str]:
    """a/b/c.png, b/c.png and c.png."""
    parts = name.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def image_finder(root: Path) -> Callable[[str], list[str]]:
    """From a cell to the files that it could mean: a path, or a name with or without its suffix."""

    @cache
    def index() -> dict[str, list[str]]:
        files = defaultdict(list)
        for name in find_images(root):
            for tail in {*tails(name), *(tail.rpartition(".")[0] for tail in tails(name))}:
                files[loose(tail)].append(name)
        return files

    def find(cell: str) -> list[str]:
        name = PurePosixPath(cell.replace("\\", "/")).as_posix()
        if os.path.isfile(root / name):  # noqa: PTH113 (Path's raises for a name that is too long)
            return [name]
        for tail in tails(name):
            if found := index().get(loose(tail), []):
                # The folders that were dropped may only be those that led to `root`, or to the
                # images on another machine. Else cat/1.png could be taken for dog/1.png.
                whole = [file for file in found if loose(tail) in (loose(file), loose(stem(file)))]
                one_folder = re.match(ELSEWHERE, name) and len(folders()) == 1
                return found if tail == name or one_folder else whole
        return []

    @cache
    def folders() -> set[str]:
        return {name.rpartition("/")[0] for names in index().values() for name in names}

    return find


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def located(path: Path) -> Path:
    """As typed, or with its accents composed or decomposed, as macOS stores them."""
    text = os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user)
    for form in text, normalize("NFC", text), normalize("NFD", text):
        if os.path.exists(form):  # noqa: PTH110
            return Path(form)
    raise InputError(f"There is no file or folder {path}; check the path.")


def path_and_split(path: Path) -> tuple[Path, str]:
    """`pets:train` names a split of `pets`, unless there is a file of that very name."""
    start, colon, split = str(path).rpartition(":")
    try:
        return located(path), ""
    except InputError:
        if not (start and colon):
            raise
        with suppress(InputError):
            return located(Path(start)), split
        raise
