"""Image sets in Parquet, as the Hugging Face hub stores them."""

import json
import re
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import torch

from yoao.core.errors import InputError, brief
from yoao.data.classes import class_indices, count_classes, look_up
from yoao.data.encoded import Labels, Request, from_encoded
from yoao.data.imageset import ImageSet, Truth
from yoao.data.splits import WHOLE, Splits, kind_of
from yoao.data.tables import LABEL_COLUMNS, Columns
from yoao.data.truths import listed_tags

CACHED_BYTES = 256 << 20  # of row groups, so that reading in any order seldom decodes one again
SURVEYED = 64  # the rows that tell the depth


def parquet_splits(root: Path, shards: Sequence[str], columns: Columns) -> Splits:
    """data/test-00000-of-00002.parquet, or default/test/0000.parquet."""
    sets: dict[str, list[Path]] = {}
    for shard in shards:
        name = re.sub(r"(/part)?[-_/]?\d+(-of-\d+.*)?$", "", shard.rpartition(".")[0])
        sets.setdefault(name, []).append(root / shard)
    short = [name.rpartition("/")[2] for name in sets]
    names = short if len(set(short)) == len(short) else sets
    every = [root / shard for shard in shards]
    return {
        name if len(sets) > 1 or kind_of(name) else WHOLE: partial(
            from_parquet, files, every, columns
        )
        for name, files in zip(names, sets.values(), strict=True)
    }


@contextmanager
def reading(file: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file} cannot be read ({brief(error)}); fetch it again.") from error


def from_parquet(
    files: Sequence[Path], every: Sequence[Path], columns: Columns, request: Request
) -> ImageSet:
    """Labels that are words are numbered over `every` split."""
    from pyarrow import parquet

    with reading(files[0]):
        footers = [parquet.read_metadata(file) for file in files]
        schema = footers[0].schema.to_arrow_schema()
        image, label = choose_columns(files[0], schema, columns)
        values = label and parquet.read_table(list(files), columns=[label])[label].to_pylist()
        words = set[str]()
        for file in every if values and isinstance(values[0], str) else ():
            if label in parquet.read_schema(file).names:
                column = parquet.read_table(file, columns=[label])[label].to_pylist()
                words |= {word for word in column if word and isinstance(word, str)}
    groups = [
        (file, group, footer.row_group(group).num_rows)
        for file, footer in zip(files, footers, strict=True)
        for group in range(footer.num_row_groups)
    ]
    starts, lock = [0, *accumulate(rows for _, _, rows in groups)], threading.Lock()
    if not starts[-1]:
        raise InputError(f"{files[0]} has no rows; name a file that holds images.")

    # Training draws rows from all over the files.
    group_bytes = sum(file.stat().st_size for file in files) // len(groups) + 1

    @lru_cache(max(CACHED_BYTES // group_bytes, 2))
    def cells(place: int) -> Any:
        path, group, _ = groups[place]
        with reading(path), parquet.ParquetFile(path) as file:
            return file.read_row_group(group, [image])[image]

    def locate(row: int) -> Path | bytes:
        place = bisect_right(starts, row) - 1
        with lock:  # or each decoding thread would read the same group
            cell = cells(place)[row - starts[place]].as_py() or b""
        if isinstance(cell, bytes):
            return cell
        return cell["bytes"] or files[0].parent / (cell.get("path") or "")

    def labels_for(shape: Sequence[int]) -> Labels:
        if request.truth:
            return None, None
        if any(isinstance(value, list | dict) for value in values or ()):
            raise InputError(
                f"The column {label} of {files[0]} holds several values a row, as multi-label data "
                "does; give --task multilabel, or name a column of classes as --label-column."
            )
        # The hub marks a hidden label with −1.
        if not values or set(values) <= {-1, None, ""}:
            return None, None
        if isinstance(values[0], str) and None not in values:
            index, names = class_indices(
                values, [*values, *words], request.model, shape, files[0], "label"
            )
            return torch.tensor([index[value] for value in values]), names
        if not all(isinstance(v, int) and v + columns.label_offset >= 0 for v in values):
            raise InputError(f"Some rows of {files[0]} have no class index in {label}; drop them.")
        labels = torch.tensor(values) + columns.label_offset
        if not (names := hub_names(schema, label)) or columns.label_offset:
            return labels, None
        return by_name(labels, names, request.model, shape, files[0])

    ids = [str(row) for row in range(starts[-1])]
    if not (request.truth and values):
        return from_encoded(files[0], ids, locate, labels_for, request, SURVEYED).reading(
            lambda: every
        )
    data = from_encoded(files[0], ids, locate, labels_for, replace(request, limit=None), SURVEYED)
    lists = [value if isinstance(value, list) else [value] for value in values]
    # Two lists of the same length, of 0 and 1, may still be indices, but three may not.
    flags = len({*map(len, lists)}) == 1 and len(lists[0]) > 2 and {*chain(*lists)} <= {0, 1}
    if columns.lists_tags and not flags:
        names = hub_names(schema, label)
        if names and look_up(names, getattr(request.model, "class_names", None) or ()):
            lists = [[names[tag] for tag in tags] for tags in lists]
        truth = listed_tags(lists, request, data.shape, files[0])
        truth = replace(truth, names=truth.names or names)
    else:
        truth = Truth.of(request.truth(lists))
    return replace(data, truth=truth).reading(lambda: every).limited(request.limit)


def hub_names(schema: Any, label: str | None) -> list[str] | None:
    """Of the classes in a column, or in a column of lists."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    column = stored.get("info", {}).get("features", {}).get(label, {})
    column = column[0] if isinstance(column, list) else column.get("feature", column)
    return column.get("names")


def by_name(
    labels: torch.Tensor, names: list[str], model: Any, shape: Sequence[int], file: Path
) -> Labels:
    """The set's own numbers hold only if the model does not know its classes by name."""
    names = [name.split(",")[0] for name in names]
    same_count = count_classes(model, shape) in (len(names), None)
    if same_count and not look_up(names, getattr(model, "class_names", None) or ()):
        return labels, names
    index, _ = class_indices(names, names, model, shape, file, "label")
    return torch.tensor([index[name] for name in names])[labels], None


def choose_columns(file: Path, schema: Any, columns: Columns) -> tuple[str, str | None]:
    def choose(kind: str, asked: str | None, fitting: list[str]) -> str | None:
        if asked in schema.names or (asked is None and len(fitting) == 1):
            return asked or fitting[0]
        if asked or fitting or kind == "image":
            raise InputError(
                f"{file} has the columns {', '.join(schema.names)}; "
                f"name the one with the {kind}s as --{kind}-column."
            )
        return None

    encoded = [field.name for field in schema if "binary" in str(field.type)]
    labels = [n for n in schema.names if n.lower() in LABEL_COLUMNS or n.lower().endswith("_label")]
    image = choose("image", columns.image, encoded)
    if image not in encoded:
        raise InputError(f"The column {image} of {file} holds no encoded images; name another.")
    assert image
    return image, choose("label", columns.label, labels)
