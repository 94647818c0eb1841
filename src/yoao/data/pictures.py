"""Between image files and pixels."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from yoao.data.depth import (
    DEEP,
    SHALLOW,
    WIDENING,
    Source,
    grey_levels,
    has_16_bits,
    has_deep_colour,
    opened,
    raw_mode,
    with_low_bytes,
)

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
}  # fmt: skip
LUMA = 0.299, 0.587, 0.114  # as in Pillow's conversion to grey
# Pillow's mode L or RGB, or for a deeper image its 16-bit levels as int32, channels first.
Picture = Image.Image | Tensor


def open_picture(source: Source, peak: float = 0, upright: bool = True) -> Picture:
    """`peak` is that of the data's `Depth`."""
    with opened(source) as file:
        if not has_deep_colour(file):
            return as_shown(file, peak, upright)
        grey, key = raw_mode(file.tile[0]).startswith("LA"), file.info.get("transparency")
        high = channels_first(turned(file, upright)).int()
    with opened(source) as file:
        low = channels_first(turned(with_low_bytes(file), upright))
    levels = (256 * high + low)[: 1 if grey else 3]
    if key:
        levels[:, (levels == torch.tensor(key).view(3, 1, 1)).all(0)] = DEEP - 1
    if len(high) == 4:
        alpha = (256 * high[3] + low[2 if grey else 3]) / (DEEP - 1)
        levels = (DEEP - 1 - (DEEP - 1 - levels) * alpha).round().int()
    return levels


def turned(stored: Image.Image, upright: bool) -> Image.Image:
    return ImageOps.exif_transpose(stored) or stored if upright else stored


def as_shown(stored: Image.Image, peak: float = 0, upright: bool = True) -> Picture:
    """Upright and opaque, as a viewer shows it."""
    picture = turned(stored, upright)
    if picture.mode[0] in "IF":
        declared = has_16_bits(stored)
        levels = grey_levels(picture, declared, peak)
        if picture.mode == "I" and not declared and max(peak, np.asarray(picture).max()) < SHALLOW:
            return Image.fromarray((levels // WIDENING).astype(np.uint8))
        return torch.from_numpy(levels)[None].int()
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert(mode)


def with_channels(picture: Picture, count: int) -> Picture:
    if not isinstance(picture, Tensor):
        return picture.convert("L" if count == 1 else "RGB")
    if len(picture) > count:
        return (picture * torch.tensor(LUMA).view(3, 1, 1)).sum(0, keepdim=True).round().int()
    return picture.expand(count, -1, -1)


def channels_first(picture: Picture) -> Tensor:
    if isinstance(picture, Tensor):
        return picture
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)


def as_shares(picture: Picture) -> Tensor:
    """Channels first, in [0, 1]."""
    return channels_first(picture) / ((DEEP if isinstance(picture, Tensor) else SHALLOW) - 1)


def to_picture(image: Tensor, bounds: tuple[float, float] = (0, 1)) -> Image.Image:
    """8 bits deep."""
    scale = 255 / (bounds[1] - bounds[0])
    # A channel at a time and in place, since a photo at full size is large.
    planes = [(c - bounds[0]).mul_(scale).round_().clamp_(0, 255).byte() for c in image]
    return Image.fromarray(torch.stack(planes, 2).squeeze(2).numpy())
