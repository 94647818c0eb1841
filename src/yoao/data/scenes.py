"""A detector's data: images at their own sizes, with their annotations if there are any."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.samples import Samples
from yoao.core.seeds import own_random_numbers, random_state
from yoao.data.coco import Annotation, Annotations
from yoao.data.coco_file import CocoFile
from yoao.data.encoded import Request
from yoao.data.folders import find_images, unlabelled
from yoao.data.imageset import ImageSet
from yoao.data.paths import located, path_and_split
from yoao.data.pictures import as_shares, as_shown, channels_first, with_channels
from yoao.data.sampling import kept_rows
from yoao.data.splits import WHOLE, by_path, chosen

Scenes = tuple[ImageSet, Annotations | None]


def scenes_of(images: Any, annotations: Any, model: Any, limit: int | None = None) -> Scenes:
    """From a path, a batch, or any sequence of images or of (image, annotation) pairs."""
    file = isinstance(annotations, str | os.PathLike)
    if isinstance(images, str | os.PathLike):
        coco = read_coco(annotations) if file else None
        data = from_path(Path(images), coco, Request(model, limit=limit, unresized=True))
        if coco:
            return data, coco.annotations(data.ids)
    else:
        data, own = from_memory(images)
        if own is not None and annotations is not None:
            raise InputError("The data carries its own annotations; leave `annotations` out.")
        annotations = annotations if own is None else own
    if annotations is None:
        return data, None
    if file:
        raise InputError("A COCO file names image files; pass their folder as the images.")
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


def scenes_for_training(scenes: Scenes, annotations: Any) -> tuple[Scenes, Scenes | None]:
    """Those to learn from, and those to judge on if the COCO file covers a split for that."""
    if not (scenes[0].divided and isinstance(annotations, str | os.PathLike)):
        return scenes, None
    coco, (learned, judged) = read_coco(annotations), scenes[0].divided()
    return (learned, coco.annotations(learned.ids)), (judged, coco.annotations(judged.ids))


def read_coco(path: str | os.PathLike[str]) -> CocoFile:
    if not (file := located(Path(path))).is_file():
        raise InputError(f"{path} is a folder; name the file of COCO annotations.")
    return CocoFile(file)


def from_path(path: Path, coco: CocoFile | None, request: Request) -> ImageSet:
    path, split = path_and_split(path)
    root, ids = (path, find_images(path)) if path.is_dir() else (path.parent, [path.name])
    if not ids:
        raise InputError(f"There are no images in {root}; name a folder of PNG or JPEG files.")
    groups = by_path(ids)
    if coco and WHOLE not in groups and not split:
        groups = {n: g for n, g in groups.items() if any(map(coco.matches, g))} or {WHOLE: ids}
        if len(groups) > 1:  # Images of two splits may not claim one entry.
            coco.records([name for group in groups.values() for name in group])

    def read(ids: Sequence[str], request: Request) -> ImageSet:
        if not coco:
            return unlabelled(root, ids, request)
        rows, said = kept_rows([coco.main_category(name) for name in ids], request.limit)
        kept = [ids[row] for row in rows]
        data = unlabelled(root, kept, replace(request, upright=coco.drawn_upright(root, kept)))
        return replace(data, choices=said).reading(lambda: [coco.path, *(root / n for n in ids)])

    splits = {name: partial(read, group) for name, group in groups.items()}
    return chosen(path, splits, replace(request, split=split))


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

    def source(row: int) -> bytes:
        image = pixels([row]).float().cpu()
        return f"{tuple(image.shape)}".encode() + image.numpy().tobytes()

    ids = [str(row) for row in range(len(items))]
    data = ImageSet(ids, None, pixels([0]).shape[1:], pixels, source, "none", own_sizes=True)
    return data, [items[row][1] for row in range(len(items))] if paired else None


def as_image(given: Any) -> Tensor:
    if isinstance(given, Image):
        # Not turned by its EXIF tag, since the caller's boxes are on the picture as it is.
        if given.mode[0] in "IF":  # which `convert` would clip
            return as_shares(with_channels(as_shown(given, upright=False), 3))
        return channels_first(given.convert("RGB"))
    image = Samples.checked(given[None] if isinstance(given, Tensor | np.ndarray) else given, None)
    if image.inputs.ndim != 4 or image.inputs.shape[1] > 4:
        raise InputError(
            f"An image has shape {tuple(image.inputs.shape[1:])}; pass a list of images that are "
            "each (channels, height, width)."
        )
    return image.inputs[0].as_subclass(Tensor)
