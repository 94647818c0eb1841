"""A table of images and their labels, as people and spreadsheets save it."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from unicodedata import normalize

import torch
from charset_normalizer import from_bytes

from yoao.core.errors import InputError
from yoao.data.classes import class_indices
from yoao.data.encoded import Labels, Request, from_files
from yoao.data.folders import top_folder
from yoao.data.imageset import ImageSet
from yoao.data.paths import image_finder
from yoao.data.pictures import SUFFIXES
from yoao.data.splits import Splits, by_path, kind_of

TABLE_SUFFIXES = ".csv", ".tsv", ".txt"
WORKBOOK_SUFFIXES = ".xlsx", ".xls", ".ods"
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
SPLIT_COLUMNS = "split", "subset", "set", "dataset", "partition", "usage"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
DELIMITERS = ",;\t| "
NUMBER = r"[-+]?[\d.,]+([eE][-+]?\d+)?"
LARGEST_OFFSET = 10**9  # beyond any count of classes, and far from overflowing a label
HEADER_WITHIN = 30  # lines


@dataclass(frozen=True)
class Columns:
    image: str | None = None
    label: str | None = None
    label_offset: int = 0
    features: Sequence[str] | None = None  # of a table whose rows are the inputs
    extras: Sequence[str] | None = None
    ranges: Path | None = None  # a table of those features' lows and highs
    lists_tags: bool = False  # whether a single column of labels lists each input's tags

    def __post_init__(self) -> None:
        if abs(self.label_offset) > LARGEST_OFFSET:
            raise InputError(
                f"The label offset is over {LARGEST_OFFSET:,}; give -1 if labels count from 1."
            )


@dataclass(frozen=True)
class Entry:
    line: int
    image: str
    label: str
    split: str


class NoTableError(InputError):
    """The file gives no columns of images and labels, so it may not be meant to."""


def table_splits(
    tables: Sequence[Path], root: Path, columns: Columns, stated: bool = False
) -> Splits:
    """Of a table for each split, or of one. The images are found below `root`.

    `stated` is for tables that the user did not name.
    """
    parts: dict[str, tuple[Path, dict[str, Entry]]] = {}
    for table in tables:
        rows = listed(table, root, columns)
        groups = {table.stem: list(rows)} if len(tables) > 1 else rows_by_split(table, rows)
        parts |= {name: (table, {n: rows[n] for n in ids}) for name, ids in groups.items()}
    every = [entry.label for _, rows in parts.values() for entry in rows.values()]
    numbers = 2 * sum(bool(re.fullmatch(NUMBER, cell)) for cell in every) > len(every)

    def read(table: Path, rows: dict[str, Entry], request: Request) -> ImageSet:
        def labels_for(shape: Sequence[int]) -> Labels:
            cells = [entry.label for entry in rows.values()]
            if numbers:
                cells = [str(class_index(table, e, columns.label_offset)) for e in rows.values()]
            elif columns.label_offset:
                raise InputError(f"The labels in {table} are names; leave --label-offset out.")
            index, names = class_indices(cells, every, request.model, shape, table, "label")
            return torch.tensor([index[cell] for cell in cells]), names

        data = from_files(root, list(rows), labels_for, request).reading(lambda: tables)
        said = [f"the images and labels in {table.name}"] * stated
        return replace(data, choices=(*said, *data.choices))

    return {name: partial(read, *part) for name, part in parts.items()}


def rows_by_split(table: Path, rows: dict[str, Entry]) -> dict[str, list[str]]:
    """By the table's own column of splits, or by the images' folders."""
    if len({kind_of(entry.split) for entry in rows.values()} - {None}) > 1:
        groups, spellings = defaultdict(list), dict[str, str]()
        for name, entry in rows.items():
            if not kind_of(entry.split):
                raise InputError(
                    f"{table}, line {entry.line}: {entry.split!r} is no split; "
                    "write train, validation or test, or delete the row."
                )
            groups[spellings.setdefault(key(entry.split), entry.split)].append(name)
        return groups
    (folder, *others) = {top_folder(name) for name in rows}
    return {folder: list(rows)} if kind_of(folder) and not others else by_path(list(rows))


def listed(path: Path, root: Path, columns: Columns) -> dict[str, Entry]:
    return located_images(path, root, read_entries(path, columns))


def located_images(path: Path, root: Path, entries: Iterable[Entry]) -> dict[str, Entry]:
    """Each row under its image's path."""
    find, rows = image_finder(root), dict[str, Entry]()
    for entry in entries:
        found, kind = find(entry.image), kind_of(entry.split or path.stem)
        # Each split's images may be numbered from 1.
        found = [name for name in found if kind and kind_of(top_folder(name)) == kind] or found
        if len(found) != 1:
            cause = f"could be {found[0]} or {found[1]}" if found else f"is no image in {root}"
            raise InputError(
                f"{path}, line {entry.line}: {entry.image!r} {cause}; give each image's path, "
                "or name the images' folder as --data and this table as --labels."
            )
        if (first := rows.setdefault(found[0], entry)) is not entry:
            raise InputError(
                f"{path} lists {found[0]} on lines {first.line} and {entry.line}; keep one."
            )
    if not rows:
        raise InputError(f"{path} has no rows under its header; list an image and a label in each.")
    return rows


def class_index(path: Path, entry: Entry, offset: int) -> int:
    # A spreadsheet may write 4 as 4.0 or 4.00E+00, but 1.000 could be a thousand.
    if re.fullmatch(r"[-+]?\d{1,9}([.,]0{1,2}|([.,]\d+)?[eE]\+?0?\d)?", entry.label):
        number = Decimal(entry.label.replace(",", "."))
        if number == int(number) and number + offset >= 0:
            return int(number) + offset
    raise InputError(
        f"{path}, line {entry.line}: the label {entry.label!r} is no class index; "
        "use whole numbers that start at 0 once --label-offset is added, or give a --task."
    )


def read_text(path: Path) -> str:
    """In any of the encodings that Excel saves."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise InputError(f"{path} is a workbook; save its sheet as CSV.")
    # File names are no prose, so none may be turned down as looking garbled.
    fitting = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=math.inf)
    # Any bytes are Windows-1252, and a few signs among numbers do not tell it from UTF-8.
    found = next((m for m in fitting if m.encoding == "utf_8" and "\0" not in str(m)), None)
    found = fitting.best() if found is None else found
    if found is None:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; save it as CSV UTF-8.")
    return re.sub(r"\r\n?", "\n", str(found))


def read_entries(path: Path, columns: Columns) -> Iterator[Entry]:
    text = read_text(path)
    try:
        delimiter, header, image, label = find_layout(path, text, columns)
        names = [key(cell) for cell in header[1]] if header else []
        split = next((names.index(name) for name in SPLIT_COLUMNS if name in names), None)
        for line, cells in records(text, delimiter):
            if header and (line <= header[0] or cells == header[1]):
                continue
            if header and any(cells[len(header[1]) :]):
                raise InputError(
                    f"{path}, line {line}: there are more cells than columns; "
                    f"put quotes around a cell that holds {delimiter!r}."
                )
            cells += [""] * (len(names) - len(cells) if header else 1)
            if not (cells[image] and cells[label]):
                missing = "label" if cells[image] else "image"
                raise InputError(f"{path}, line {line}: there is no {missing}; fill or delete it.")
            yield Entry(line, cells[image], cells[label], "" if split is None else cells[split])
    except csv.Error as error:
        raise NoTableError(f"{path} cannot be read ({error}); check its quotes.") from error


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
    raise NoTableError(
        f"{path} has no header with a column {columns.image or 'of images'} and a column "
        f"{columns.label or 'of labels'} (it starts with {text.strip()[:60]!r}); "
        "name them with --image-column and --label-column, or for tags or values give --task."
    )


def key(name: str) -> str:
    return re.sub(r"[\W_]+", "", normalize("NFC", name)).casefold()
