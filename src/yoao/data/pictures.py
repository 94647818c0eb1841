"""Image files as the pixels that a model takes."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from yoao.errors import InputError
from yoao.models.pretrained import Preprocessing

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
}  # fmt: skip
# What Pillow's decoders raise for a damaged file.
UNREADABLE = OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError
MOST_PIXELS = 178_956_970  # Pillow's own limit, which other libraries switch off
MOST_PIXELS_AT_FULL_SIZE = 64_000_000


def open_picture(path: Path | IO[bytes]) -> Image.Image:
    with Image.open(path) as file:
        if file.width * file.height > MOST_PIXELS:
            raise OSError(f"{file.width} x {file.height} is over the limit of {MOST_PIXELS} pixels")
        return as_shown(file)


def as_shown(stored: Image.Image) -> Image.Image:
    """Upright, opaque and 8 bits deep, as a viewer shows it. The mode is L or RGB."""
    picture = ImageOps.exif_transpose(stored)
    assert picture is not None
    if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip instead of scale
        values = np.asarray(picture)
        levels = np.where(values == picture.info.get("transparency"), 255, values / 257)
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if picture.mode == "F" and np.asarray(picture).max() <= 1:
        return to_picture(torch.tensor(np.asarray(picture))[None])
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert(mode)


def channels_first(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)


def to_picture(image: Tensor, bounds: tuple[float, float] = (0, 1)) -> Image.Image:
    levels = (image.numpy() - bounds[0]) * (255 / (bounds[1] - bounds[0]))
    pixels = levels.round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


@dataclass(frozen=True)
class Fitting:
    """Brings pictures to the channels and size that a model takes."""

    shape: tuple[int, ...]
    resize: Callable[[Image.Image], Tensor] | None  # None if all must have the size already
    description: str

    @classmethod
    def choose(cls, model: Any, size: int | None, found: Sequence[int]) -> "Fitting":
        """`found` is the shape of the first image, which serves where the model does not say."""
        own = getattr(model, "preprocessing", None)
        own = own if isinstance(own, Preprocessing) else None
        fixed = getattr(model, "input_shape", None)  # of an exported program
        fixed = fixed if isinstance(fixed, tuple) and len(fixed) == 3 else None
        channels = own.shape[0] if own else fixed[0] if fixed else first_channels(model) or found[0]
        if size is not None:
            if size < 1:
                raise InputError(f"size must be at least 1 pixel, not {size}.")

            def resize(picture: Image.Image) -> Tensor:
                return channels_first(ImageOps.fit(picture, (size, size)))

            text = f"bicubic resize and centre crop to {size} x {size}"
            return cls((channels, size, size), resize, f"{text}, unless already that size")
        if own:
            return cls(tuple(own.shape), own.resize, f"{own.description}, unless already that size")
        return cls((channels, *found[1:]), None, f"no resize: {found[1]} x {found[2]}")

    def at_own_size(self, picture: Image.Image, name: str) -> Tensor:
        """Fits the channels alone."""
        if picture.width * picture.height > MOST_PIXELS_AT_FULL_SIZE:
            raise InputError(
                f"{name} has over {MOST_PIXELS_AT_FULL_SIZE:,} pixels, the limit for an attack at "
                "full size; shrink it first."
            )
        return channels_first(picture.convert(self.mode))

    @property
    def mode(self) -> str:
        return "L" if self.shape[0] == 1 else "RGB"

    def __call__(self, picture: Image.Image, name: str) -> Tensor:
        picture = picture.convert(self.mode)
        # Resizing a picture that is ready would blur an adversarial image away.
        if (picture.height, picture.width) == self.shape[1:]:
            return channels_first(picture)
        if self.resize is None:
            raise InputError(
                f"{name} is {picture.height} x {picture.width}, but the first image is "
                f"{self.shape[1]} x {self.shape[2]}; give the model's input size with --size."
            )
        return self.resize(picture)


def first_channels(model: Any) -> int | None:
    """3 if the model opens with a colour convolution, 1 if with a grey one."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    first = next((module for module in modules if isinstance(module, nn.Conv2d)), None)
    return first.in_channels if first and first.in_channels in (1, 3) else None
