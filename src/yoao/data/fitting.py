"""Brings pictures to the channels and size that a model takes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from yoao.core.errors import InputError
from yoao.core.preprocessing import Preprocessing
from yoao.data.depth import DEEP
from yoao.data.pictures import Picture, channels_first, with_channels
from yoao.data.resampling import Loader, resized_like

LARGEST_SIZE = 8000  # a side of the largest photo that an attack takes


@dataclass(frozen=True)
class Fitting:
    shape: tuple[int, ...]
    resize: Loader | None  # None if all must have the size already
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
            if not 1 <= size <= LARGEST_SIZE:
                raise InputError(f"size must be from 1 to {LARGEST_SIZE} pixels, not {size}.")

            def resize(picture: Image.Image) -> Tensor:
                return channels_first(ImageOps.fit(picture, (size, size)))

            text = f"bicubic resize and centre crop to {size} x {size}"
            return cls((channels, size, size), resize, f"{text}, unless already that size")
        if own:
            return cls(tuple(own.shape), own.resize, f"{own.description}, unless already that size")
        return cls((channels, *found[1:]), None, f"no resize: {found[1]} x {found[2]}")

    def at_own_size(self, picture: Picture, name: str) -> Tensor:
        """Fits the channels alone."""
        return channels_first(with_channels(picture, self.shape[0]))

    def __call__(self, picture: Picture, name: str) -> Tensor:
        picture = with_channels(picture, self.shape[0])
        height, width = picture.shape[1:] if isinstance(picture, Tensor) else picture.size[::-1]
        # Resizing a picture that is ready would blur an adversarial image away.
        if (height, width) == self.shape[1:]:
            return channels_first(picture)
        if self.resize is None:
            raise InputError(
                f"{name} is {height} x {width}, but the first image is "
                f"{self.shape[1]} x {self.shape[2]}; give the model's input size with --size."
            )
        if isinstance(picture, Tensor):
            return resized_at_depth(self.resize, picture).round().clamp(0, DEEP - 1).int()
        return self.resize(picture)


def resized_at_depth(resize: Loader, levels: Tensor) -> Tensor:
    """Pillow, timm and torchvision resize floats too. A processor that makes bytes is imitated."""
    with suppress(TypeError, ValueError, RuntimeError):
        planes = [resize(Image.fromarray(p)) for p in np.ascontiguousarray(levels, np.float32)]
        if planes[0].is_floating_point() and len(planes[0]) == 1:
            return torch.cat(planes)
    return resized_like(resize, levels.float())


def first_channels(model: Any) -> int | None:
    """3 if the model opens with a colour convolution, 1 if with a grey one."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    first = next((module for module in modules if isinstance(module, nn.Conv2d)), None)
    return first.in_channels if first and first.in_channels in (1, 3) else None
