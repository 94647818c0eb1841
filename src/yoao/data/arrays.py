"""Data sets held in one file: .npz, .npy, and MNIST's idx format."""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.core.samples import as_classes
from yoao.data.depth import DEEP, SHALLOW
from yoao.data.encoded import IN_16_BITS, Request
from yoao.data.feature_tables import from_features
from yoao.data.fitting import Fitting
from yoao.data.imageset import ImageSet, Truth
from yoao.data.paths import located, path_and_split
from yoao.data.splits import KINDS, TEST, TRAIN, WHOLE, Splits, kind_of
from yoao.data.tables import Columns

Array = NDArray[Any]
DAMAGED = OSError, ValueError, EOFError, BadZipFile, zlib.error
NAMES = ("images", "x", "image", "imgs", "features"), ("labels", "y", "label")  # in a .npz
LABELS_SEEN = 256  # to tell the task


def array_splits(path: Path, labels: Path | None, columns: Columns) -> Splits:
    """Empty unless `path` is a file of arrays."""
    if path.suffix.lower() == ".npz":
        return {
            name: reader([path], partial(read_npz, path, *keys), columns)
            for name, keys in npz_keys(path).items()
        }
    if path.suffix.lower() == ".npy":
        files = [path, labels] if labels else [path]
        return {
            WHOLE: reader(
                files, lambda: (read_npy(path), read_npy(labels) if labels else None), columns
            )
        }
    return {WHOLE: idx_reader(path, columns.label_offset)} if is_idx_images(path) else {}


def idx_splits(files: Sequence[Path], offset: int) -> Splits:
    """A file that is there both gzipped and not counts once."""
    return {
        re.split(r"[-_.]?(?:images|idx3)", file.name)[0]: idx_reader(file, offset)
        for file in reversed(files)
        if is_idx_images(file) and file.is_file()
    }


def idx_reader(path: Path, offset: int) -> Callable[[Request], ImageSet]:
    return reader(
        [path, *labels_beside(path)], partial(read_mnist, path), Columns(label_offset=offset)
    )


def reader(
    files: Sequence[Path], arrays: Callable[[], tuple[Array, Array | None]], columns: Columns
) -> Callable[[Request], ImageSet]:
    def read(request: Request) -> ImageSet:
        inputs, labels = arrays()
        if inputs.ndim == 2 and inputs.size and inputs.dtype.kind in "biuf":
            check_count(files[0], inputs, labels)
            data = from_features(files[0], torch.tensor(inputs.astype(float)), (), columns)
            data = with_labels(data, labels, request)
        else:
            data = from_arrays(files[0], inputs, labels, request)
        return data.shifted(columns.label_offset).reading(lambda: files)

    return read


@contextmanager
def archive(path: Path) -> Iterator[Any]:
    try:
        with np.load(path, allow_pickle=False) as file:
            yield file
    except (*DAMAGED, TypeError) as error:
        raise InputError(
            f"{path} cannot be read ({brief(error)}); save plain arrays with numpy.savez."
        ) from error


def npz_keys(path: Path) -> dict[str, tuple[str, str | None]]:
    """Each split's arrays of images and of labels: x_train, trainY, val_images and the like."""
    with archive(path) as file:
        keys = file.files
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        before, split, after = [*re.split(f"({'|'.join(KINDS)})", key.lower(), maxsplit=1), "", ""][
            :3
        ]
        found[split][(before + after).strip("_- ")] = key
    splits, known = {}, 0
    for split, arrays in found.items():
        images, labels = (next((arrays[n] for n in names if n in arrays), None) for names in NAMES)
        if images:
            splits[split], known = (images, labels), known + 1 + bool(labels)
    # Other arrays may be labels, and to ignore them would report the wrong accuracy.
    if not splits or (known < len(keys) and not all(labels for _, labels in splits.values())):
        raise InputError(
            f"{path} holds {', '.join(keys) or 'nothing'}; "
            "name the arrays `images` and, if there are any, `labels`."
        )
    if len(splits) > 1 and WHOLE in splits:  # x and y beside x_test and y_test, or x_train
        rest = TEST if any(kind_of(name) == TRAIN for name in splits) else TRAIN
        splits.setdefault(rest, splits.pop(WHOLE))
    return splits


def read_npz(path: Path, images: str, labels: str | None) -> tuple[Array, Array | None]:
    with archive(path) as file:
        return file[images], file[labels] if labels else None


def read_npy(path: Path) -> Array:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except DAMAGED as error:
        raise InputError(
            f"{path} cannot be read ({brief(error)}); save one plain array with numpy.save."
        ) from error


def is_idx_images(path: Path) -> bool:
    return "idx3-ubyte" in path.name


def labels_beside(path: Path) -> list[Path]:
    """Under MNIST's own naming."""
    name = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    return [file for end in ("", ".gz") if (file := path.with_name(name + end)).is_file()]


def read_mnist(path: Path) -> tuple[Array, Array | None]:
    beside = labels_beside(path)
    return read_idx(path), read_idx(beside[0]) if beside else None


def read_idx(path: Path) -> Array:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if len(content) < 4 or content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as an idx file of bytes does")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except DAMAGED as error:
        raise InputError(f"{path} cannot be read ({brief(error)}); fetch it again.") from error


def from_arrays(path: Path, images: Array, labels: Array | None, request: Request) -> ImageSet:
    if request.full_size:
        raise InputError(f"{path} holds arrays, not photos; leave --full-size out.")
    check_count(path, images, labels)
    images = as_pixels(path, images)
    deep = images.dtype.kind != "f" and images.dtype != np.uint8
    fitting = Fitting.choose(request.model, request.size, images.shape[1:])
    ready = fitting.shape == images.shape[1:]
    if not ready and images.dtype.kind == "f":
        raise InputError(
            f"{path} has {images.dtype} images of shape {images.shape[1:]}, but the model takes "
            f"{fitting.shape}; resize them, or save them as uint8 to have that done."
        )

    def read(rows: Sequence[int]) -> Tensor:
        if deep:
            levels = torch.from_numpy(images[list(rows)].astype(np.int32))
            return torch.stack([fitting(image, str(path)) for image in levels])
        if ready:
            kind = np.float32 if images.dtype.kind == "f" else np.uint8
            return torch.from_numpy(np.array(images[list(rows)], kind))
        chosen = images[list(rows)]
        arrays = (image[0] if len(image) == 1 else image.transpose(1, 2, 0) for image in chosen)
        return torch.stack([fitting(Image.fromarray(array), str(path)) for array in arrays])

    ids = [str(index) for index in range(len(images))]
    data = ImageSet(
        ids, None, fitting.shape, read, lambda row: images[row].tobytes(),
        fitting.description + IN_16_BITS * deep, levels=DEEP if deep else SHALLOW,
    )  # fmt: skip
    return with_labels(data, labels, request)


def check_count(path: Path, inputs: Array, labels: Array | None) -> None:
    if labels is not None and labels.shape[:1] != inputs.shape[:1]:
        raise InputError(
            f"{path} has images of shape {inputs.shape} but labels of shape {labels.shape}; "
            "give one label for each image."
        )


def with_labels(data: ImageSet, labels: Array | None, request: Request) -> ImageSet:
    """And within the limit."""
    if labels is not None and (checked := request.truth):
        truth = Truth(lambda rows: checked(labels[list(rows)]), lambda row: labels[row].tobytes())
        data = replace(data, truth=truth)
    elif labels is not None:
        data = replace(data, labels=as_classes(labels, "labels"))
    return data.limited(request.limit)


def first_labels(path: Path, labels: Path | None) -> Array | None:
    """Some of those in a file of arrays, as they are stored."""
    path, _ = path_and_split(path)
    if path.suffix.lower() == ".npz" and (name := next(iter(npz_keys(path).values()))[1]):
        with archive(path) as file:
            return file[name][:LABELS_SEEN]
    if path.suffix.lower() == ".npy" and labels and labels.suffix.lower() == ".npy":
        return np.array(read_npy(located(labels))[:LABELS_SEEN])
    return None


def as_pixels(path: Path, images: Array) -> Array:
    """(images, channels, height, width), as uint8, as 16-bit levels or as floating point."""
    shape = images.shape
    if images.ndim == 3:  # Grey images, or a single one with its colours last.
        images = images[None] if shape[2] == 3 else images[:, None]
    if images.ndim == 4 and images.shape[1] not in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.size:
        raise InputError(
            f"{path} has images of shape {shape}; give (count, height, width), "
            "with 1 or 3 channels before the height or after the width if there are any."
        )
    if images.dtype.kind == "f" or images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "iu" or images.min() < 0 or (top := images.max()) >= DEEP:
        raise InputError(f"{path} has {images.dtype} images; save them as uint8, uint16 or floats.")
    return images if top >= SHALLOW else images.astype(np.uint8)
