"""A table of named columns of numbers, as people and spreadsheets save it."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.data.tables import HEADER_WITHIN, NUMBER, NoTableError, key, read_text, records

DELIMITERS = ";\t|, "  # The first wins a tie, since the last two also stand within cells.
WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# By the decimal mark: a number whose thousands are set apart by the other one.
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


@dataclass(frozen=True)
class Sheet:
    path: Path
    names: list[str]  # "1", "2" and so on without a header
    lines: list[int]
    rows: list[list[str]]
    delimiter: str

    @classmethod
    def read(cls, path: Path) -> "Sheet":
        text = read_text(path)
        try:
            delimiter = max(DELIMITERS, key=lambda mark: agreement(text, mark))
            found = list(records(text, delimiter))
        except csv.Error as error:
            raise NoTableError(f"{path} cannot be read ({error}); check its quotes.") from error
        start, names = header_of([cells for _, cells in found[:HEADER_WITHIN]])
        # Spreadsheets leave empty columns, and files that were joined repeat their header.
        body = [(line, cells) for line, cells in found[start:] if trimmed(cells) != trimmed(names)]
        if not body:
            raise NoTableError(f"{path} has no rows under a header; list an input in each.")
        for line, cells in body:
            if any(cells[len(names) :]):
                raise InputError(
                    f"{path}, line {line}: there are more cells than columns; "
                    f"put quotes around a cell that holds {delimiter!r}."
                )
            cells += [""] * (len(names) - len(cells))
        used = [k for k, name in enumerate(names) if name or any(cells[k] for _, cells in body)]
        rows = [[cells[k] for k in used] for _, cells in body]
        return cls(path, [names[k] for k in used], [line for line, _ in body], rows, delimiter)

    def place(self, name: str) -> int:
        found = [k for k, own in enumerate(self.names) if own == name.strip()]
        found = found or [k for k, own in enumerate(self.names) if key(own) == key(name)]
        if len(found) != 1:
            raise InputError(
                f"{self.path} has {'several columns' if found else 'no column'} named {name!r}; "
                f"its columns are {', '.join(self.names[:40])}."
            )
        return found[0]

    def places(self, names: str | Iterable[str]) -> list[int]:
        """Of a list of names, or of names with commas between them."""
        if isinstance(names, str):
            names = [names] if names in self.names else names.split(",")
        return [self.place(name) for name in names]

    def among(self, keys: Iterable[str]) -> list[int]:
        """The columns that have one of those usual names, in that order."""
        return [k for wanted in keys for k, name in enumerate(self.names) if key(name) == wanted]

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def is_numeric(self, column: int) -> bool:
        """Whether most of its filled cells are numbers."""
        cells = list(filter(None, self.cells(column)))
        return 2 * sum(map(is_number, cells)) > len(cells)

    def numbers(self, columns: Sequence[int], gaps: bool = False) -> Tensor:
        """In double precision. With `gaps`, an empty cell is NaN."""
        values = [
            [math.nan if gaps and not row[k] else self._number(place, k) for k in columns]
            for place, row in enumerate(self.rows)
        ]
        return torch.tensor(values, dtype=torch.float64)

    def typed(self, columns: Sequence[int], gaps: bool = False) -> Tensor:
        """As `numbers`, but integers if all are whole, since those may serve as indices."""
        values = self.numbers(columns, gaps)
        whole = (values == values.round()).all() and values.abs().max() < 2**53
        return values.long() if whole else values.float()

    def refuse(self, row: int, column: int, cause: str) -> NoReturn:
        raise InputError(
            f"{self.path}, line {self.lines[row]}: {self.names[column]} is "
            f"{repr(cell) if (cell := self.rows[row][column]) else 'empty'}, {cause}."
        )

    def _number(self, row: int, column: int) -> float:
        cell = plain(self.rows[row][column])
        if cell.casefold() in WORDS:
            return WORDS[cell.casefold()]
        mark = self._decimal_mark
        if mark is None and re.search("[.,]", cell):
            self.refuse(
                row, column, "in which the mark may set apart decimals or thousands; save the "
                "table with decimal points and without thousands marks",
            )  # fmt: skip
        if mark and GROUPED[mark].fullmatch(cell):
            cell = cell.replace("," if mark == "." else ".", "")
        elif mark == "," and "." in cell:
            self.refuse(row, column, "but other cells have decimal commas; write them one way")
        try:
            if re.fullmatch(NUMBER, cell):
                return float(cell.replace(",", ".") if mark == "," else cell)
        except ValueError:
            pass
        self.refuse(row, column, "which is no number; give the value that the model takes")

    @cached_property
    def _decimal_mark(self) -> str | None:
        """By the first number that can be read only one way. None if none tells."""
        marks = set()
        for cell in (plain(cell) for row in self.rows for cell in row):
            if re.fullmatch(NUMBER, cell) and (own := re.findall("[.,]", cell)):
                other = "," if own[-1] == "." else "."
                if len(own) > 1 and len(set(own)) == 1:  # as in 1,234,567, but not in a date
                    if GROUPED[other].fullmatch(cell):
                        return other
                elif len(own) > 1 or not GROUPED[other].fullmatch(cell):
                    return own[-1]
                marks.add(own[-1])
        # Whoever writes decimal commas sets cells apart by something else, mostly a semicolon.
        return None if "," in marks or (marks and self.delimiter == ";") else "."


def plain(cell: str) -> str:
    """Without a typeset minus, or spaces and apostrophes between thousands."""
    return re.sub(r"(?<=\d)[ \u00a0\u202f'’](?=\d{3}\b)", "", cell).replace("−", "-")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, plain(cell))) or cell.casefold() in WORDS


def trimmed(cells: Sequence[str]) -> list[str]:
    return list(cells[: max((k + 1 for k, cell in enumerate(cells) if cell), default=0)])


def agreement(text: str, delimiter: str) -> int:
    """How many of the first lines this splits into the same number of cells."""
    widths = Counter(len(cells) for _, cells in islice(records(text, delimiter), HEADER_WITHIN))
    # Words in a title have spaces between them, and there may be only one column.
    return max((count for width, count in widths.items() if width > 1), default=0) - (
        delimiter == " "
    )


def header_of(rows: Sequence[list[str]]) -> tuple[int, list[str]]:
    """Where the body starts, and the columns' names. A title above them fills fewer cells."""
    if not rows:
        return 0, []
    filled = [sum(map(bool, cells)) for cells in rows]
    usual = Counter(filled[::-1]).most_common(1)[0][0]
    # pandas leaves its index without a name.
    first = next(n for n, count in enumerate(filled) if count >= usual - (not rows[n][0]))
    cells = rows[first]
    counting = trimmed(cells) == [str(k) for k in range(len(trimmed(cells)))] and len(cells) > 3
    below = rows[first + 1] if rows[first + 1 :] else []
    # A header has a word above some number, or else words alone.
    words = [bool(cell) and not is_number(cell) for cell in cells]
    above_number = any(word and is_number(cell) for word, cell in zip(words, below, strict=False))
    if counting or above_number or not cells[0] or all(words[: len(trimmed(cells))]):
        return first + 1, cells
    return first, [str(k + 1) for k in range(len(trimmed(cells)))]
