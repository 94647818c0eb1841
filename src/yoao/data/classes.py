"""Which class a name stands for. Its place in the sorted listing is the last resort."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import torch

from yoao.core.errors import InputError
from yoao.core.network import Network


def class_indices(
    names: Sequence[str],
    listing: Sequence[str],
    model: Any,
    shape: Sequence[int],
    place: Path,
    kind: str,
) -> tuple[dict[str, int], Sequence[str] | None]:
    """The index of each name, and the classes' names if only the `listing` tells them.

    `kind` says what the names are in `place`: "folder" or "label".
    """
    names = sorted(set(names))
    known = getattr(model, "class_names", None)
    for table in getattr(model, "class_ids", None), known:
        if table and (index := look_up(names, table)):
            return index, None
    if all(map(is_index, names)):
        return {name: int(name) for name in names}, None
    if known:
        tables = known, getattr(model, "class_ids", None) or ()
        stranger = next(
            (name for name in names if not any(look_up([name], table) for table in tables)),
            names[0],
        )
        raise InputError(
            f"The {kind} {stranger!r} in {place} matches no single class of the model; name all "
            "classes alike, by index, class name or WordNet id, or give a folder of loose images."
        )
    classes = count_classes(model, shape)
    if classes in (1000, None) and all(re.fullmatch(r"n\d{8}", name) for name in names):
        from timm.data import ImageNetInfo

        if index := look_up(names, ImageNetInfo("imagenet-1k").label_names()):
            return index, None
    listing = sorted(set(listing))
    spellings: dict[str, str] = {}
    for name in listing if kind == "label" else ():
        if (other := spellings.setdefault(plain(name), name)) != name:
            raise InputError(f"{place} has both {other!r} and {name!r}; spell each class one way.")
    if classes not in (len(listing), None):
        raise InputError(
            f"{place} has {len(listing)} class {kind}s, but the model has {classes} classes; "
            f"name the {kind}s by class index, or give the model a `class_names` list."
        )
    return {name: index for index, name in enumerate(listing)}, listing


def is_index(text: str) -> bool:
    """A longer number would not fit a tensor."""
    return text.isdecimal() and len(text) <= 18


def count_classes(model: Any, shape: Sequence[int]) -> int | None:
    if model is None:
        return None
    network = Network(model, None, torch.device("cpu"))
    with network.borrowed(seed=0):
        outputs = network(torch.zeros(1, *shape, device=network.device)).shape[1]
    return max(outputs, 2)  # One output is two classes.


def look_up(names: Sequence[str], table: Sequence[str]) -> dict[str, int] | None:
    """The place of each name in the table, or None if one is missing or stands there twice."""
    keys = [plain(entry) for entry in table]
    counts = Counter(keys)
    index = {key: place for place, key in enumerate(keys) if counts[key] == 1}
    if any(plain(name) not in index for name in names):
        return None
    return {name: index[plain(name)] for name in names}


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", normalize("NFC", str(name))).strip().casefold()
