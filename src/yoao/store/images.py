"""A run's images as files."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.data.depth import DEEP, SHALLOW, WIDENING, write_deep_png
from yoao.data.pictures import as_shares, open_picture, to_picture


def save_image(
    folder: Path, name: str, image: Tensor, bounds: tuple[float, float], png: bool,
    levels: int = SHALLOW,
) -> str:  # fmt: skip
    """`levels` are the data's. Returns the file's path within the folder."""
    path = folder / (name := name + (".png" if png else ".npy"))
    path.parent.mkdir(parents=True, exist_ok=True)
    if not png:
        np.save(path, image.numpy())
    elif levels == DEEP and is_deep(shares := (image - bounds[0]) / (bounds[1] - bounds[0])):
        write_deep_png(path, deep_levels(shares).permute(1, 2, 0).numpy())
    else:
        to_picture(image, bounds).save(path, compress_level=1)
    return name


def load_image(folder: Path, name: str, bounds: tuple[float, float]) -> Tensor:
    """Channels first, in [0, 1]."""
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{folder} names an image outside itself, {name}; run it again.")
    if name.endswith(".npy"):
        return (torch.tensor(np.load(folder / name)) - bounds[0]) / (bounds[1] - bounds[0])
    return as_shares(open_picture(folder / name))


def shown(image: Tensor, original: Tensor) -> Tensor:
    """For a page. A deep original's range is spread from black to white, as scan viewers do."""
    low, high = original.aminmax()
    return (image - low) / (high - low) if is_deep(original) and high > low else image


def deep_levels(shares: Tensor) -> Tensor:
    return (shares * (DEEP - 1)).round().clamp(0, DEEP - 1).int()


def is_deep(shares: Tensor) -> bool:
    """Whether 8 bits would not hold it."""
    return bool((deep_levels(shares) % WIDENING).any())
