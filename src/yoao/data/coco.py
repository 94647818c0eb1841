"""The objects in each image, and the detector's classes that they belong to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.objects import Objects
from yoao.data.classes import look_up


@dataclass(frozen=True)
class Annotation:
    """One image's objects. A crowd is a region of many, where detections are not counted."""

    objects: Objects
    crowd: Tensor
    size: tuple[int, int] | None = None  # the height and width that the boxes were drawn on
    from_file: bool = False

    @classmethod
    def of(cls, given: Any) -> "Annotation":
        """From a dictionary in torchvision's convention."""
        if isinstance(given, Mapping) and given.keys() == {"image_id"}:  # CocoDetection's for none
            given = {"boxes": [], "labels": []}
        if isinstance(given, Mapping) and hasattr(given.get("boxes"), "format"):
            from torchvision.transforms.v2.functional import convert_bounding_box_format

            given = {
                **given,
                "boxes": convert_bounding_box_format(given["boxes"], new_format="XYXY"),
            }
        objects = Objects.of(given, "An annotation is", scored=False).to("cpu")
        crowd = torch.as_tensor(given.get("iscrowd", [0] * len(objects))).cpu().bool()
        if (objects.boxes[:, 2:] < objects.boxes[:, :2]).any() or crowd.shape != (len(objects),):
            raise InputError(
                "An annotation's boxes must be left, top, right and bottom, not width and height, "
                "with one iscrowd for each if there is any."
            )
        return cls(objects, crowd)

    def check_size(self, name: str, shape: Sequence[int]) -> None:
        if self.size and self.size != tuple(shape[-2:]):
            raise InputError(
                f"{name} is {shape[-2]} x {shape[-1]}, but was annotated at {self.size[0]} x "
                f"{self.size[1]}; use the images as they were annotated, unscaled and unturned."
            )
        boxes = self.objects.boxes
        # A file's boxes are judged all together, since a single image may hold an odd one.
        if self.from_file or not len(boxes):
            return
        if boxes.max() <= 1 or (boxes[:, :2] >= torch.tensor(shape[:-3:-1])).any(1).all():
            raise InputError(
                f"The boxes of image {name} lie outside it, or are shares of its size; give them "
                f"in pixels of the image as it is passed, {shape[-2]} x {shape[-1]}."
            )


@dataclass(frozen=True)
class Annotations:
    """Of each image. Their labels are the ids of `categories`, if that is set."""

    images: Sequence[Annotation]
    categories: dict[int, str] | None = None
    checked: bool = False  # whether the labels are known to be the detector's

    def subset(self, rows: Sequence[int]) -> "Annotations":
        return replace(self, images=[self.images[row] for row in rows])

    def labelled_for(
        self, names: Sequence[str] | None, classes: Sequence[int] | None
    ) -> "Annotations":
        """With the labels of a detector that has these class `names` and can give `classes`."""
        if self.checked:
            return self
        used = {label for image in self.images for label in image.objects.labels.tolist()}
        if self.categories is None:
            if classes is not None and (strangers := used - set(classes)):
                raise InputError(
                    f"An annotation has the label {min(strangers)}, but the detector's go from "
                    f"{classes[0]} to {classes[-1]}; use the detector's own."
                )
            return replace(self, checked=True)
        label_of = labels_of_categories(self.categories, used, names, classes)

        def relabelled(image: Annotation) -> Annotation:
            labels = [label_of[category] for category in image.objects.labels.tolist()]
            return replace(
                image, objects=replace(image.objects, labels=torch.tensor(labels).long())
            )

        return Annotations([relabelled(image) for image in self.images], checked=True)


def labels_of_categories(
    categories: dict[int, str], used: set[int], names: Sequence[str] | None,
    classes: Sequence[int] | None,
) -> dict[int, int]:  # fmt: skip
    """By name; else by id or by order, whichever fits the detector and all names that match."""
    matches = {key: look_up([name], names or ()) for key, name in categories.items()}
    by_name = {key: found[categories[key]] for key, found in matches.items() if found}
    if used <= by_name.keys():
        return by_name
    ids = sorted(categories)
    by_id = dict(zip(ids, ids, strict=True))
    ways = [by_id] if classes is None or used <= set(classes) else []
    if classes is not None and len(classes) - len(ids) in (0, 1):  # The first may be unused.
        ways.append(dict(zip(ids, classes[-len(ids) :], strict=True)))
    if names:  # A few may be spelled otherwise, as with motorbike for motorcycle.
        agreeing = [way for way in ways if by_name.items() <= way.items()]
        ways = agreeing if 2 * len(by_name) > len(ids) else []
    elif classes is not None and len(classes) == len(ids) and set(ids) != set(classes):
        ways = ways[-1:]  # There is room for all the categories only in their order.
    if ways and all(way == ways[0] for way in ways):
        return ways[0]
    stranger = min(used - by_name.keys())
    raise InputError(
        f"It is not clear which of the detector's classes the category {stranger} "
        f"({categories[stranger]}) is; give the model a `class_names` list with "
        "the annotations' names, or for training a new head with --classes."
    )
