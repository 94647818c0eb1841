"""One image, a folder of images, or a folder for each class."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from yoao.data.classes import class_indices
from yoao.data.encoded import Labels, Request, from_encoded
from yoao.data.imageset import ImageSet
from yoao.data.outputs import MANIFEST, leads_to_a_run, outputs_in
from yoao.data.pictures import SUFFIXES
from yoao.errors import InputError


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def entries(folder: Path) -> list[Path]:
    """What the user keeps in `folder`, in order."""
    written = outputs_in(folder)
    return sorted(p for p in folder.iterdir() if not is_stray(p.name) and p.name not in written)


def find_images(root: Path) -> list[str]:
    """The images below `root`, in order, without hidden files and what runs have written."""
    found = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        here = Path(folder).resolve()
        written = outputs_in(here) if MANIFEST in files else ()
        # A link back to an enclosing folder would repeat every image.
        subfolders[:] = [
            name
            for name in subfolders
            if not is_stray(name)
            and name not in written
            and not here.is_relative_to(Path(folder, name).resolve())
        ]
        paths = (Path(folder, name) for name in files if not is_stray(name) and name not in written)
        found += [p.relative_to(root).as_posix() for p in paths if p.suffix.lower() in SUFFIXES]
    return sorted(found)


def from_files(root: Path, ids: Sequence[str], request: Request) -> ImageSet:
    if not ids:
        raise InputError(f"There are no images in {root}; name a folder of PNG or JPEG files.")
    folders = [name.rpartition("/")[0].split("/")[0] for name in ids]

    def labels_for(shape: Sequence[int]) -> Labels:
        if labels := labels_of_examples(root, ids):
            return torch.tensor(labels), None
        if not any(folders):
            return None, None
        if not all(folders):
            raise InputError(
                f"{root} has both loose images, such as {ids[folders.index('')]}, and folders of "
                "them; move each image into its class's folder, or name one folder."
            )
        # Empty folders count too, as they hold a place in the order that the model was trained on.
        listing = {*folders}
        others = (p for p in entries(root) if p.is_dir() and p.name not in listing)
        listing |= {p.name for p in others if not leads_to_a_run(p)}
        index, names = class_indices(folders, [*listing], request.model, shape, root, "folder")
        return torch.tensor([index[folder] for folder in folders]), names

    place = root / ids[0] if len(ids) == 1 else root
    data = from_encoded(place, ids, lambda row: root / ids[row], labels_for, request)
    return data.reading(lambda: (root / name for name in ids))


def labels_of_examples(root: Path, ids: Sequence[str]) -> list[int] | None:
    """A run's own images/ keeps its inputs' labels, whichever folders it happens to have."""
    run = root.resolve().parent
    if root.resolve().name != "images" or not all(
        (run / name).is_file() for name in ("run.json", "results.csv")
    ):
        return None
    with (run / "results.csv").open(newline="", encoding="utf-8", errors="replace") as file:
        labels = {row.get("image"): row.get("label") or "" for row in csv.DictReader(file)}
    found = [labels.get(f"images/{name}", "") for name in ids]
    return [int(label) for label in found] if all(map(str.isdecimal, found)) else None
