"""A published network together with what is needed to feed it and to read its answer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core.preprocessing import Preprocessing


class Pretrained(nn.Module):
    """Takes pixels in [0, 1]. A user's own module may carry the same attributes."""

    mean: Tensor
    std: Tensor
    task: str | None = None  # its name, if the network does not classify
    reversed_channels = False  # whether the network takes blue first
    processor: Any = None  # a Hugging Face model's, which is saved with its weights
    # As in the network's own pipeline, pixels are normalised first, and then rounded to its dtype.
    takes_exact_pixels = True

    def __init__(
        self,
        network: nn.Module,
        normalization: tuple[Sequence[float], Sequence[float]],
        preprocessing: Preprocessing | None = None,
        class_names: Sequence[str] | None = None,
        class_ids: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.normalization, self.preprocessing = network, normalization, preprocessing
        self.class_names, self.class_ids = class_names, class_ids
        for name, values in zip(("mean", "std"), normalization, strict=True):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.flip(1) if self.reversed_channels else pixels
        dtype = getattr(self.network, "dtype", self.mean.dtype)
        return self.run(((pixels - self.mean) / self.std).to(dtype))

    def run(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)
