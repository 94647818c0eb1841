"""Which part to take of data that comes as training, validation and test splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from yoao.core.errors import InputError
from yoao.data.encoded import Request
from yoao.data.imageset import ImageSet

TRAIN, VALIDATION, TEST = "train", "validation", "test"
KINDS = {
    "training": TRAIN, "train": TRAIN, "testing": TEST, "test": TEST, "t10k": TEST,
    "validation": VALIDATION, "valid": VALIDATION, "val": VALIDATION, "dev": VALIDATION,
    "eval": VALIDATION,
}  # fmt: skip
WHOLE = ""  # the name of the one part of data without splits
Splits = Mapping[str, Callable[[Request], ImageSet]]  # by name, how to read each


def kind_of(name: str) -> str | None:
    """Of a name such as `valid`, `train2017`, `seg_test`, `PublicTest` or `default/test`."""
    words = re.findall("t10k|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition("/")[2])
    kinds = {KINDS[word.lower()] for word in words if word.lower() in KINDS}
    return kinds.pop() if len(kinds) == 1 else None


def by_folder(paths: Sequence[str], depth: int) -> dict[str, list[str]]:
    """The paths in each split, if the folders at that depth are splits. `train` may be a class."""
    groups = defaultdict(list)
    for path in paths:
        folders = path.split("/")[:-1]
        groups[folders[depth] if depth < len(folders) else WHOLE].append(path)
    splits = {name: group for name, group in groups.items() if kind_of(name)}
    several = len({kind_of(name) for name in splits}) > 1
    return splits if several and 2 * len(splits) >= len(groups) else {}


def by_path(paths: Sequence[str]) -> dict[str, list[str]]:
    """As in train/cat/1.png, or in cat/train/1.png and images/train/1.png."""
    return by_folder(paths, 0) or by_folder(paths, 1) or {WHOLE: list(paths)}


def chosen(place: Path, splits: Splits, request: Request) -> ImageSet:
    """The split asked for, or else the one to judge on. That knows the way to the training one."""

    def refusal(cause: str) -> InputError:
        if WHOLE in splits:
            return InputError(f"{place} has no splits; name it without {request.split!r}.")
        return InputError(
            f"{place} {cause} ({', '.join(splits)}); choose one, as in {place}:{[*splits][-1]}."
        )

    def named(kind: str | None) -> list[str]:
        names = [name for name in splits if kind and kind_of(name) == kind]
        names = [name for name in names if name.lower() in KINDS][:1] or names
        if len(names) > 1:
            raise refusal("holds several sets")
        return names

    def read(name: str, request: Request) -> ImageSet:
        data = splits[name](request)
        said = [f"the {name} split"] * (name != WHOLE)
        return replace(data, split=name, choices=(*said, *data.choices))

    def judged(request: Request) -> ImageSet | None:
        first = None
        for name in (name for kind in (TEST, VALIDATION) for name in named(kind)):
            if (data := read(name, request)).labels is not None or data.truth:
                return data
            first = first or data
        return first

    if wanted := request.split:
        if not (names := [wanted] if wanted in splits else named(kind_of(wanted))):
            raise refusal(f"has no split {wanted!r} among its own")
        return read(names[0], request)
    if len(splits) == 1:
        return read(next(iter(splits)), request)
    if (data := judged(request)) is None:
        raise refusal("holds several sets")
    if not any(kind_of(name) == TRAIN for name in splits):
        return data
    whole = replace(request, limit=None)
    return replace(data, divided=lambda: (read(named(TRAIN)[0], request), judged(whole) or data))


def for_training(data: ImageSet) -> tuple[ImageSet, ImageSet | None]:
    """The images to learn from, and those to judge on if the data has a split for that."""
    return data.divided() if data.divided else (data, None)
