"""Inputs that are rows of features: in a table, or in an array of two axes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.features import Features
from yoao.data.classes import class_indices
from yoao.data.encoded import Request
from yoao.data.imageset import ImageSet
from yoao.data.paths import image_finder
from yoao.data.pictures import SUFFIXES
from yoao.data.sheet import Sheet
from yoao.data.splits import WHOLE, Splits
from yoao.data.tables import (
    IMAGE_COLUMNS,
    SPLIT_COLUMNS,
    Columns,
    Entry,
    class_index,
    key,
    rows_by_split,
)
from yoao.data.truths import TRUTH_COLUMNS, truth_in

ID_COLUMNS = "id", "name", "index", "", "unnamed0"  # The last two are what pandas writes.
TOTALS = "total", "totals", "grandtotal", "sum", "mean", "average"
ROWS_SEEN = 30
LARGEST_EXACT = 2**24  # of the whole numbers in single precision


def feature_sheet(path: Path, columns: Columns) -> Sheet | None:
    """The table, if its rows are the inputs themselves and name no images."""
    if columns.features or columns.extras or columns.ranges:
        return Sheet.read(path)
    try:
        sheet = Sheet.read(path)
    except InputError:
        if lines_of_numbers(path):
            raise
        return None  # The reader of label tables says what is wrong.
    cells = [cell.lower() for row in sheet.rows[:ROWS_SEEN] for cell in row]
    named = sheet.among(IMAGE_COLUMNS)
    if columns.image or any(cell.endswith(tuple(SUFFIXES)) for cell in cells):
        return None
    if any(key(sheet.names[column]) not in ID_COLUMNS for column in named):
        return None
    others = set(range(len(sheet.names))) - {*sheet.among((*ID_COLUMNS, *TRUTH_COLUMNS))}
    if sum(map(sheet.is_numeric, others)) < 1 + bool(columns.label):
        return None
    return None if named and image_finder(path.parent)(sheet.rows[0][named[0]]) else sheet


def lines_of_numbers(path: Path) -> bool:
    """Whether a file that is no sound table was plainly meant to hold features."""
    with path.open("rb") as file:
        start = file.read(4096).lower()
    digits = sum(byte in b"0123456789" for byte in start)
    return 2 * digits > len(start) > 0 and not any(s.encode() in start for s in SUFFIXES)


def feature_splits(sheet: Sheet, columns: Columns, labelled: bool) -> Splits:
    path, split = sheet.path, sheet.among(SPLIT_COLUMNS)[:1]
    split = [column for column in split if not sheet.is_numeric(column)]
    chosen = sheet.places(columns.features) if columns.features else None
    further = sheet.places(columns.extras or ())
    truth = sheet.places(columns.label) if columns.label else sheet.among(TRUTH_COLUMNS)
    truth = [column for column in truth if columns.label or column not in (chosen or ())]
    if not columns.label and (len(truth) > 1 or (labelled and not truth)):
        raise InputError(
            f"{path} does not show which of its columns ({', '.join(sheet.names[:40])}) holds the "
            "labels; name it with --label-column, or go without with --labels none."
        )
    ids = [column for column in sheet.among(ID_COLUMNS) if column not in (chosen or ())]
    spoken_for = {*truth, *further, *split, *ids}
    chosen = chosen or [column for column in range(len(sheet.names)) if column not in spoken_for]
    if not chosen or (both := {*chosen} & {*truth}):
        cause = f"has {sheet.names[both.pop()]} as a feature and a label" if chosen else "has none"
        raise InputError(f"{path} {cause}; name the model's features with --features.")
    if texts := [column for column in chosen if not sheet.is_numeric(column)]:
        sheet.refuse(0, texts[0], "which is no number; encode it, or leave it out of --features")
    names = sheet.cells(ids[0]) if ids else []
    if names and key(names[-1]) in TOTALS:  # It would pass for an input, and widen every range.
        sheet.refuse(len(names) - 1, ids[0], "so the row is no input; delete it")
    names = names if all(names) and len({*names}) == len(sheet.rows) else []
    data = from_features(
        path, sheet.numbers(chosen), [sheet.names[k] for k in chosen], columns, names,
        {sheet.names[column]: sheet.typed([column])[:, 0] for column in further},
    )  # fmt: skip

    def read(rows: list[int] | None, request: Request) -> ImageSet:
        # The model cannot be asked how many outputs it has without its extras.
        request = replace(request, model=None) if further else request
        whole = with_labels(data, sheet, truth, columns, request) if truth and labelled else data
        return (whole if rows is None else whole.subset(rows)).limited(request.limit)

    if not split:
        return {WHOLE: partial(read, None)}
    entries = {
        str(row): Entry(sheet.lines[row], "", "", cell)
        for row, cell in enumerate(sheet.cells(split[0]))
    }
    groups = rows_by_split(path, entries)
    return {name: partial(read, list(map(int, rows))) for name, rows in groups.items()}


def with_labels(
    data: ImageSet, sheet: Sheet, chosen: list[int], columns: Columns, request: Request
) -> ImageSet:
    if request.truth:
        return replace(data, truth=truth_in(sheet, chosen, columns, request, data.shape))
    if len(chosen) > 1:
        raise InputError("A classifier has one column of labels; name one, or give --task.")
    cells = sheet.cells(column := chosen[0])
    if "" in cells:
        sheet.refuse(cells.index(""), column, "so the row has no label; fill or delete it")
    if {cell.casefold() for cell in cells} <= {"true", "false"}:
        cells = [str(int(cell.casefold() == "true")) for cell in cells]
    elif sheet.is_numeric(column) and not cells[0].isalpha():
        entries = (Entry(line, "", c, "") for line, c in zip(sheet.lines, cells, strict=True))
        cells = [str(class_index(sheet.path, entry, columns.label_offset)) for entry in entries]
    index, names = class_indices(cells, cells, request.model, data.shape, sheet.path, "label")
    return replace(data, labels=torch.tensor([index[cell] for cell in cells]), class_names=names)


def from_features(
    path: Path, values: Tensor, names: Sequence[str], columns: Columns,
    ids: Sequence[str] | None = None, extras: Mapping[str, Tensor] | None = None,
) -> ImageSet:  # fmt: skip
    """Each feature's range is that of all the rows, unless the file `columns.ranges` has it."""
    x = values.float()
    finite = x.double().where(x.isfinite(), x.nanmedian(0).values.nan_to_num(0))
    (low, high), said = finite.aminmax(dim=0), "each range is that of the column"
    if columns.ranges:
        stated = stated_ranges(columns.ranges, names or [str(k) for k in range(x.shape[1])])
        low, high = (
            end.where(~end.isnan(), own) for end, own in zip(stated, (low, high), strict=True)
        )
        said = f"ranges from {columns.ranges.name}"
        said += ", or else those of the columns" * bool(torch.stack(stated).isnan().any())
    ends = torch.stack([low, high])
    whole = (finite == finite.round()).all(0) & (ends == ends.round()).all(0)
    whole &= ends.abs().amax(0) <= LARGEST_EXACT
    files = [path, *filter(None, [columns.ranges])]
    return ImageSet(
        ids or [str(row) for row in range(len(x))], None, (x.shape[1],), lambda rows: x[list(rows)],
        lambda row: x[row].numpy().tobytes(), f"none; {said}", files=lambda: files, on_grid=False,
        features=Features((low, high), whole, None, names), extras=extras or {},
    )  # fmt: skip


def stated_ranges(path: Path, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """From a table of feature, low and high. What it does not give is NaN."""
    sheet = Sheet.read(path.expanduser())
    if len(sheet.names) < 3:
        raise InputError(f"{path} must have three columns: feature, low and high.")
    named = sheet.among(("low", "min", "minimum"))[:1] + sheet.among(("high", "max", "maximum"))[:1]
    given = sheet.numbers(named if len(named) == 2 else [1, 2], gaps=True)
    ends, places = (
        given.new_full((len(names), 2), torch.nan),
        {key(n): k for k, n in enumerate(names)},
    )
    for row, name in enumerate(sheet.cells(0)):
        if key(name) not in places:
            sheet.refuse(row, 0, f"which is none of the features ({', '.join(names[:40])})")
        if given[row, 0] > given[row, 1]:
            sheet.refuse(row, 0, "whose low is above its high; swap them")
        ends[names.index(name) if name in names else places[key(name)]] = given[row]
    return ends[:, 0], ends[:, 1]
