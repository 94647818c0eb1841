"""A loader's resize and crop as a step of the model: its real values, with a gradient."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yoao.core.bypass import with_gradient_of
from yoao.data.pictures import to_picture

Loader = Callable[[Image.Image], Tensor]  # from a picture to 8-bit pixels


def triangle(t: Tensor) -> Tensor:
    return (1 - t).clamp(min=0)


def cubic(t: Tensor) -> Tensor:
    """Keys's kernel with a = −1/2, as in Pillow."""
    return torch.where(t < 1, 1 + t**2 * (1.5 * t - 2.5), (t < 2) * -0.5 * (t - 1) * (t - 2) ** 2)


class ThroughLoader:
    """Forward, each image goes as 8-bit pixels through `loader`, just as its saved file would.

    Backward, the loader is taken as two matrices, one for each axis. Where it samples is read off
    its answer to a ramp, so any resize and crop will do.
    """

    def __init__(self, loader: Loader, bounds: tuple[float, float]) -> None:
        self.loader, self.bounds = loader, bounds
        self._shape: torch.Size | None = None

    def __call__(self, images: Tensor) -> Tensor:
        low, high = self.bounds
        pictures = (to_picture(image, self.bounds) for image in images.detach().cpu())
        real = torch.stack([self.loader(picture) for picture in pictures]).to(images)
        real = real.mul_(high - low).div_(255).add_(low)
        if not images.requires_grad:
            return real
        if self._shape != images.shape[1:]:
            self._shape = images.shape[1:]
            self._matrices = matrices(self.loader, images[0].detach(), real[0])
        down, across = self._matrices
        return with_gradient_of(real, down @ images @ across.T)


def resized_like(loader: Loader, image: Tensor) -> Tensor:
    """As `loader` would resize and crop, but without its rounding to 8 bits."""
    low, high = image.aminmax()
    stretched = (image - low) / (high - low).clamp(min=1)
    down, across = matrices(loader, stretched, loader(to_picture(stretched)) / 255)
    return down @ image @ across.T


def matrices(loader: Loader, image: Tensor, real: Tensor) -> list[Tensor]:
    """For each axis, with the kernel that comes nearer to the `real` result."""
    spans = [distances(loader, image.shape, axis).to(image) for axis in (0, 1)]
    choices = [[kernel(t) for t in spans] for kernel in (triangle, cubic)]
    choices = [[m / m.sum(1, keepdim=True).clamp(min=1e-6) for m in pair] for pair in choices]
    return min(choices, key=lambda m: float((m[0] @ image @ m[1].T - real).abs().mean()))


def distances(loader: Loader, shape: torch.Size, axis: int) -> Tensor:
    """From each output's centre to each input's, in units of the kernel's width."""
    length = shape[1 + axis]
    centres = torch.arange(length) + 0.5
    ramp = (centres / length).view((-1, 1) if axis == 0 else (1, -1)).expand(shape)
    seen = loader(to_picture(ramp))[0].double().movedim(axis, 0)
    places = seen[:, seen.shape[1] // 2].numpy() * length / 255
    outputs = np.arange(len(places))
    # The middle half is clear of the edges and of any padding.
    middle = slice(len(places) // 4, len(places) - len(places) // 4)
    stride, first = length, places[0]  # for a single output, through which no line is fitted
    if len(places) > 1:
        stride, first = np.polyfit(outputs[middle], places[middle], 1)
    sources = torch.from_numpy(first + stride * outputs)
    return (sources[:, None] - centres).abs() / max(stride, 1)
