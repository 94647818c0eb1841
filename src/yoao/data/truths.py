"""The truth of a task that is no classification, from a table's columns or from lists of tags."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.data.classes import class_indices, count_classes, look_up
from yoao.data.encoded import Request, from_files
from yoao.data.imageset import ImageSet, Truth
from yoao.data.sheet import Sheet
from yoao.data.splits import Splits
from yoao.data.tables import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    SPLIT_COLUMNS,
    Columns,
    Entry,
    located_images,
    rows_by_split,
)

TRUTH_COLUMNS = *LABEL_COLUMNS, "tags", "value", "y"
TAG_SEPARATORS = r"[|;,]"  # If no cell has one, spaces set the tags apart.


def value_table_splits(table: Path, root: Path, columns: Columns) -> Splits:
    """A row for each image below `root`, with its tags or values."""
    sheet = Sheet.read(table)
    images = sheet.places([columns.image]) if columns.image else sheet.among(IMAGE_COLUMNS)
    if not images:
        raise InputError(f"{table} has no column of images; name it with --image-column.")
    split = sheet.among(SPLIT_COLUMNS)[:1]
    others = [k for k in range(len(sheet.names)) if k not in images + split and sheet.names[k]]
    chosen = sheet.places(columns.label) if columns.label else sheet.among(TRUTH_COLUMNS)[:1]
    if not (chosen := chosen or others):
        raise InputError(f"{table} has no column beside its images; add their labels.")
    entries = [
        Entry(line, row[images[0]], "", row[split[0]] if split else "")
        for line, row in zip(sheet.lines, sheet.rows, strict=True)
    ]
    found, places = located_images(table, root, entries), {e.line: n for n, e in enumerate(entries)}

    def read(ids: list[str], request: Request) -> ImageSet:
        data = from_files(root, ids, lambda shape: (None, None), replace(request, limit=None))
        truth = truth_in(sheet, chosen, columns, request, data.shape)
        data = replace(data, truth=truth.subset([places[found[name].line] for name in ids]))
        return data.reading(lambda: [table]).limited(request.limit)

    return {name: partial(read, ids) for name, ids in rows_by_split(table, found).items()}


def truth_in(
    sheet: Sheet, chosen: Sequence[int], columns: Columns, request: Request, shape: Sequence[int]
) -> Truth:
    """Columns that the model knows by name are put in its order."""
    assert request.truth
    if columns.lists_tags and len(chosen) == 1:
        cells = sheet.cells(chosen[0])
        flags = {*cells} <= {"0", "1"} and count_classes(request.model, shape) in (2, None)
        if not flags:
            marked = any(re.search(TAG_SEPARATORS, cell) for cell in cells)
            known = getattr(request.model, "class_names", None) or ()
            whole = marked or (known and look_up([cell for cell in cells if cell], known))
            lists = [re.split(TAG_SEPARATORS if whole else r"\s", cell) for cell in cells]
            tags = [[tag for tag in (t.strip("[]'\" ") for t in row) if tag] for row in lists]
            return listed_tags(tags, request, shape, sheet.path)
    for column in chosen if not columns.label and len(chosen) > 1 else ():
        if not sheet.is_numeric(column):
            raise InputError(
                f"The column {sheet.names[column]} of {sheet.path} holds no numbers; name the "
                "columns of the labels, as in --label-column a,b,c."
            )
    names = [sheet.names[column] for column in chosen]
    known = list(getattr(request.model, "class_names", None) or ())
    if len(known) <= len(names) and (order := look_up(known, names)):
        chosen, names = [chosen[order[name]] for name in known], known
    values = sheet.typed(chosen, gaps=columns.lists_tags)
    return Truth.of(request.truth(values[:, 0] if len(chosen) == 1 else values), names)


def listed_tags(
    lists: Sequence[Sequence[Any]], request: Request, shape: Sequence[int], place: Path
) -> Truth:
    """From each input's tags, by name or by index, to rows of 0 and 1."""
    every = [str(tag) for tags in lists for tag in tags]
    if not every:
        raise InputError(f"{place} lists no tag at all; name the column that has them.")
    index, names = class_indices(every, every, request.model, shape, place, "label")
    count = count_classes(request.model, shape) or max(index.values(), default=0) + 1
    if (most := max(index.values(), default=0)) >= count:
        raise InputError(f"{place} has a tag {most}, but the model has {count}; count from 0.")
    rows: Tensor = torch.zeros(len(lists), count)
    for row, tags in zip(rows, lists, strict=True):
        row[[index[str(tag)] for tag in tags]] = 1
    return Truth.of(rows, names)
