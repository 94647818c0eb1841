"""An encoder's data: images, each with another that it is compared with."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.data.encoded import Request, from_encoded
from yoao.data.folders import find_images
from yoao.data.imageset import ImageSet, Truth
from yoao.data.maps import counterparts
from yoao.data.paths import image_finder, located
from yoao.data.tables import DELIMITERS, key, read_text, records

VERDICTS = dict.fromkeys(("1", "true", "yes", "same", "genuine", "match"), True) | dict.fromkeys(
    ("0", "-1", "false", "no", "different", "impostor", "mismatch"), False
)
VERDICT_COLUMNS = "same", "issame", "match", "label", "genuine"
LAYOUT = "each row needs two images, and 1 if they show the same thing or 0 if not"


def packed(partners: Tensor, same: Tensor) -> Tensor:
    """A pair's truth as one row: whether the two are the same, and then the partner's entries."""
    return torch.cat([same[:, None].to(partners), partners.flatten(1)], 1)


def load_pairs(path: Path, labels: Path | None, request: Request) -> ImageSet:
    """From a table, or from a folder of images and the table `labels`."""
    table = located(labels or path)
    if table.is_dir():
        raise InputError(f"{table} is a folder; name a table of pairs, in which {LAYOUT}.")
    root = located(path) if labels else table.parent
    lines, firsts, seconds, verdicts = zip(*read_pairs(table, root), strict=True)
    # An image may be in many pairs, each with an example of its own.
    digits = len(str(lines[-1]))
    ids = [f"{n:0{digits}}-{Path(name).name}" for n, name in zip(lines, firsts, strict=True)]
    same, place = torch.tensor(verdicts), {name: row for row, name in enumerate(ids)}
    data = from_encoded(
        root, ids, lambda r: root / firsts[r], lambda _: (same.long(), None), request
    )
    rows = [place[name] for name in data.ids]
    partners = images_like(data, [root / seconds[row] for row in rows], request)
    truth = Truth(
        lambda some: packed(partners.read(some).inputs, same[rows][list(some)]),
        lambda row: partners.source(row) + bytes([verdicts[rows[row]]]),
    )
    files = [table, *(root / name for name in {*firsts, *seconds})]
    return replace(data, labels=None, truth=truth).reading(lambda: files)


def read_pairs(table: Path, root: Path) -> list[tuple[int, str, str, bool]]:
    text, find = read_text(table), image_finder(root)
    try:
        splits = (list(records(text, delimiter)) for delimiter in DELIMITERS)
        rows = next((r for r in splits if r and all(len(cells) == 3 for _, cells in r[:2])), [])
    except csv.Error as error:
        raise InputError(f"{table} cannot be read ({error}); check its quotes.") from error
    column = 2
    if rows and sum(len(find(cell)) for cell in rows[0][1]) == 0:
        header = [key(cell) for cell in rows.pop(0)[1]]
        column = next((header.index(name) for name in VERDICT_COLUMNS if name in header), 2)
    if not rows:
        raise InputError(f"{table} is no table of pairs with three columns; {LAYOUT}.")

    def image(line: int, cell: str) -> str:
        if len(found := find(cell)) != 1:
            raise InputError(
                f"{table}, line {line}: {cell!r} is no single image in {root}; give its path, or "
                "name the images' folder as --data and this table as --labels."
            )
        return found[0]

    pairs = []
    for line, cells in rows:
        if len(cells) != 3 or (verdict := VERDICTS.get(cells.pop(column).lower())) is None:
            raise InputError(f"{table}, line {line} is no pair; {LAYOUT}.")
        pairs.append((line, image(line, cells[0]), image(line, cells[1]), verdict))
    return pairs


def references_for(data: ImageSet, path: Path, request: Request) -> ImageSet:
    """One image for all the inputs, or from a folder, the one with each input's name."""
    if not (path := located(path)).is_dir():
        return images_like(data, [path], request)
    files = {name: path / name for name in find_images(path)}
    return images_like(data, counterparts(files, path, "image", data.ids), request)


def images_like(data: ImageSet, files: Sequence[Path], request: Request) -> ImageSet:
    request = replace(request, limit=None, full_size=False)
    ids = [str(file) for file in files]
    others = from_encoded(files[0], ids, files.__getitem__, lambda _: (None, None), request)
    if others.shape != data.shape:
        if request.size is None and data.shape[1] == data.shape[2]:
            return images_like(data, files, replace(request, size=data.shape[1]))
        raise InputError(
            f"{files[0]} has shape {others.shape}, and the inputs {data.shape}; give --size, or "
            "save all the images alike."
        )
    return others.reading(lambda: files)
