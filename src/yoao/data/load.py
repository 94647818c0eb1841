"""From a path to a data set."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from yoao.core.classifier import Classifier, Model
from yoao.data.arrays import from_arrays, is_idx_images, read_mnist, read_npz
from yoao.data.folders import find_images, from_files
from yoao.data.imageset import ImageSet
from yoao.errors import InputError


def load_data(
    path: str | os.PathLike[str],
    model: Model | None = None,
    *,
    size: int | None = None,
    limit: int | None = None,
) -> ImageSet:
    """The images at `path`, in [0, 1] and at the size that `model` takes. They are read lazily.

    Args:
        path: An image, a folder of images, a folder of class folders, a .npz file, or an MNIST
            idx file or its folder.
        model: Supplies the preprocessing, and the class order for class folders.
        size: Resize and crop to this many pixels a side, for a model that does not say.
        limit: Keep only the first so many images.
    """
    path = Path(path).expanduser()
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}.")
    if not path.exists():
        raise InputError(f"There is no file or folder {path}; check the path.")

    def count_classes(shape: Sequence[int]) -> int | None:
        if model is None:
            return None
        classifier = Classifier(model, None, torch.device("cpu"))
        with classifier.borrowed(seed=0):
            return classifier(torch.zeros(1, *shape, device=classifier.device)).shape[1]

    if path.is_dir():
        # In name order, MNIST's test set comes before its training set.
        idx_files = sorted(filter(is_idx_images, path.iterdir()))
        if not idx_files:
            return from_files(path, find_images(path), model, size, limit, count_classes)
        path = idx_files[0]
    if path.suffix.lower() == ".npz":
        return from_arrays(path, *read_npz(path), model, size, limit)
    if is_idx_images(path):
        return from_arrays(path, *read_mnist(path), model, size, limit)
    return from_files(path.parent, [path.name], model, size, limit, count_classes)
