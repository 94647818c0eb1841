"""A file of COCO annotations, checked against itself and against the images."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn
from unicodedata import normalize

import torch
from PIL.ExifTags import Base
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.core.objects import Objects
from yoao.data.coco import Annotation, Annotations
from yoao.data.depth import UNREADABLE, opened

FLAWED = 0.1  # Real annotations have a few odd boxes. More than this share is a fault of the file.
QUARTER_TURNS = 5, 6, 7, 8  # EXIF's orientations that swap the sides. 2 to 4 flip or turn by half.


class CocoFile:
    """It may list more images than are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries, self._records = defaultdict(list), defaultdict(list)
        with self._reading():
            content = json.loads(path.read_bytes())
            categories = {(int(c["id"]), str(c["name"])) for c in content["categories"]}
            self.categories = dict(sorted(categories))
            self._refuse_repeats("categories", [str(key) for key, _ in categories])
            self._refuse_repeats("images", known := [str(i["id"]) for i in content["images"]])
            for entry in content["annotations"]:
                self._entries[str(entry["image_id"])].append(entry)
            if strangers := self._entries.keys() - set(known):
                raise ValueError(f"no image has the id {min(strangers)}")
            for record in content["images"]:
                for key in keys(record["file_name"]):
                    self._records[key].append(record)

    def matches(self, name: str) -> list[Any]:
        return next((self._records[key] for key in keys(name) if key in self._records), [])

    def records(self, names: Sequence[str]) -> list[Any]:
        found: dict[int, Any] = {}
        for name in names:
            if len(matches := self.matches(name)) != 1 or id(matches[0]) in found:
                raise InputError(
                    f"{self.path} has no single entry of its own for {name}; give the folder of "
                    "exactly the images that it annotates, or a part of them."
                )
            found[id(matches[0])] = matches[0]
        return list(found.values())

    def main_category(self, name: str) -> str:
        with self._reading():
            objects = [e for r in self.matches(name) for e in self._entries[str(r["id"])]]
            counts = Counter(str(entry["category_id"]) for entry in objects)
        return counts.most_common(1)[0][0] if counts else ""

    def annotations(self, names: Sequence[str]) -> Annotations:
        with self._reading():
            return Annotations([self._annotation(r) for r in self.records(names)], self.categories)

    def class_map(self, name: str, label_of: Mapping[int, int], ground: int, crowd: int) -> Tensor:
        """The image's outlines, filled with their categories' labels. Small ones lie on top."""
        from pycocotools import mask

        (record,) = self.records([name])
        with self._reading():
            size = int(record["height"]), int(record["width"])
            shapes = []
            for entry in self._entries[str(record["id"])]:
                drawn = entry.get("segmentation")
                if isinstance(drawn, list):  # A polygon needs three corners.
                    drawn = [corners for corners in drawn if len(corners) >= 6]
                    drawn = drawn and mask.merge(mask.frPyObjects(drawn, *size))
                elif drawn and isinstance(drawn["counts"], list):
                    drawn = mask.frPyObjects(drawn, *size)
                if drawn and int(entry["category_id"]) in label_of:
                    if tuple(drawn["size"]) != size:
                        raise ValueError(f"a mask of {name} has another size than the image")
                    label = label_of[int(entry["category_id"])]
                    shapes.append((crowd if int(entry.get("iscrowd") or 0) else label, drawn))
            classes = torch.full(size, ground)
            for label, drawn in sorted(shapes, key=lambda shape: -int(mask.area(shape[1]))):
                classes[torch.from_numpy(mask.decode(drawn)).bool()] = label
        return classes

    def check_outlines(self) -> None:
        entries = [entry for entries in self._entries.values() for entry in entries]
        if sum(not entry.get("segmentation") for entry in entries) > FLAWED * len(entries):
            self._refuse("has objects without a `segmentation`", "give each its outline or mask")

    def drawn_upright(self, root: Path, names: Sequence[str]) -> bool:
        """Checks the boxes on the images. Tells whether they were drawn after the EXIF turn.

        Labelling tools turn a photo first, and scripts do not. Only the sizes can tell which.
        """
        images = dict(zip(names, self.annotations(names).images, strict=True))
        headers = {}
        for name in names:
            with suppress(*UNREADABLE), opened(root / name) as file:
                headers[name] = (file.height, file.width), file.getexif().get(Base.Orientation)
        turned = [name for name, (_, turn) in headers.items() if turn in range(2, 9)]
        verdicts = {
            images[name].size != size
            for name, (size, turn) in headers.items()
            if turn in QUARTER_TURNS and size[0] != size[1] and images[name].size
        }
        unclear = [name for name in turned if len(images[name].objects)]
        if unclear and not verdicts:
            raise InputError(
                f"{unclear[0]} is turned by its EXIF tag, and {self.path} does not show whether "
                "its boxes were drawn before that or after; save it as annotated, without the tag."
            )
        upright, sizes = verdicts != {False}, {}
        for name, (size, turn) in headers.items():
            sizes[name] = size[::-1] if upright and turn in QUARTER_TURNS else size
            images[name].check_size(name, sizes[name])
        self._check_boxes([images[name] for name in sizes], list(sizes.values()))
        return upright

    def _check_boxes(self, images: Sequence[Annotation], sizes: Sequence[tuple[int, int]]) -> None:
        if not (count := sum(len(image.objects) for image in images)):
            return
        boxes = torch.cat([image.objects.boxes for image in images])
        pairs = zip(images, sizes, strict=True)
        sides = torch.tensor([size[::-1] for image, size in pairs for _ in image.objects.labels])
        start, extent = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]

        def inside(low: Tensor, high: Tensor) -> Tensor:
            slack = 1 + 0.01 * sides
            return ((-slack <= low) & (low <= high) & (high <= sides + slack)).all(1)

        if torch.cat([start, extent]).max() <= 1:
            self._refuse("gives its boxes as shares of the image", "give them in pixels")
        if (~inside(start, start + extent)).sum() > FLAWED * count:
            usual = "give each bbox as left, top, width and height"
            if inside(start, extent).all():
                self._refuse("has boxes that fit their images only as two corners", usual)
            if inside(start - extent / 2, start + extent / 2).all():
                self._refuse("has boxes that fit their images only as a centre and a size", usual)
        if (outside := int((start >= sides).any(1).sum())) > FLAWED * count:
            self._refuse(
                f"has {outside} of {count} boxes outside their images",
                "use the images at the size at which they were annotated",
            )
        rows = (torch.cat([i.objects.boxes, i.objects.labels[:, None]], 1) for i in images)
        if (twice := count - sum(len({*map(tuple, r.tolist())}) for r in rows)) > FLAWED * count:
            self._refuse(f"repeats {twice} of its {count} boxes", "keep one for each object")

    def _annotation(self, image: Any) -> Annotation:
        entries = self._entries[str(image["id"])]
        labels = torch.tensor([int(entry["category_id"]) for entry in entries]).long()
        if strangers := set(labels.tolist()) - self.categories.keys():
            raise ValueError(f"no category has the id {min(strangers)}")
        boxes = torch.tensor([[float(v) for v in e["bbox"]] for e in entries])
        boxes = boxes.reshape(len(entries), 4)
        if not (boxes.isfinite().all() and (boxes[:, 2:] >= 0).all()):
            raise ValueError(f"a bbox of {image['file_name']} is not left, top, width and height")
        boxes[:, 2:] += boxes[:, :2]
        crowd = torch.tensor([bool(int(entry.get("iscrowd") or 0)) for entry in entries]).bool()
        height, width = (int(image.get(side) or 0) for side in ("height", "width"))
        size = (height, width) if height and width else None
        return Annotation(
            Objects(boxes, labels, torch.ones(len(entries))), crowd, size, from_file=True
        )

    def _refuse_repeats(self, kind: str, ids: Sequence[str]) -> None:
        if repeated := [key for key, count in Counter(ids).items() if count > 1]:
            self._refuse(
                f"gives several {kind} the id {min(repeated)}, as merged files do",
                "give each an id of its own, and its annotations that id",
            )

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        raise InputError(f"{self.path} {cause}; {remedy}.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            ArithmeticError,
            RuntimeError,
        ) as error:
            raise InputError(
                f"{self.path} is not a file of COCO annotations ({brief(error)}); it needs images, "
                "categories, and annotations with an image_id, a category_id and a bbox."
            ) from error


def keys(name: str) -> list[tuple[int, str]]:
    """By path, by the end of a longer path, and without the suffix, which saving has changed."""
    whole = PurePosixPath(normalize("NFC", name).replace("\\", "/"))
    tails = [PurePosixPath(*whole.parts[first:]) for first in range(len(whole.parts))]
    ends = (
        end
        for tail in tails
        for end in ((2, str(tail)), (3, str(tail.with_suffix(""))))
        if tail.name
    )
    return [(0, str(whole)), (1, str(whole.with_suffix(""))), *ends]
