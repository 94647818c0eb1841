"""Images of more than 8 bits. They are held as whole numbers from 0 to 65535."""

import io
import struct
import sys
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import putchunk

SHALLOW, DEEP = 256, 65536  # levels
WIDENING = (DEEP - 1) // (SHALLOW - 1)  # An 8-bit level times this is the same grey in 16 bits.
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
ALWAYS_SHALLOW = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".webp"}
# What Pillow's decoders raise for a damaged file.
UNREADABLE = OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError
MOST_PIXELS = 178_956_970  # Pillow's own limit, which other libraries switch off
Source = Path | bytes


@dataclass(frozen=True)
class Depth:
    levels: int = SHALLOW
    # The highest value in the files of 32-bit integers or floats, which do not say what white is.
    peak: float = 0

    @classmethod
    def of(cls, sources: Iterable[Source]) -> "Depth":
        """One depth for all, so that a dark scan is not taken for a bright 8-bit one."""
        deep, peak = False, 0.0
        for source in sources:
            try:
                if isinstance(source, Path) and source.suffix.lower() in ALWAYS_SHALLOW:
                    continue
                if (start := first_bytes(source)).startswith(PNG_SIGNATURE):
                    deep |= start.endswith(b"\x10")  # far quicker than first_gradient it
                    continue
                with opened(source) as file:
                    deep |= has_16_bits(file) or file.mode == "F"
                    if file.mode in ("I", "F") and not has_16_bits(file):
                        peak = max(peak, float(np.asarray(file).max()))
            except UNREADABLE:  # Reading it as an input reports the cause.
                continue
        return cls(DEEP if deep or peak >= SHALLOW else SHALLOW, peak)


def first_bytes(source: Source) -> bytes:
    """Up to the bit depth in a PNG file's header."""
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        return file.read(25)


def opened(source: Source) -> Any:
    file = Image.open(source if isinstance(source, Path) else io.BytesIO(source))
    if file.width * file.height > MOST_PIXELS:
        file.close()
        raise OSError(f"{file.width} x {file.height} is over the limit of {MOST_PIXELS} pixels")
    return file


def has_16_bits(file: Any) -> bool:
    grey = file.mode.startswith("I;16") or (file.mode == "I" and file.format in ("PNG", "PPM"))
    return grey or has_deep_colour(file)


def has_deep_colour(file: Any) -> bool:
    """Pillow decodes only the high byte of such an image's values."""
    tiles = getattr(file, "tile", None) if file.mode in ("RGB", "RGBA") else None
    return bool(tiles and raw_mode(tiles[0]).endswith((";16B", ";16L", ";16N")))


def raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def with_low_bytes(file: Any) -> Any:
    """Makes Pillow decode the other byte, by telling it of the opposite byte order."""

    def swapped(tile: Any) -> Any:
        mode = raw_mode(tile)
        order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}[mode[-1]]
        # Grey with alpha has one order only. As ARGB, its low bytes come out as red and blue.
        mode = "ARGB" if mode.startswith("LA") else mode[:-1] + order
        return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)

    file.tile = [swapped(tile) for tile in file.tile]
    return file


def grey_levels(picture: Image.Image, declared: bool, peak: float) -> NDArray[Any]:
    """Of Pillow's modes I;16, I and F. Unless `declared` 16-bit, white is 1, 255 or 65535."""
    values = np.asarray(picture)
    peak = max(peak, float(values.max()))
    if declared or peak >= SHALLOW:
        white = DEEP - 1
    else:
        white = 1 if picture.mode == "F" and peak <= 1 else SHALLOW - 1
    levels = values if white == DEEP - 1 else values.astype(float) * ((DEEP - 1) / white)
    if not -0.5 < levels.min() <= levels.max() < DEEP - 0.5:
        raise ValueError(f"its values, {values.min():g} to {values.max():g}, leave 0 to {white}")
    levels = levels.round().astype(np.int32)
    return np.where(values == picture.info.get("transparency"), DEEP - 1, levels)


def write_deep_png(path: Path, levels: NDArray[Any]) -> None:
    """From (height, width, channels). Pillow cannot write 16-bit colour."""
    height, width, channels = levels.shape
    header = struct.pack(">2I5B", width, height, 16, 2 * (channels == 3), 0, 0, 0)
    rows = np.ascontiguousarray(levels, ">u2").reshape(height, -1).view(np.uint8)
    unfiltered = np.pad(rows, ((0, 0), (1, 0)))
    with path.open("wb") as file:
        file.write(PNG_SIGNATURE)
        putchunk(file, b"IHDR", header)
        putchunk(file, b"IDAT", zlib.compress(unfiltered.tobytes(), 1))
        putchunk(file, b"IEND", b"")
