"""Random changes to training images that keep their class."""

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.errors import InputError

KINDS = "auto", "shift-flip", "shift", "none"


def choose(kind: str, shape: torch.Size) -> str:
    """Colour images are taken as photos. A grey one may be a digit, which a flip would change."""
    if kind not in KINDS:
        raise InputError(f"augment must be one of {', '.join(KINDS)}, not {kind!r}.")
    image = len(shape) == 3 and min(shape[1:]) >= 16
    if kind == "auto":
        return "shift-flip" if image and shape[0] == 3 else "none"
    if kind != "none" and not image:
        raise InputError(f"Inputs of shape {tuple(shape)} cannot be shifted; set augment='none'.")
    return kind


def augmented(images: Tensor, kind: str) -> Tensor:
    if kind == "none":
        return images
    count, _, height, width = images.shape
    if kind == "shift-flip":
        images = images.where(torch.rand(count, 1, 1, 1).to(images.device) < 0.5, images.flip(3))
    most = min(height, width) // 16
    crops = F.pad(images, (most,) * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * most + 1, (2, count))
    return crops[torch.arange(count), :, down, across]
