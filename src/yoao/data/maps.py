"""A segmenter's data: images, each with a map of its pixels' classes."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unicodedata import normalize

import numpy as np
import torch
from PIL import Image
from PIL.ExifTags import Base
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.data.classes import plain
from yoao.data.coco_file import QUARTER_TURNS, CocoFile
from yoao.data.depth import UNREADABLE, opened
from yoao.data.encoded import Request
from yoao.data.fitting import Fitting
from yoao.data.folders import find_images, unlabelled
from yoao.data.imageset import ImageSet, Truth
from yoao.data.paths import located, path_and_split, stem
from yoao.data.resampling import Loader
from yoao.data.scenes import from_path, read_coco
from yoao.data.splits import by_path, chosen

MAP_FOLDERS = {"masks", "mask", "labels", "annotations", "segmentationclass", "gtfine"}
IMAGE_FOLDERS = {"images", "image", "imgs", "jpegimages", "leftimg8bit"}
# What the usual data sets add to the name that an image and its map share.
ENDINGS = r"[_-](mask|label|gt|segmentation|gtfine_labeltrainids|leftimg8bit)$"
LOSSY = ".jpg", ".jpeg", ".jfif", ".avif"
GROUNDS = "background", "unlabeled", "unlabelled"
# Pascal VOC's names, which torchvision's segmenters have, for COCO's categories.
SYNONYMS = {
    "aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv",
}  # fmt: skip
MOST_BEND = 2.0  # levels by which a resized ramp may miss a line
ClassCount = Callable[[Sequence[int]], int]  # asks the model, given the shape of an input


def load_maps(
    path: Path, labels: Path | None, request: Request, ignore: int, offset: int, count: ClassCount
) -> ImageSet | None:
    """`labels` is a folder of maps or a COCO file. None if the data has neither."""
    root, split = path_and_split(path)
    if labels and str(labels).lower() == "none" and not labels.exists():
        return None
    labels = labels and located(labels)
    if labels and labels.suffix.lower() == ".json":
        if offset:
            raise InputError("COCO's categories are matched to the classes; leave the offset out.")
        coco = read_coco(labels)
        data = from_path(path, coco, request)
        return data.mapped(partial(with_outlines, coco, request, ignore, count))
    if (labels and not labels.is_dir()) or not (labels or root.is_dir()):
        return None
    root, ids = (root, find_images(root)) if root.is_dir() else (root.parent, [root.name])
    if labels:
        maps = {name: labels / name for name in find_images(labels)}
    else:
        maps = {name: root / name for name in ids if MAP_FOLDERS & set(name.lower().split("/"))}
        if not maps:
            return None
    taken = {file.resolve() for file in maps.values()}
    if not (ids := [name for name in ids if (root / name).resolve() not in taken]):
        raise InputError(f"There are no images in {root} besides the maps; name their folder.")
    find = partial(counterparts, maps, labels or root, "map")

    def read(ids: Sequence[str], request: Request) -> ImageSet:
        data = unlabelled(root, ids, request)
        return with_maps(data, root, find(data.ids), request, ignore, offset)

    splits = {name: partial(read, group) for name, group in by_path(ids).items()}
    return chosen(root, splits, replace(request, split=request.split or split))


def counterparts(files: dict[str, Path], place: Path, kind: str, ids: Sequence[str]) -> list[Path]:
    """For each image, the one file with its path, or else with its name."""

    def keys(name: str) -> tuple[str, str]:
        *folders, last = normalize("NFC", stem(name)).lower().split("/")
        kept = [folder for folder in folders if folder not in MAP_FOLDERS | IMAGE_FOLDERS]
        return "/".join(["", *kept, last := re.sub(ENDINGS, "", last)]), last

    known, namesakes = defaultdict(list), defaultdict(list)
    for name, file in files.items():
        for key in keys(name):
            known[key].append(file)
    for name in ids:
        namesakes[keys(name)[1]].append(name)
    found = []
    for name in ids:
        by_folder, by_name = keys(name)
        matches = known[by_folder] or known[by_name] * (len(namesakes[by_name]) == 1)
        if len(matches) != 1:
            raise InputError(
                f"{place} has {'several' if matches else 'no'} {kind}{'s' * bool(matches)} for "
                f"{name}; give it one, with the image's name."
            )
        found += matches
    return found


def with_maps(
    data: ImageSet, root: Path, files: Sequence[Path], request: Request, ignore: int, offset: int
) -> ImageSet:
    for name, file in zip(data.ids, files, strict=True):
        check_fit(root / name, file, data.shape)
    # A mask of one object is mostly saved in black and white.
    binary = all(set(read_map(file).unique().tolist()) <= {0, 255} for file in files)
    fit = fitting_of(data, request)

    def read_one(row: int) -> Tensor:
        classes = fit(read_map(files[row]))
        return classes // 255 if binary else classes.where(classes == ignore, classes + offset)

    def source(row: int) -> bytes:
        return files[row].read_bytes() + f"{offset}".encode()

    truth = Truth(lambda rows: torch.stack([read_one(row) for row in rows]), source)
    said = ["black in the maps as class 0, and white as class 1"] * binary
    return replace(data, truth=truth, choices=(*data.choices, *said)).reading(lambda: files)


def read_map(file: Path) -> Tensor:
    """The stored numbers, which in a file with a palette are not its colours."""
    try:
        with opened(file) as picture:
            values = np.array(picture).astype(np.int64)
    except UNREADABLE as error:
        raise InputError(f"{file} cannot be read ({brief(error)}); save it as PNG.") from error
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise InputError(
                f"{file} shows its classes as colours; save their indices, as a grey PNG or as "
                "one with a palette."
            )
        values = colours[..., 0]
    return torch.from_numpy(values)


def check_fit(photo: Path, file: Path, shape: Sequence[int]) -> None:
    """From the headers, so that a run does not end at its last image."""
    if file.suffix.lower() in LOSSY:
        raise InputError(f"{file} is compressed with loss, which blends classes; save it as PNG.")
    size = drawn = turn = None
    with suppress(*UNREADABLE), opened(photo) as picture, opened(file) as classes:
        size, turn, drawn = picture.size, picture.getexif().get(Base.Orientation), classes.size
    if not (size and drawn):  # Reading them reports the cause.
        return
    turned = turn in QUARTER_TURNS and size[0] != size[1]
    if turn in range(2, 9) and not (turned and drawn == size[::-1]):
        raise InputError(
            f"{photo} is turned by its EXIF tag, and {file} does not seem to be; save the image "
            "as it was annotated, without the tag."
        )
    # A saved example is at the model's size already, while its map is not.
    if drawn != (size[::-1] if turned else size) and size[::-1] != tuple(shape[1:]):
        raise InputError(
            f"{photo} is {size[1]} x {size[0]}, but its map is {drawn[1]} x {drawn[0]}; "
            "save both at one size."
        )


def with_outlines(
    coco: CocoFile, request: Request, ignore: int, count: ClassCount, data: ImageSet
) -> ImageSet:
    if not find_spec("pycocotools"):
        raise InputError('COCO outlines need pycocotools; run pip install "yoao[detect]".')
    coco.check_outlines()
    names, fit = getattr(request.model, "class_names", None), fitting_of(data, request)
    label_of, ground = (
        by_name(coco.categories, names)
        if names
        else by_number(coco.categories, None if request.model is None else count(data.shape))
    )
    rest = "ignored" if ground is None else "background"
    said = f"{len(label_of)} of {len(coco.categories)} categories, the rest {rest}"

    def read(rows: Sequence[int]) -> Tensor:
        below = ignore if ground is None else ground
        return torch.stack(
            [fit(coco.class_map(data.ids[r], label_of, below, ignore)) for r in rows]
        )

    known = {label: coco.categories[key] for key, label in label_of.items()}
    own = [known.get(label, "background" * (label == ground)) for label in range(max(known) + 1)]
    return replace(
        data, truth=Truth.reading(read), class_names=None if names else own,
        choices=(*data.choices, *[said] * (len(label_of) < len(coco.categories))),
    )  # fmt: skip


def by_name(categories: dict[int, str], names: Sequence[str]) -> tuple[dict[int, int], int | None]:
    """The label of each category that the model knows, and that of the background if it has one."""

    def key(name: str) -> str:
        return SYNONYMS.get(joined := plain(name).replace(" ", ""), joined)

    index = {key(name): label for label, name in reversed(list(enumerate(names)))}
    found = {number: index[key(name)] for number, name in categories.items() if key(name) in index}
    if not found:
        raise InputError(
            "No category of the annotations is among the model's classes; give the model a "
            "`class_names` list with the annotations' names."
        )
    return found, next((index[name] for name in GROUNDS if name in index), None)


def by_number(categories: dict[int, str], classes: int | None) -> tuple[dict[int, int], int | None]:
    """As `by_name`: in their order, after the background if there is room; or else by their ids."""
    ids = sorted(categories)
    if (first := (classes or len(ids) + 1) - len(ids)) in (0, 1):
        return {key: first + place for place, key in enumerate(ids)}, 0 if first else None
    if classes == ids[-1] + 1:
        return dict(zip(ids, ids, strict=True)), None if 0 in ids else 0
    raise InputError(
        f"It is not clear which of the model's {classes} classes the {len(ids)} categories are; "
        "give the model a `class_names` list with the annotations' names."
    )


def fitting_of(data: ImageSet, request: Request) -> Callable[[Tensor], Tensor]:
    """Takes a map through its image's resize and crop, without blending classes."""
    if data.own_sizes:
        raise InputError("A segmenter's images are attacked at its own size; drop --full-size.")
    resize = Fitting.choose(request.model, request.size, data.shape).resize
    sources = cache(partial(source_pixels, resize, "L" if data.shape[0] == 1 else "RGB"))

    def fit(classes: Tensor) -> Tensor:
        if classes.shape == data.shape[1:]:
            return classes
        rows, columns = sources(*classes.shape)
        return classes[rows][:, columns]

    return fit


def source_pixels(resize: Loader | None, mode: str, height: int, width: int) -> list[Tensor]:
    """The row and column that each of an input's comes from, read off two resized ramps."""
    if resize is None:
        raise InputError(
            f"A map is {height} x {width}, unlike the first image; give the model's input size "
            "with --size."
        )
    found = []
    for axis, length in enumerate((height, width)):
        ramp = np.rint(255 * (np.indices((height, width))[axis] + 0.5) / length).astype(np.uint8)
        seen = resize(Image.fromarray(ramp).convert(mode))[0].double().mean(1 - axis).numpy()
        places = np.arange(len(seen))
        inner = slice(len(seen) // 10, len(seen) - len(seen) // 10)  # Filters bend the ends.
        line = np.polyval(np.polyfit(places[inner], seen[inner], 1), places)
        if np.abs(line - seen).max() > MOST_BEND + 255 / min(length, len(seen)):
            raise InputError(
                "The model's preprocessing is more than a resize and a crop, so the maps cannot "
                "follow it; give the size as --size, or save images and maps at that size."
            )
        found.append(torch.from_numpy(line * length / 255).long().clamp(0, length - 1))
    return found
