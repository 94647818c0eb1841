"""A detector's data: images at their own sizes, with their annotations if there are any."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from yoao.core.samples import Samples
from yoao.core.seeds import own_random_numbers, random_state
from yoao.data.coco import Annotation, Annotations, read_coco
from yoao.data.encoded import Request, from_encoded
from yoao.data.folders import find_images
from yoao.data.imageset import ImageSet
from yoao.data.pictures import channels_first
from yoao.errors import InputError

Scenes = tuple[ImageSet, Annotations | None]


def scenes_of(images: Any, annotations: Any, model: Any, limit: int | None = None) -> Scenes:
    """From a path, a batch, or any sequence of images or of (image, annotation) pairs."""
    if isinstance(images, str | os.PathLike):
        data = from_path(Path(images).expanduser(), model, limit)
    else:
        data, own = from_memory(images)
        if own is not None and annotations is not None:
            raise InputError("The data carries its own annotations; leave `annotations` out.")
        annotations = annotations if own is None else own
    if annotations is None:
        return data, None
    if isinstance(annotations, str | os.PathLike):
        if not isinstance(images, str | os.PathLike):
            raise InputError("A COCO file names image files; pass their folder as the images.")
        if not (path := Path(annotations).expanduser()).is_file():
            raise InputError(f"There is no file {path}; check the path of the annotations.")
        return data.reading(lambda: [path]), read_coco(path, data.ids)
    if len(annotations) != len(data):
        raise InputError(
            f"There are {len(annotations)} annotations for {len(data)} images; pass one for each."
        )
    return data, Annotations([Annotation.of(given) for given in annotations])


def are_annotations(labels: Any) -> bool:
    """Whether the labels are a detector's: a COCO file, or a dictionary for each image."""
    if isinstance(labels, str | os.PathLike):
        return Path(labels).suffix.lower() == ".json"
    return isinstance(labels, list | tuple) and any(isinstance(x, Mapping) for x in labels[:1])


def from_path(path: Path, model: Any, limit: int | None) -> ImageSet:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}; check the path.")
    root, ids = (path, find_images(path)) if path.is_dir() else (path.parent, [path.name])
    if not ids:
        raise InputError(f"There are no images in {root}; name a folder of PNG or JPEG files.")
    request = Request(model, limit=limit, unresized=True)
    data = from_encoded(path, ids, lambda row: root / ids[row], lambda _: (None, None), request)
    return data.reading(lambda: (root / name for name in ids))


def from_memory(items: Any) -> tuple[ImageSet, list[Any] | None]:
    if not (hasattr(items, "__getitem__") and hasattr(items, "__len__") and len(items)):
        raise InputError(
            "Pass the images as a folder, a batch, or a list or Dataset with at least one image."
        )
    with own_random_numbers(0, cpu := torch.device("cpu")):
        before, paired = random_state(cpu), isinstance(items[0], tuple | list)
        if paired and random_state(cpu) != before:
            raise InputError(
                "The Dataset draws random numbers, so an image could be parted from its boxes; "
                "pass it without random transforms."
            )

    def pixels(rows: Sequence[int]) -> Tensor:
        return torch.stack([as_image(items[row][0] if paired else items[row]) for row in rows])

    ids = [str(row) for row in range(len(items))]
    data = ImageSet(ids, None, pixels([0]).shape[1:], pixels, bytes, "none", own_sizes=True)
    return data, [items[row][1] for row in range(len(items))] if paired else None


def as_image(given: Any) -> Tensor:
    if isinstance(given, Image):
        # Not turned by its EXIF tag, since the caller's boxes are on the picture as it is.
        return channels_first(given.convert("RGB"))
    image = Samples.checked(given[None] if isinstance(given, Tensor | np.ndarray) else given, None)
    if image.inputs.ndim != 4 or image.inputs.shape[1] > 4:
        raise InputError(
            f"An image has shape {tuple(image.inputs.shape[1:])}; pass a list of images that are "
            "each (channels, height, width)."
        )
    return image.inputs[0].as_subclass(Tensor)
