"""Class maps, drawn over their images."""

import colorsys

import torch
from torch import Tensor

from yoao.tasks.segmentation.goal import IGNORED

OPACITY = 0.6
GOLDEN = 0.618034  # of a turn between the hues of neighbouring classes, so that none repeats


def colour(index: int) -> tuple[float, float, float]:
    if index == IGNORED:
        return 1, 1, 1
    # Class 0 is mostly the background, which should not draw the eye.
    return colorsys.hsv_to_rgb(index * GOLDEN % 1, 0.9, 1 - index % 3 / 5) if index else (0, 0, 0)


def overlay(image: Tensor, classes: Tensor) -> Tensor:
    """Of an image, (channels, height, width) in [0, 1], in grey, and its flat map."""
    present, places = classes.view(image.shape[1:]).unique(return_inverse=True)
    palette = torch.tensor([colour(index) for index in present.tolist()]).to(image)
    return image.mean(0).lerp(palette[places].movedim(2, 0), OPACITY)
