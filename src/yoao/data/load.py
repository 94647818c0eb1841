"""From a path to a data set."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from yoao.core.errors import InputError
from yoao.core.network import Model
from yoao.core.task import Task
from yoao.data import named
from yoao.data.arrays import array_splits, idx_splits
from yoao.data.encoded import Request
from yoao.data.feature_tables import feature_sheet, feature_splits
from yoao.data.folders import find_images, from_folders, unlabelled
from yoao.data.imageset import ImageSet
from yoao.data.layouts import folder_splits
from yoao.data.numbering import in_models_order
from yoao.data.parquet import parquet_splits
from yoao.data.paths import located, path_and_split
from yoao.data.pictures import SUFFIXES
from yoao.data.splits import WHOLE, Splits, by_path, chosen
from yoao.data.tables import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, Columns, table_splits
from yoao.data.truths import value_table_splits

PARQUET_WITHIN = 3  # levels of folders, as in default/test/0000.parquet


def load_data(
    path: str | os.PathLike[str],
    model: Model | None = None,
    *,
    split: str | None = None,
    size: int | None = None,
    limit: int | None = None,
    labels: str | os.PathLike[str] | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    label_offset: int = 0,
    task: Task | None = None,
    features: Sequence[str] | None = None,
    extras: Sequence[str] | None = None,
    ranges: str | os.PathLike[str] | None = None,
) -> ImageSet:
    """The images at `path`, in [0, 1] and at the size that `model` takes. They are read lazily.

    Args:
        path: An image, a folder of images or of class folders, a label table, a .npz, .npy,
            Parquet or MNIST idx file, or a name such as "cifar10".
        model: Supplies the preprocessing, and the class order for labels that are names.
        split: "train", "validation" or "test", as "mnist:train" also says. By default the labelled
            test or validation split, in whose place `train` and `universal` learn from the
            training split.
        size: Resize and crop to this many pixels a side, for a model that does not say.
        limit: Keep only so many images: the first ones, or a fair sample if the data is sorted.
        labels: A table of labels for a folder of images, or a .npy of labels for a .npy of images.
            "none" leaves a folder's tables and class folders unread.
        image_column: The table's column of images, where its name is not a usual one.
        label_column: The table's column of labels, likewise.
        label_offset: Added to each label: −1 for labels that count from 1.
        task: Reads labels that are no classes, such as tags, values or maps. A call that is given
            the result and no task takes this one.
        features: For a table whose rows are the inputs: the columns that the model takes, in order.
        extras: That table's columns of further inputs, which the model takes by keyword.
        ranges: A table of feature, low and high. By default each range is that of its column.
    """
    stated = Path(ranges) if ranges else None
    columns = Columns(image_column, label_column, label_offset, features, extras, stated)
    request = Request(model, size, limit, split=split)
    data = load_for(task, Path(path), Path(labels) if labels else None, columns, request)
    return in_models_order(data, model)


def load_for(
    task: Task | None, path: Path, labels: Path | None, columns: Columns, request: Request
) -> ImageSet:
    if task is None or task.classifies:
        return load(path, labels, columns, request)
    request = replace(request, truth=task.read_truth)
    own = task.load(path, labels, columns, request)
    data = load(path, labels, columns, request) if own is None else own
    return data.mapped(lambda part: replace(part, task=task))


def load(path: Path, labels: Path | None, columns: Columns, request: Request) -> ImageSet:
    name, _, split = str(path).lower().partition(":")
    if name in named.NAMES and not path.exists():
        splits = named.named_splits(name, columns.label_offset)
    else:
        path, split = path_and_split(path)
        splits = find_splits(path, labels, columns, request)
    data = chosen(path, splits, replace(request, split=request.split or split))
    if (
        request.truth and data.labels is not None
    ):  # A named set's classes are not this task's truth.
        data = data.mapped(lambda part: replace(part, labels=None, class_names=None))
    if columns.label_offset and data.labels is None:
        raise InputError(f"An offset needs labels, and {path} gives none; leave it out.")
    return data


def find_splits(path: Path, labels: Path | None, columns: Columns, request: Request) -> Splits:
    suffix, offset = "" if path.is_dir() else path.suffix.lower(), columns.label_offset
    unwanted = bool(labels and str(labels).lower() == "none" and not labels.exists())
    if suffix in TABLE_SUFFIXES and (unwanted or not labels):
        if sheet := feature_sheet(path, columns):
            own = getattr(request.model, "feature_names", None)
            if own is not None and not columns.features:
                columns = replace(columns, features=list(map(str, own)))
            return feature_splits(sheet, columns, not unwanted)
    elif columns.features or columns.extras:
        raise InputError(f"{path} is no table of features; leave --features and --extras out.")
    if labels and not (path.is_dir() or suffix == ".npy"):
        raise InputError("`labels` goes with a folder of images, or with a .npy file of them.")
    if unwanted:
        if not suffix and (ids := find_images(path)):
            return {name: partial(unlabelled, path, part) for name, part in by_path(ids).items()}
        labels = None
    labels = labels and located(labels)

    def labelled_by(table: Path, root: Path) -> Splits:
        if request.truth:
            return value_table_splits(table, root, columns)
        return table_splits([table], root, columns)

    if suffix in (*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES):
        return labelled_by(path, path.parent)
    if suffix == ".parquet":
        return parquet_splits(path.parent, [path.name], columns)
    if not path.is_dir():
        if columns.image or columns.label:
            raise InputError(f"{path} is not a table, so it has no columns; name one as --labels.")
        single = partial(from_folders, path.parent, [path.name], (), offset)
        return array_splits(path, labels, columns) or {WHOLE: single}
    if labels:
        return labelled_by(labels, path)
    found = find_images(path, {*SUFFIXES, ".parquet"})
    ids = [name for name in found if not name.lower().endswith(".parquet")]
    if shards := [name for name in sorted({*found} - {*ids}) if name.count("/") < PARQUET_WITHIN]:
        return parquet_splits(path, shards, columns)
    if request.truth and ids:  # Class folders are not its truth, and a table has to be named.
        return {name: partial(unlabelled, path, part) for name, part in by_path(ids).items()}
    return idx_splits(sorted(path.iterdir()), offset) or folder_splits(path, ids, columns)
