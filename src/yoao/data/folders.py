"""One image, a folder of images, or a folder for each class."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.data.classes import label_folders
from yoao.data.imageset import ImageSet
from yoao.data.pictures import SUFFIXES, UNREADABLE, Fitting, channels_first, open_picture
from yoao.errors import InputError, brief


def find_images(root: Path) -> list[str]:
    """The images below `root`, in order, without hidden files and folders."""
    found = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        paths = (Path(folder, name) for name in files if not name.startswith("."))
        found += [p.relative_to(root).as_posix() for p in paths if p.suffix.lower() in SUFFIXES]
    if not found:
        raise InputError(f"There are no images in {root}; name a folder of PNG or JPEG files.")
    return sorted(found)


def from_files(
    root: Path,
    ids: Sequence[str],
    model: Any,
    size: int | None,
    limit: int | None,
    count_classes: Callable[[Sequence[int]], int | None],
) -> ImageSet:
    fitting = Fitting.choose(model, size, first_shape(root, ids))
    unreadable: dict[str, str] = {}

    def read_one(name: str) -> Tensor:
        try:
            return fitting(open_picture(root / name), name)
        except UNREADABLE as error:
            unreadable[name] = brief(error)
            return torch.zeros(fitting.shape, dtype=torch.uint8)

    def read(rows: Sequence[int]) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as decoders:
            return torch.stack(list(decoders.map(read_one, (ids[row] for row in rows))))

    def source(row: int) -> bytes:
        try:
            return (root / ids[row]).read_bytes()
        except OSError:  # Reading it as an image reports the cause.
            return b""

    folders = [name.rpartition("/")[0].split("/")[0] for name in ids]
    labels, names = None, None
    if all(folders):
        index, names = label_folders(root, folders, model, lambda: count_classes(fitting.shape))
        labels = torch.tensor([index[folder] for folder in folders[:limit]])
    elif any(folders):
        raise InputError(
            f"{root} has both loose images, such as {ids[folders.index('')]}, and folders of "
            "them; move each image into its class's folder, or name one folder."
        )
    return ImageSet(
        ids[:limit], labels, fitting.shape, read, source, fitting.description, names, unreadable
    )


def first_shape(root: Path, ids: Sequence[str]) -> torch.Size:
    for name in ids:
        try:
            return channels_first(open_picture(root / name)).shape
        except UNREADABLE as error:
            cause = error
    raise InputError(
        f"No image can be read from {root / ids[-1]} ({brief(cause)}); "
        "give an image, a folder of images, a .npz file or an MNIST idx file."
    )
