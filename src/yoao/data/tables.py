"""A table of images and their labels, as people and spreadsheets save it."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import torch

from yoao.data.classes import class_indices
from yoao.data.encoded import Labels, Request, from_encoded
from yoao.data.folders import find_images
from yoao.data.imageset import ImageSet
from yoao.data.pictures import SUFFIXES
from yoao.errors import InputError

TABLE_SUFFIXES = ".csv", ".tsv", ".txt"
# The first that a table has is the image's column. Two label columns would be a guess.
IMAGE_COLUMNS = (
    "imagepath", "filepath", "path", "filename", "file", "imagefile", "imagename", "image", "img",
    "imageid", "id", "name",
)  # fmt: skip
LABEL_COLUMNS = (
    "label",
    "labels",
    "truelabel",
    "class",
    "classid",
    "classname",
    "category",
    "target",
)
DELIMITERS = ",;\t| "
NUMBER = r"[-+]?[\d.,]+([eE][-+]?\d+)?"
HEADER_WITHIN = 30  # lines


@dataclass(frozen=True)
class Columns:
    image: str | None = None
    label: str | None = None
    label_offset: int = 0


@dataclass(frozen=True)
class Entry:
    line: int
    image: str
    label: str


def from_table(path: Path, root: Path, columns: Columns, request: Request) -> ImageSet:
    """The images are found below `root`."""
    entries, find = list(read_entries(path, columns)), image_finder(root)
    if not entries:
        raise InputError(f"{path} has no rows under its header; list an image and a label in each.")
    lines: dict[str, int] = {}
    for entry in entries:
        found = find(entry.image)
        if len(found) != 1:
            cause = f"could be {found[0]} or {found[1]}" if found else f"is no image in {root}"
            raise InputError(
                f"{path}, line {entry.line}: {entry.image!r} {cause}; give each image's path, "
                "or name the images' folder as --data and this table as --labels."
            )
        if lines.setdefault(found[0], entry.line) != entry.line:
            raise InputError(
                f"{path} lists {found[0]} on lines {lines[found[0]]} and {entry.line}; keep one."
            )
    ids = list(lines)

    def labels_for(shape: Sequence[int]) -> Labels:
        cells = [entry.label for entry in entries]
        if 2 * sum(bool(re.fullmatch(NUMBER, cell)) for cell in cells) > len(cells):
            cells = [str(class_index(path, entry, columns.label_offset)) for entry in entries]
        elif columns.label_offset:
            raise InputError(f"The labels in {path} are names; leave --label-offset out.")
        index, names = class_indices(cells, cells, request.model, shape, path, "label")
        return torch.tensor([index[cell] for cell in cells]), names

    data = from_encoded(root, ids, lambda row: root / ids[row], labels_for, request)
    return data.reading(lambda: (path, *(root / name for name in ids)))


def class_index(path: Path, entry: Entry, offset: int) -> int:
    # A spreadsheet may write 4 as 4.0 or 4.00E+00, but 1.000 could be a thousand.
    if re.fullmatch(r"[-+]?\d{1,9}([.,]0{1,2}|([.,]\d+)?[eE]\+?0?\d)?", entry.label):
        number = Decimal(entry.label.replace(",", "."))
        if number == int(number) and number + offset >= 0:
            return int(number) + offset
    raise InputError(
        f"{path}, line {entry.line}: the label {entry.label!r} is no class index; "
        "use whole numbers that start at 0 once --label-offset is added."
    )


def read_entries(path: Path, columns: Columns) -> Iterator[Entry]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8.") from error
    try:
        delimiter, header, image, label = find_layout(path, text, columns)
        for line, cells in records(text, delimiter):
            if header and (line <= header[0] or cells == header[1]):
                continue
            if header and any(cells[len(header[1]) :]):
                raise InputError(
                    f"{path}, line {line}: there are more cells than columns; "
                    f"put quotes around a cell that holds {delimiter!r}."
                )
            cells += [""] * (max(image, label) + 1 - len(cells))
            if not (cells[image] and cells[label]):
                missing = "label" if cells[image] else "image"
                raise InputError(f"{path}, line {line}: there is no {missing}; fill or delete it.")
            yield Entry(line, cells[image], cells[label])
    except csv.Error as error:
        raise InputError(f"{path} cannot be read ({error}); check its quotes.") from error


def records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def find_layout(
    path: Path, text: str, columns: Columns
) -> tuple[str, tuple[int, list[str]] | None, int, int]:
    """The delimiter, the header and its line, and the places of the two columns."""

    def key(name: str) -> str:
        return re.sub(r"[\W_]+", "", name).casefold()

    image_names = [key(columns.image)] if columns.image else IMAGE_COLUMNS
    label_names = [key(columns.label)] if columns.label else LABEL_COLUMNS
    start = "\n".join(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN])
    for delimiter in DELIMITERS:
        for line, cells in records(start, delimiter):
            keys = [key(cell) for cell in cells]
            images = [name for name in image_names if name in keys]
            labels = [place for place, name in enumerate(keys) if name in label_names]
            if images and (len(labels) > 1 or (labels and keys.count(images[0]) > 1)):
                raise InputError(
                    f"{path} has several columns that could be meant ({', '.join(cells)}); give "
                    "them different names, and choose with --image-column and --label-column."
                )
            if images and labels:
                return delimiter, (line, cells), keys.index(images[0]), labels[0]
    for delimiter in DELIMITERS * (columns.image is None and columns.label is None):
        rows = [cells for _, cells in islice(records(start, delimiter), HEADER_WITHIN)]
        if rows and all(len(r) == 2 and Path(r[0]).suffix.lower() in SUFFIXES for r in rows):
            return delimiter, None, 0, 1
    raise InputError(
        f"{path} has no header with a column {columns.image or 'of images'} and a column "
        f"{columns.label or 'of labels'} (it starts with {text.strip()[:60]!r}); "
        "name them with --image-column and --label-column."
    )


def image_finder(root: Path) -> Callable[[str], list[str]]:
    """From a cell to the files that it could mean: a path, or a name with or without its suffix."""

    def loose(name: str) -> str:
        # A spreadsheet drops the zeros in front of a number.
        return normalize("NFC", name).casefold().lstrip("0")

    @cache
    def index() -> dict[str, list[str]]:
        files = defaultdict(list)
        for name in find_images(root):
            parts = name.split("/")
            tails = ["/".join(parts[first:]) for first in range(len(parts))]
            for tail in {*tails, *(tail.rpartition(".")[0] for tail in tails)}:
                files[loose(tail)].append(name)
        return files

    def find(cell: str) -> list[str]:
        name = PurePosixPath(cell.replace("\\", "/")).as_posix()
        return [name] if (root / name).is_file() else index().get(loose(name), [])

    return find
