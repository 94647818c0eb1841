"""From a path to a data set."""

import os
from dataclasses import replace
from pathlib import Path

from yoao.core.classifier import Model
from yoao.data import named
from yoao.data.arrays import Array, from_arrays, is_idx_images, read_mnist, read_npy, read_npz
from yoao.data.encoded import Request
from yoao.data.folders import entries, find_images, from_files
from yoao.data.imageset import ImageSet
from yoao.data.outputs import leads_to_a_run
from yoao.data.parquet import find_shards, from_parquet
from yoao.data.tables import TABLE_SUFFIXES, Columns, from_table
from yoao.errors import InputError


def load_data(
    path: str | os.PathLike[str],
    model: Model | None = None,
    *,
    size: int | None = None,
    limit: int | None = None,
    labels: str | os.PathLike[str] | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    label_offset: int = 0,
) -> ImageSet:
    """The images at `path`, in [0, 1] and at the size that `model` takes. They are read lazily.

    Args:
        path: An image, a folder of images or of class folders, a label table, a .npz, .npy,
            Parquet or MNIST idx file, or a name such as "cifar10" or "mnist:train".
        model: Supplies the preprocessing, and the class order for labels that are names.
        size: Resize and crop to this many pixels a side, for a model that does not say.
        limit: Keep only the first so many images.
        labels: A table of labels for a folder of images, or a .npy of labels for a .npy of images.
        image_column: The table's column of images, where its name is not a usual one.
        label_column: The table's column of labels, likewise.
        label_offset: Added to each label: −1 for labels that count from 1.
    """
    columns = Columns(image_column, label_column, label_offset)
    return load(Path(path), Path(labels) if labels else None, columns, Request(model, size, limit))


def load(path: Path, labels: Path | None, columns: Columns, request: Request) -> ImageSet:
    path, labels = path.expanduser(), labels and labels.expanduser()
    name, _, split = str(path).lower().partition(":")
    if not path.exists() and name in named.NAMES and split in ("", "test", "train"):
        data = from_arrays(path, *named.read_named(name, split == "train"), request)
        return replace(data, class_names=named.CIFAR10_CLASSES if name == "cifar10" else None)
    for given in filter(None, (path, labels)):
        if not given.exists():
            raise InputError(f"There is no file or folder {given}; check the path.")
    suffix = "" if path.is_dir() else path.suffix.lower()
    if labels and not (path.is_dir() or suffix == ".npy"):
        raise InputError("`labels` goes with a folder of images, or with a .npy file of them.")

    if suffix in TABLE_SUFFIXES:
        return from_table(path, path.parent, columns, request)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook; save its sheet as CSV UTF-8.")
    if path.is_dir() and (table := labels or own_table(path, columns)):
        return from_table(table, path, columns, request)
    if shards := [path] if suffix == ".parquet" else find_shards(path) if path.is_dir() else []:
        return from_parquet(shards, columns, request)
    if columns.image or columns.label:
        raise InputError(f"{path} is not a table, so it has no columns; name one as --labels.")
    if arrays := read_arrays(path, labels):
        data = from_arrays(path, *arrays, request).reading(lambda: filter(None, (path, labels)))
        return shifted(data, columns.label_offset)
    root, ids = (path, find_images(path)) if path.is_dir() else (path.parent, [path.name])
    return shifted(from_files(root, ids, request), columns.label_offset)


def read_arrays(path: Path, labels: Path | None) -> tuple[Array, Array | None] | None:
    if path.is_dir():
        # In name order, MNIST's test set comes before its training set.
        idx_files = sorted(filter(is_idx_images, path.iterdir()))
        return read_mnist(idx_files[0]) if idx_files else None
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if path.suffix.lower() == ".npy":
        return read_npy(path), read_npy(labels) if labels else None
    return read_mnist(path) if is_idx_images(path) else None


def own_table(root: Path, columns: Columns) -> Path | None:
    """A folder's one table, if columns were named or the images lie beside it in images/."""
    tables = [entry for entry in entries(root) if entry.suffix.lower() in (".csv", ".tsv")]
    folders = [
        entry.name.lower()
        for entry in entries(root)
        if entry.is_dir() and not leads_to_a_run(entry)
    ]
    meant = columns.image or columns.label or folders == ["images"]
    return tables[0] if meant and len(tables) == 1 else None


def shifted(data: ImageSet, offset: int) -> ImageSet:
    if not offset:
        return data
    if data.labels is None or data.labels.min() + offset < 0:
        raise InputError(f"An offset of {offset} needs labels that it leaves at 0 or more.")
    return replace(data, labels=data.labels + offset)
