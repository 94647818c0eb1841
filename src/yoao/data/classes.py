"""Which class a folder's name stands for. Its place in the sorted listing is the last resort."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from yoao.errors import InputError


def label_folders(
    root: Path, folders: Sequence[str], model: Any, count_classes: Callable[[], int | None]
) -> tuple[dict[str, int], Sequence[str] | None]:
    """The index of each folder, and the classes' names if the folders tell them."""
    folders = sorted(set(folders))
    known = getattr(model, "class_names", None)
    for table in getattr(model, "class_ids", None), known:
        if table and (index := look_up(folders, table)):
            return index, None
    if all(folder.isdecimal() for folder in folders):
        return {folder: int(folder) for folder in folders}, None
    if known:
        tables = known, getattr(model, "class_ids", None) or ()
        stranger = next(
            (name for name in folders if not any(look_up([name], table) for table in tables)),
            folders[0],
        )
        raise InputError(
            f"The folder {stranger!r} in {root} matches no single class of the model; name class "
            "folders alike, by index, class name or WordNet id, or give a folder of loose images."
        )
    classes = count_classes()
    if classes in (1000, None) and all(re.fullmatch(r"n\d{8}", folder) for folder in folders):
        from timm.data import ImageNetInfo

        if index := look_up(folders, ImageNetInfo("imagenet-1k").label_names()):
            return index, None
    # Empty folders count too, as they hold a place in the order that the model was trained on.
    listing = sorted(p.name for p in root.iterdir() if p.is_dir() and not p.name.startswith("."))
    if classes not in (len(listing), None):
        raise InputError(
            f"{root} has {len(listing)} class folders, but the model has {classes} classes; "
            "name the folders by class index, or give the model a `class_names` list."
        )
    return {folder: listing.index(folder) for folder in folders}, listing


def look_up(names: Sequence[str], table: Sequence[str]) -> dict[str, int] | None:
    """The place of each name in the table, or None if one is missing or stands there twice."""
    keys = [plain(entry) for entry in table]
    counts = Counter(keys)
    index = {key: place for place, key in enumerate(keys) if counts[key] == 1}
    if any(plain(name) not in index for name in names):
        return None
    return {name: index[plain(name)] for name in names}


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
