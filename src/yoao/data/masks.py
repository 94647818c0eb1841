"""Masks from image files."""

import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from yoao.core.errors import InputError
from yoao.data.folders import find_images
from yoao.data.pictures import as_shares, open_picture, with_channels


def read_mask(path: Path) -> Tensor:
    """True where the image is light."""
    return as_shares(with_channels(open_picture(path), 1)) > 0.5


def mask_files(folder: Path, ids: Sequence[str], stem: Callable[[str], str]) -> list[Path]:
    """For each image, the file in `folder` whose name has the same `stem`."""

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", stem(name))

    known = {key(name): folder / name for name in find_images(folder)}
    if missing := [name for name in ids if key(name) not in known]:
        raise InputError(f"{folder} has no mask for {missing[0]}; give each mask its image's name.")
    return [known[key(name)] for name in ids]
