"""CIFAR and MNIST by name, as torchvision fetches them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from yoao.core.errors import InputError, brief
from yoao.data.arrays import Array, from_arrays, is_idx_images, npz_keys, read_mnist, read_npz
from yoao.data.encoded import Request
from yoao.data.imageset import ImageSet
from yoao.data.splits import TEST, TRAIN, Splits

NAMES = {
    "cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST",
}  # fmt: skip
CIFAR10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip


def downloads() -> Path:
    """Beside torch's own downloads, so that TORCH_HOME moves it too."""
    return Path(torch.hub.get_dir()).parent / "yoao"


def named_splits(name: str, offset: int) -> Splits:
    def read(train: bool, request: Request) -> ImageSet:
        data = from_arrays(Path(name), *read_named(name, train), request).shifted(offset)
        return replace(data, class_names=CIFAR10_CLASSES if name == "cifar10" else None)

    return {TRAIN: partial(read, True), TEST: partial(read, False)}


def read_named(name: str, train: bool, root: Path | None = None) -> tuple[Array, Array | None]:
    """From .npz or idx files in ROOT/NAME if there are any, and else through torchvision."""
    folder = (root or downloads()) / name
    files = sorted(folder.glob("train*" if train else "t[e1]*"))  # test, or MNIST's t10k
    archives = [file for file in files if file.suffix == ".npz"]
    if shards := [read_npz(file, *keys) for file in archives for keys in npz_keys(file).values()]:
        images, labels = zip(*shards, strict=True)
        labelled = all(part is not None for part in labels)
        return np.concatenate(images), np.concatenate(labels) if labelled else None
    if idx_files := list(filter(is_idx_images, files)):
        return read_mnist(idx_files[0])

    from torchvision import datasets

    try:
        data = getattr(datasets, NAMES[name])(folder.parent, train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {folder.parent}, and could not be downloaded ({brief(error)}); "
            "check the connection, or put torchvision's files for it there."
        ) from error
    return np.asarray(data.data), np.asarray(data.targets)
