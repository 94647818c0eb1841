"""A Hugging Face image processor, taken apart into its resize and its normalisation.

Processors name these steps in many ways, so they are read off the answers to plain colours.
"""

from typing import Any

from PIL import Image, ImageOps
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.core.preprocessing import Preprocessing

SQUARE, WIDE, LARGER = (64, 64), (128, 64), (96, 96)


class Processing:
    def __init__(self, processor: Any, channels: int) -> None:
        self.processor, self.name = processor, type(processor).__name__
        self.mode = "L" if channels == 1 else "RGB"
        self.black, self.white, red, grey = map(self._centre, ("black", "white", "red", "#333"))
        # Such as one that scales each image by its own brightness.
        affine = ((grey - self.black) / (self.white - self.black) - 0.2).abs().max() < 1e-3
        if channels not in (1, 3) or len(grey) != channels or not affine:
            raise self._unusable(f"does not just resize and normalise {channels} channels")
        self.reversed_channels = channels == 3 and bool(2 * red[0] < (self.black + self.white)[0])

    @property
    def normalization(self) -> tuple[list[float], list[float]]:
        std = 1 / (self.white - self.black)
        means = [round(value, 6) for value in (-self.black * std).tolist()]
        return means, [float(f"{value:.6g}") for value in std.tolist()]

    @property
    def preprocessing(self) -> Preprocessing | None:
        """None if it leaves the size to the image."""
        square, wide, larger = (
            self._process(Image.new(self.mode, size)).shape for size in (SQUARE, WIDE, LARGER)
        )
        if square != larger:
            return None
        channels, height, width = square
        if square == wide:
            text = f"the resize and crop of {self.name}, to {height} x {width}"
            return Preprocessing((channels, height, width), self._pixels, text)

        def cropped(picture: Image.Image) -> Tensor:
            """A batch needs one shape, and this is the one that the processor leaves as it is."""
            side = min(picture.size)
            return self._pixels(ImageOps.fit(picture, (side, side), Image.Resampling.NEAREST))

        text = f"a centre crop to a square and the resize of {self.name}, to {height} x {width}"
        return Preprocessing((channels, height, width), cropped, text)

    def _pixels(self, picture: Image.Image) -> Tensor:
        black, white = self.black[:, None, None], self.white[:, None, None]
        shares = (self._process(picture) - black) / (white - black)
        pixels = (255 * shares).round().clamp(0, 255).byte()
        return pixels.flip(0) if self.reversed_channels else pixels

    def _centre(self, colour: str) -> Tensor:
        values = self._process(Image.new(self.mode, SQUARE, colour))
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    def _process(self, picture: Image.Image) -> Tensor:
        try:
            values = self.processor(picture, return_tensors="pt")["pixel_values"][0]
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            size = f"{picture.height} x {picture.width}"
            raise self._unusable(f"fails on an image of {size} ({brief(error)})") from error
        if values.ndim != 3 or not values.numel():
            raise self._unusable(f"gives no image, but a tensor of shape {tuple(values.shape)}")
        return values.double()

    def _unusable(self, cause: str) -> InputError:
        return InputError(
            f"This model's {self.name} {cause}; wrap the model to take pixels in [0, 1], and name "
            "that as FILE.py:FUNCTION."
        )
