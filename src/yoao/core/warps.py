"""Differentiable zooms, turns, shifts and changes of perspective.

A warp is a homography, (rows, 3, 3), from the source to the result. Its coordinates are (x, y) in
pixels from each one's centre.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

Padding = Literal["zeros", "border", "reflection"]


def similarity(zoom: Tensor, degrees: Tensor, shift: Tensor) -> Tensor:
    """Zooms and turns clockwise about the centre, and then moves by `shift`, (rows, 2)."""
    cos, sin = zoom * degrees.deg2rad().cos(), zoom * degrees.deg2rad().sin()
    (x, y), zero = shift.unbind(1), torch.zeros_like(zoom)
    return torch.stack([cos, -sin, x, sin, cos, y, zero, zero, zero + 1], 1).view(-1, 3, 3)


def random_similarity(
    draws: Tensor, size: Sequence[int], zoom: tuple[float, float], degrees: float, shift: float
) -> Tensor:
    """From uniform `draws` in [0, 1), (rows, 4), for images of this (height, width).

    It turns by up to `degrees` either way, and moves by up to the share `shift` of each side.
    """
    signed = 2 * draws - 1
    moves = shift * signed[:, 2:] * draws.new_tensor([size[1], size[0]])
    return similarity(zoom[0] + (zoom[1] - zoom[0]) * draws[:, 0], degrees * signed[:, 1], moves)


def moved(points: Tensor, warps: Tensor) -> Tensor:
    """Where the points, (rows, n, 2), come to lie."""
    projected = points @ warps[:, :, :2].mT + warps[:, None, :, 2]
    return projected[..., :2] / projected[..., 2:]


def sources(warps: Tensor, source: Sequence[int], size: Sequence[int]) -> Tensor:
    """Where each pixel of the result lies in the source, whose edges are at −1 and 1."""
    y, x = (torch.arange(side).to(warps) - (side - 1) / 2 for side in size)
    scale = warps.new_tensor([2 / source[1], 2 / source[0], 1])[:, None]
    a, b, c = (scale * warps.inverse())[..., None, None].unbind(2)
    projected = a * x + (b * y[:, None] + c)
    return (projected[:, :2] / projected[:, 2:]).permute(0, 2, 3, 1)


def warped(images: Tensor, warps: Tensor, padding: Padding = "zeros") -> Tensor:
    """By bilinear sampling. The result has the images' own size."""
    grid = sources(warps.to(images), images.shape[2:], images.shape[2:])
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)
