"""Data sets held in one file: .npz, .npy, and MNIST's idx format."""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from yoao.core.samples import as_classes
from yoao.data.encoded import Request
from yoao.data.imageset import ImageSet
from yoao.data.pictures import Fitting
from yoao.errors import InputError, brief

Array = NDArray[Any]
DAMAGED = OSError, ValueError, EOFError, BadZipFile, zlib.error


def read_npz(path: Path) -> tuple[Array, Array | None]:
    try:
        with np.load(path, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file.files}
            images = next((keys[key] for key in ("images", "x", "x_test") if key in keys), None)
            labels = next((keys[key] for key in ("labels", "y", "y_test") if key in keys), None)
            # Other arrays may be labels, and to ignore them would report the wrong accuracy.
            if images and (labels or len(keys) == 1):
                return file[images], file[labels] if labels else None
    except (*DAMAGED, TypeError) as error:
        raise InputError(
            f"{path} cannot be read ({brief(error)}); save plain arrays with numpy.savez."
        ) from error
    raise InputError(
        f"{path} holds {', '.join(keys.values()) or 'nothing'}; "
        "name the arrays `images` and, if there are any, `labels`."
    )


def read_npy(path: Path) -> Array:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except DAMAGED as error:
        raise InputError(
            f"{path} cannot be read ({brief(error)}); save one plain array with numpy.save."
        ) from error


def is_idx_images(path: Path) -> bool:
    return "idx3-ubyte" in path.name


def read_mnist(path: Path) -> tuple[Array, Array | None]:
    """The labels are in the file beside it, under MNIST's own naming."""
    name = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    beside = [file for end in ("", ".gz") if (file := path.with_name(name + end)).is_file()]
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
    limit = request.limit
    if labels is not None and labels.shape[:1] != images.shape[:1]:
        raise InputError(
            f"{path} has images of shape {images.shape} but labels of shape {labels.shape}; "
            "give one label for each image."
        )
    images = as_pixels(path, images)[:limit]
    fitting = Fitting.choose(request.model, request.size, images.shape[1:])
    ready = fitting.shape == images.shape[1:]
    if not ready and images.dtype != np.uint8:
        raise InputError(
            f"{path} has {images.dtype} images of shape {images.shape[1:]}, but the model takes "
            f"{fitting.shape}; resize them, or save them as uint8 to have that done."
        )

    def read(rows: Sequence[int]) -> Tensor:
        if ready:
            return torch.from_numpy(np.array(images[list(rows)], images.dtype.newbyteorder("=")))
        chosen = images[list(rows)]
        arrays = (image[0] if len(image) == 1 else image.transpose(1, 2, 0) for image in chosen)
        return torch.stack([fitting(Image.fromarray(array), str(path)) for array in arrays])

    classes = None if labels is None else as_classes(labels[:limit], "labels")
    ids = [str(index) for index in range(len(images))]
    return ImageSet(
        ids, classes, fitting.shape, read, lambda row: images[row].tobytes(), fitting.description
    )


def as_pixels(path: Path, images: Array) -> Array:
    """(images, channels, height, width), as uint8 or floating point."""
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
    if images.dtype.kind not in "iu" or images.min() < 0 or images.max() > 255:
        raise InputError(f"{path} has {images.dtype} images; save them as uint8, or as floats.")
    return images.astype(np.uint8)
