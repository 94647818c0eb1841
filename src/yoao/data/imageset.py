"""Images on disk, read a chunk at a time."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset

from yoao.core.errors import InputError
from yoao.core.features import Features
from yoao.core.samples import Samples, row_digests
from yoao.data.sampling import families, kept_rows


@dataclass(frozen=True)
class Truth:
    """Labels that are no class indices, such as tags or maps. They are read with their inputs."""

    read: Callable[[Sequence[int]], Tensor]
    source: Callable[[int], bytes]  # one row as it is stored
    names: Sequence[str] | None = None  # of its columns

    @classmethod
    def of(cls, values: Tensor, names: Sequence[str] | None = None) -> "Truth":
        return cls.reading(lambda rows: values[list(rows)], names)

    @classmethod
    def reading(
        cls, read: Callable[[Sequence[int]], Tensor], names: Sequence[str] | None = None
    ) -> "Truth":
        return cls(read, lambda row: b"%d" % row_digests([read([row])]).item(), names)

    def subset(self, rows: Sequence[int]) -> "Truth":
        return replace(
            self,
            read=lambda places: self.read([rows[place] for place in places]),
            source=lambda place: self.source(rows[place]),
        )


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet(Dataset[Tensor | tuple[Tensor, int | Tensor]]):
    """What `load_data` returns: a Dataset of images in [0, 1], with labels where there are any."""

    ids: Sequence[str]
    labels: Tensor | None
    shape: tuple[int, ...]  # of one image, channels first
    pixels: Callable[[Sequence[int]], Tensor]  # whole levels, or floating-point
    source: Callable[[int], bytes]  # one image as it is stored
    preprocessing: str
    class_names: Sequence[str] | None = None
    unreadable: Mapping[str, str] = field(default_factory=dict)  # the cause by id, as they are met
    bounds: tuple[float, float] = (0, 1)  # the values that black and white take
    levels: int = 256  # the values that an entry of the stored images can take
    own_sizes: bool = False  # The images differ in size, and are read one at a time.
    # For such images, the way to `shape`, unless the model takes them as they are.
    loader: Callable[[Image], Tensor] | None = None
    files: Callable[[], Iterable[Path]] = tuple  # all that it is read from, tables included
    choices: tuple[str, ...] = ()  # how it was picked from what the path holds, in words
    split: str = ""  # the name of the split that it is
    # If that split was not asked for: the training split, and the whole of this one.
    divided: Callable[[], tuple["ImageSet", "ImageSet"]] | None = None
    numbered_folders: Sequence[str] = ()  # sorted as text, while the labels are their numbers
    given: bool = False  # the caller's own tensors, whose number format stays
    on_grid: bool | None = None  # whether all entries are whole levels, if that is known
    truth: Truth | None = None  # in place of `labels`, for a task other than classification
    task: Any = None  # that it was loaded for, if one was named
    features: Features | None = None  # of a table, whose rows are the inputs
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # its further inputs

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        described = "; ".join((self.preprocessing, *self.choices))
        return f"ImageSet({len(self)} images of shape {self.shape}, {described})"

    def __getitem__(self, index: int) -> Tensor | tuple[Tensor, int | Tensor]:
        index = range(len(self))[index]
        samples = self.read(slice(index, index + 1))
        image = samples.inputs[0]
        if samples.labels is None:
            return image
        return image, samples.labels[0] if self.truth else int(samples.labels[0])

    def read(self, rows: slice | Sequence[int]) -> Samples:
        rows = range(len(self))[rows] if isinstance(rows, slice) else rows
        inputs = self.pixels(rows)
        if not inputs.is_floating_point():
            low, high = self.bounds
            inputs = inputs.float().mul_(high - low).div_(self.levels - 1).add_(low)
        inputs = inputs if self.given else inputs.float()
        if self.unreadable:
            inputs[[self.ids[row] in self.unreadable for row in rows]] = torch.nan
        if self.truth:
            return Samples(inputs, self.truth.read(rows))
        return Samples(inputs, None if self.labels is None else self.labels[list(rows)])

    def subset(self, rows: Sequence[int]) -> "ImageSet":
        return replace(
            self,
            ids=[self.ids[row] for row in rows],
            labels=None if self.labels is None else self.labels[list(rows)],
            pixels=lambda places: self.pixels([rows[place] for place in places]),
            source=lambda place: self.source(rows[place]),
            truth=self.truth and self.truth.subset(rows),
            extras={name: values[list(rows)] for name, values in self.extras.items()},
            divided=None,
        )

    def limited(self, limit: int | None) -> "ImageSet":
        if limit is None or limit >= len(self):
            return self
        groups = families(self.ids) if self.labels is None else self.labels.tolist()
        rows, said = kept_rows(groups, limit)
        return replace(self.subset(rows), choices=(*self.choices, *said))

    def shifted(self, offset: int) -> "ImageSet":
        if not offset or self.labels is None:
            return self
        if self.labels.min() + offset < 0:
            raise InputError(f"An offset of {offset} needs labels that it leaves at 0 or more.")
        return replace(self, labels=self.labels + offset)

    def mapped(self, change: Callable[["ImageSet"], "ImageSet"]) -> "ImageSet":
        """With the same change to the splits that training would take."""
        if (divided := self.divided) is None:
            return change(self)

        def changed() -> tuple[ImageSet, ImageSet]:
            learned, judged = divided()
            return change(learned), change(judged)

        return replace(change(self), divided=changed)

    def reading(self, more: Callable[[], Iterable[Path]]) -> "ImageSet":
        return replace(self, files=lambda: chain(self.files(), more()))

    def titled(self, name: str) -> str:
        return f"{name} ({'; '.join(self.choices)})" if self.choices else name

    def digest(self) -> str:
        """Changes with any image, name or label, but not with the data's place or resizing."""
        labels = None if self.labels is None else self.labels.tolist()
        digest = hashlib.sha256(ascii((list(self.ids), labels)).encode())
        for row in range(len(self)):
            digest.update(self.source(row))
            if self.truth:
                digest.update(self.truth.source(row))
        return digest.hexdigest()


def class_names_of(model: Any, data: Any) -> list[str]:
    names = getattr(model, "class_names", None) or getattr(data, "class_names", None)
    if not names and isinstance(data, ImageSet) and data.truth:
        names = data.truth.names
    return list(map(str, names or ()))
