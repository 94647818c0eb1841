"""What a model tells the loaders of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL.Image import Image
from torch import Tensor


@dataclass(frozen=True)
class Preprocessing:
    """How a photo becomes an input: `resize` gives 8-bit pixels of `shape`."""

    shape: tuple[int, int, int]
    resize: Callable[[Image], Tensor]
    description: str
