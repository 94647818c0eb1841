"""One image, a folder of images, or a folder for each class."""

import csv
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from yoao.core.errors import InputError
from yoao.data.classes import class_indices
from yoao.data.encoded import Labels, Request, from_files
from yoao.data.imageset import ImageSet
from yoao.data.outputs import MANIFEST, leads_to_a_run, outputs_in
from yoao.data.pictures import SUFFIXES

SYSTEM_FOLDERS = {
    "__MACOSX", "@eaDir", "__pycache__", "lost+found", "$RECYCLE.BIN", "System Volume Information",
}  # fmt: skip


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def entries(folder: Path) -> list[Path]:
    """What the user keeps in `folder`, in order."""
    written = outputs_in(folder)
    return sorted(p for p in folder.iterdir() if not is_stray(p.name) and p.name not in written)


def find_images(root: Path, suffixes: Collection[str] = SUFFIXES) -> list[str]:
    """The images below `root`, in order, without hidden files and what runs have written."""

    def refuse(error: OSError) -> NoReturn:
        raise InputError(
            f"{error.filename} cannot be listed ({error.strerror}), so images may be missing; "
            f"make it readable, or move it out of {root}."
        ) from error

    found = []
    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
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
        for path in (Path(folder, n) for n in files if not is_stray(n) and n not in written):
            if path.suffix.lower() in suffixes:
                found.append(path.relative_to(root).as_posix())
            elif not path.suffix:  # It may be a link to a folder, on a disk that is not there.
                try:
                    path.stat()
                except OSError as error:
                    refuse(error)
    return sorted(found)


def top_folder(name: str) -> str:
    return name.rpartition("/")[0].split("/")[0]


def class_folders(root: Path, ids: Sequence[str]) -> set[str]:
    """Empty ones count too, as they hold a place in the order that the model was trained on."""
    filled = set(map(top_folder, ids))
    folders = (entry for entry in entries(root) if entry.is_dir())
    return {f.name for f in folders if f.name in filled or not leads_to_a_run(f)}


def unlabelled(root: Path, ids: Sequence[str], request: Request) -> ImageSet:
    return from_files(root, ids, lambda shape: (None, None), request)


def from_folders(
    root: Path, ids: Sequence[str], others: Collection[str], offset: int, request: Request
) -> ImageSet:
    """`others` are the classes of the data's other splits, some of which this one may lack."""
    if labels := labels_of_examples(root, ids):
        data = from_files(root, ids, lambda shape: (torch.tensor(labels), None), request)
        return data.shifted(offset).reading(lambda: [root.resolve().with_name("results.csv")])
    folders = [top_folder(name) for name in ids]
    if not any(folders):
        return unlabelled(root, ids, request)
    if not all(folders):
        raise InputError(
            f"{root} has both loose images, such as {ids[folders.index('')]}, and folders of "
            "them; move each image into its class's folder, or name one folder."
        )
    listing = sorted({*class_folders(root, ids), *others})

    def labels_for(shape: Sequence[int]) -> Labels:
        index, names = class_indices(folders, listing, request.model, shape, root, "folder")
        return torch.tensor([index[folder] for folder in folders]), names

    numbered = all(map(str.isdecimal, listing))
    data = from_files(root, ids, labels_for, request).shifted(offset)
    return replace(data, numbered_folders=listing if numbered else ())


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
