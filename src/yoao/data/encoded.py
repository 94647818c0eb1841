"""Images that are stored encoded, in files or in a table, as a data set."""

import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.data.imageset import ImageSet
from yoao.data.pictures import UNREADABLE, Fitting, channels_first, open_picture
from yoao.errors import InputError, brief

Labels = tuple[Tensor | None, Sequence[str] | None]  # of the inputs; the classes' names, if told


@dataclass(frozen=True)
class Request:
    """What the caller wants of any kind of data."""

    model: Any = None
    size: int | None = None
    limit: int | None = None
    full_size: bool = False  # each photo at its own size, with the resize left to the attack
    unresized: bool = False  # likewise, for a detector, which resizes for itself

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise InputError(f"limit must be at least 1, not {self.limit}.")


def from_encoded(
    place: Path,
    ids: Sequence[str],
    locate: Callable[[int], Path | bytes],
    labels_for: Callable[[Sequence[int]], Labels],
    request: Request,
) -> ImageSet:
    """`labels_for` is given the shape of an input, with which it can ask the model."""

    def decode(row: int) -> Any:
        found = locate(row)
        return open_picture(found if isinstance(found, Path) else io.BytesIO(found))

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
    own_sizes = request.full_size or request.unresized
    fit = fitting.at_own_size if own_sizes else fitting

    def read_one(row: int) -> Tensor:
        try:
            picture = decode(row)
        except UNREADABLE as error:
            # Pillow names a file in memory by its address, which differs from run to run.
            unreadable[ids[row]] = brief(error).partition(" <_io")[0]
            return torch.zeros(fitting.shape, dtype=torch.uint8)
        return fit(picture, ids[row])

    def read(rows: Sequence[int]) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as decoders:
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
    return ImageSet(
        ids[: request.limit], None if labels is None else labels[: request.limit], fitting.shape,
        read, source, description, names, unreadable, own_sizes=own_sizes,
        loader=fitting.resize if request.full_size else None,
    )  # fmt: skip
