"""A run's images as files."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yoao.data.pictures import to_picture
from yoao.errors import InputError


def save_image(
    folder: Path, name: str, image: Tensor, bounds: tuple[float, float], png: bool
) -> str:
    """Returns the file's path within the folder."""
    path = folder / (name := name + (".png" if png else ".npy"))
    path.parent.mkdir(parents=True, exist_ok=True)
    if png:
        to_picture(image, bounds).save(path, compress_level=1)
    else:
        np.save(path, image.numpy())
    return name


def load_image(folder: Path, name: str, bounds: tuple[float, float]) -> Tensor:
    """Channels first, in [0, 1]."""
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{folder} names an image outside itself, {name}; run it again.")
    if name.endswith(".npy"):
        return (torch.tensor(np.load(folder / name)) - bounds[0]) / (bounds[1] - bounds[0])
    with Image.open(folder / name) as picture:
        return torch.tensor(np.atleast_3d(np.array(picture))).permute(2, 0, 1) / 255
