"""Which part of a change gets through a lossy codec, as a map of gradients, (1, channels, h, w)."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from yoao.data.pictures import LUMA, channels_first

BLOCK = 8  # pixels a side
YCBCR = LUMA, (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312)  # from RGB, as in JFIF
# About how far a step of a search moves one coefficient, in levels. From 0.5 to 5 measure alike.
REACH = 1.5


def through_jpeg(
    picture: Image.Image, tables: Mapping[int, Sequence[int]], gradient: Tensor
) -> Tensor:
    """At `picture`, for a file with these quantisation `tables`.

    Rounding a large coefficient passes a change on average. But most coefficients lie deep in the
    interval that rounds to zero, where a change is lost, so the budget is kept away from them.
    """
    planes = channels_first(picture if picture.mode == "L" else picture.convert("YCbCr"))
    planes = whole_blocks(planes[None].to(gradient) - 128, "replicate")

    def luma(slope: Tensor) -> Tensor:
        return past_rounding(planes[:, :1], slope, tables[0])

    def chroma(slope: Tensor) -> Tensor:
        return past_rounding(F.avg_pool2d(planes[:, 1:], 2), slope, tables[1])

    return by_plane(gradient, luma, chroma)


def through_halved_chroma(gradient: Tensor) -> Tensor:
    """For a codec whose rounding is passed straight through."""
    return by_plane(gradient, lambda slope: slope, lambda slope: slope)


def by_plane(
    gradient: Tensor, luma: Callable[[Tensor], Tensor], chroma: Callable[[Tensor], Tensor]
) -> Tensor:
    """Back through the change to YCbCr, in which colour has half the resolution (4:2:0)."""
    (channels, height, width), slope = gradient.shape[1:], whole_blocks(gradient, "constant")
    if channels == 1:
        return luma(slope)[:, :, :height, :width]
    to_planes = slope.new_tensor(YCBCR)
    slope = torch.einsum("cp,nchw->nphw", to_planes.inverse(), slope)
    colour = F.interpolate(chroma(F.avg_pool2d(slope[:, 1:], 2)), scale_factor=2)
    slope = torch.einsum("pc,nphw->nchw", to_planes, torch.cat([luma(slope[:, :1]), colour], 1))
    return slope[:, :, :height, :width]


def past_rounding(planes: Tensor, slope: Tensor, table: Sequence[int]) -> Tensor:
    transform, steps = cosines().to(slope), slope.new_tensor(table)[:, None]

    def coefficients(values: Tensor) -> Tensor:
        return transform @ F.pixel_unshuffle(values, BLOCK).unflatten(1, (-1, BLOCK**2)).flatten(3)

    passed = coefficients(planes).abs_().add_(REACH).div_(steps / 2).clamp_(max=1).square_()
    blocks = transform.T @ passed.mul_(coefficients(slope))
    return F.pixel_shuffle(blocks.view(1, -1, *(side // BLOCK for side in slope.shape[2:])), BLOCK)


def whole_blocks(values: Tensor, mode: str) -> Tensor:
    """Of the halved chroma too."""
    return F.pad(
        values, (0, -values.shape[3] % (2 * BLOCK), 0, -values.shape[2] % (2 * BLOCK)), mode
    )


@cache
def cosines() -> Tensor:
    """The orthonormal discrete cosine transform of a flattened block."""
    places = torch.arange(BLOCK, dtype=torch.float32, device="cpu")
    rows = ((2 * places + 1) * places[:, None] * math.pi / (2 * BLOCK)).cos()
    rows = F.normalize(rows, dim=1)
    return torch.kron(rows, rows)
