"""What real pipelines do to a picture, by Pillow itself, and how a gradient passes back through it.

A treatment takes a picture and a strength. It gives the new picture, and a `Pull`, which only
steers a search. Whatever else is random comes from Python's own generator.
"""

import io
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor
from torch.nn import functional as F

from yoao.core.errors import InputError
from yoao.core.warps import similarity, warped
from yoao.data.codecs import through_halved_chroma, through_jpeg

# From the gradient at the new picture to that at the old one: (1, channels, height, width).
Pull = Callable[[Tensor], Tensor]
Treated = tuple[Image.Image, Pull]
FILTERS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS
WARP_FILTERS = FILTERS[:2]  # all that Pillow warps with
LONGEST_SIDES = {"JPEG": 65500, "WEBP": 16383}


def jpeg(picture: Image.Image, quality: float) -> Treated:
    stored = compressed(picture, "JPEG", quality)
    return stored.convert(picture.mode), partial(through_jpeg, picture, stored.quantization)


def webp(picture: Image.Image, quality: float) -> Treated:
    return compressed(picture, "WEBP", quality).convert(picture.mode), through_halved_chroma


def compressed(picture: Image.Image, codec: str, quality: float) -> Any:
    if max(picture.size) > LONGEST_SIDES[codec]:
        raise InputError(
            f"{codec} holds at most {LONGEST_SIDES[codec]} pixels a side, and an image has "
            f"{max(picture.size)}; make it smaller, or leave {codec.lower()} out."
        )
    picture.save(file := io.BytesIO(), codec, quality=round(quality))
    return Image.open(file, formats=[codec])


def resize(picture: Image.Image, factor: float, resample: int | None = None) -> Treated:
    size = max(round(factor * picture.width), 1), max(round(factor * picture.height), 1)
    return resize_to(picture, size, resample)


def resize_to(picture: Image.Image, size: tuple[int, int], resample: int | None = None) -> Treated:
    """`size` is (width, height). The filter is drawn, unless it is given."""
    before, area = picture.size[::-1], math.prod(size) / math.prod(picture.size)

    def pull(gradient: Tensor) -> Tensor:
        return area * F.interpolate(gradient, before, mode="bilinear", antialias=True)

    return picture.resize(size, resample or random.choice(FILTERS)), pull


def blur(picture: Image.Image, deviation: float) -> Treated:
    def pull(gradient: Tensor) -> Tensor:
        from torchvision.transforms.v2.functional import gaussian_blur

        reach = min(math.ceil(2.5 * deviation), min(picture.size) - 1)
        return gaussian_blur(gradient, 2 * reach + 1, deviation) if reach else gradient

    return picture.filter(ImageFilter.GaussianBlur(deviation)), pull


def brighten(picture: Image.Image, factor: float) -> Treated:
    def pull(gradient: Tensor) -> Tensor:
        unclipped = torch.from_numpy(np.atleast_3d(np.asarray(picture)) * factor <= 255)
        return factor * gradient * unclipped.permute(2, 0, 1).to(gradient.device)

    return ImageEnhance.Brightness(picture).enhance(factor), pull


def add_noise(picture: Image.Image, deviation: float) -> Treated:
    levels, generator = np.asarray(picture), np.random.default_rng(random.getrandbits(64))
    noisy = levels + 255 * deviation * generator.standard_normal(levels.shape, np.float32)
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8)), lambda gradient: gradient


def view(picture: Image.Image, warp: Tensor) -> Treated:
    """The picture under a (1, 3, 3) warp. What comes into the frame is black."""
    centre = torch.tensor([picture.size]).to(warp) / 2
    from_centre = similarity(warp.new_ones(1), warp.new_zeros(1), centre)
    back = (from_centre @ warp.inverse() @ from_centre.inverse()).flatten()
    seen = picture.transform(
        picture.size, Image.Transform.PERSPECTIVE, (back[:8] / back[8]).tolist(),
        random.choice(WARP_FILTERS),
    )  # fmt: skip
    area = float(warp[0, :2, :2].det().abs())
    return seen, lambda gradient: area * warped(gradient, warp.inverse())


def turn(size: Sequence[int], degrees: float) -> Tensor:
    """Either way."""
    angle = torch.tensor([random.choice((-1, 1)) * degrees])
    return similarity(torch.ones(1), angle, torch.zeros(1, 2))


def crop(size: Sequence[int], share: float) -> Tensor:
    """A window with that share of each side, anywhere, enlarged to fill the frame."""
    shift = [random.uniform(-1, 1) * side * (1 / share - 1) / 2 for side in size]
    return similarity(torch.tensor([1 / share]), torch.zeros(1), torch.tensor([shift]))


def slant(size: Sequence[int], distortion: float) -> Tensor:
    """As torchvision's RandomPerspective: corners move in by up to that share of half a side."""
    equations, ends = [], []
    for x, y in (-1, -1), (1, -1), (1, 1), (-1, 1):
        u, v = (end * (1 - distortion * random.random()) for end in (x, y))
        equations += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
        ends += [u, v]
    warp = torch.tensor([*np.linalg.solve(equations, ends).tolist(), 1]).view(1, 3, 3)
    half = torch.tensor([size[0] / 2, size[1] / 2, 1])
    return half[:, None] * warp / half
