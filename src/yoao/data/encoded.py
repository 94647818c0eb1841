"""Images that are stored encoded, in files or in a table, as a data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.core.samples import ReadTruth
from yoao.core.threads import background
from yoao.data.depth import DEEP, UNREADABLE, WIDENING, Depth, Source
from yoao.data.fitting import Fitting
from yoao.data.imageset import ImageSet
from yoao.data.memory import check_sizes
from yoao.data.pictures import Picture, channels_first, open_picture

Labels = tuple[Tensor | None, Sequence[str] | None]  # of the inputs; the classes' names, if told
IN_16_BITS = "; 16 bits deep, with 65535 as white"


@dataclass(frozen=True)
class Request:
    """What the caller wants of any kind of data."""

    model: Any = None
    size: int | None = None
    limit: int | None = None
    full_size: bool = False  # each photo at its own size, with the resize left to the attack
    unresized: bool = False  # likewise, for a detector, which resizes for itself
    upright: bool = True  # whether to turn each photo by its EXIF tag
    split: str | None = None
    method: str | None = None  # of an attack at full size, whose memory depends on it
    truth: ReadTruth | None = None  # what reads the labels, if they are no classes

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise InputError(f"limit must be at least 1, not {self.limit}.")


def from_files(
    root: Path, ids: Sequence[str], labels_for: Callable[[Sequence[int]], Labels], request: Request
) -> ImageSet:
    place = root / ids[0] if len(ids) == 1 else root
    data = from_encoded(place, ids, lambda row: root / ids[row], labels_for, request)
    return data.reading(lambda: (root / name for name in ids))


def from_encoded(
    place: Path,
    ids: Sequence[str],
    locate: Callable[[int], Source],
    labels_for: Callable[[Sequence[int]], Labels],
    request: Request,
    surveyed: int | None = None,
) -> ImageSet:
    """`labels_for` is given the shape of an input, with which it can ask the model.

    The depth is that of all the images, or of the first `surveyed`, where each is slow to reach.
    """
    depth = Depth.of(map(locate, range(len(ids))[:surveyed]))

    def decode(row: int) -> Picture:
        return open_picture(locate(row), depth.peak, request.upright)

    def first_shape() -> torch.Size:
        for row in range(len(ids)):
            try:
                return channels_first(decode(row)).shape
            except UNREADABLE as error:
                cause = error
        raise InputError(
            f"No image can be read from {place} ({brief(cause)}); give an image, a folder, a "
            "label table, a .npz, .npy or Parquet file, or an MNIST idx file."
        )

    fitting = Fitting.choose(request.model, request.size, first_shape())
    unreadable: dict[str, str] = {}
    if request.full_size and fitting.resize is None:
        raise InputError("--full-size needs a resize to go through; give the model's --size.")
    if request.full_size and depth.levels == DEEP:
        raise InputError(
            f"{place} holds more than 8 bits a value, which the loader of --full-size would cut; "
            "leave that option out, or save the photos in 8 bits."
        )
    own_sizes = request.full_size or request.unresized
    fit = fitting.at_own_size if own_sizes else fitting

    def read_one(row: int) -> Tensor:
        try:
            picture = decode(row)
        except UNREADABLE as error:
            # Pillow names a file in memory by its address, which differs from run to run.
            unreadable[ids[row]] = brief(error).partition(" <_io")[0]
            pixels = torch.zeros(fitting.shape, dtype=torch.uint8)
        else:
            pixels = fit(picture, ids[row])
        if pixels.dtype == torch.uint8:
            return pixels.int() * WIDENING if depth.levels == DEEP else pixels
        if pixels.dtype == torch.int32 and depth.levels != DEEP:
            raise InputError(
                f"Image {ids[row]} of {place} has more than 8 bits, unlike the first ones; "
                "save them all at one depth."
            )
        return pixels

    def read(rows: Sequence[int]) -> Tensor:
        with background(min(torch.get_num_threads(), max(len(rows), 1))) as decoders:
            return torch.stack(list(decoders.map(read_one, rows)))

    def source(row: int) -> bytes:
        try:
            return found.read_bytes() if isinstance(found := locate(row), Path) else found
        except OSError:  # Reading it as an image reports the cause.
            return b""

    labels, names = labels_for(fitting.shape)
    description = "each image at its own size" if request.unresized else fitting.description
    if request.full_size:
        description = f"each photo at its own size, then {description.partition(', unless')[0]}"
    data = ImageSet(
        ids, labels, fitting.shape, read, source, description + IN_16_BITS * (depth.levels == DEEP),
        names, unreadable, levels=depth.levels, own_sizes=own_sizes,
        loader=fitting.resize if request.full_size else None,
    ).limited(request.limit)  # fmt: skip
    if own_sizes:
        kept = set(data.ids)
        photos = ((name, locate(row)) for row, name in enumerate(ids) if name in kept)
        check_sizes(photos, request.method)
    return data
