"""Writing images and tables for the readers' tests."""

import io
from pathlib import Path

import numpy as np
from PIL import Image


def noise(count, seed=0, shape=(8, 8, 3)):
    return np.random.default_rng(seed).integers(64, 192, (count, *shape), dtype=np.uint8)


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def levels_of(data):
    """Channels last, as whole 8-bit levels."""
    return (data.read(slice(None)).inputs * 255).round().byte().permute(0, 2, 3, 1).numpy()
