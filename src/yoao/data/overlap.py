"""Keeps the inputs that a model is judged on out of those that it learns from."""

import hashlib
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from yoao.core.errors import InputError
from yoao.data.imageset import ImageSet
from yoao.data.indexed import Indexed

BATCH = 64  # inputs read at a time, which bounds the memory
STRAYS = 0.02  # Published sets, such as CIFAR-100, have a few test images among the training ones.
STRETCH = 8  # inputs in a row, which chance does not repeat even where it repeats single ones


def apart(learned: ImageSet | Indexed, judged: ImageSet | Indexed) -> list[int]:
    """The rows of `learned` without any stray copies of `judged` inputs. More are refused."""
    ours, theirs = fingerprints(learned), fingerprints(judged)
    counts, seen = Counter(ours), set(theirs) - {None}
    readable = [[mark for mark in marks if mark] for marks in (ours, theirs)]
    if (
        share_a_source(learned, judged)
        or counts == Counter(theirs)
        or any(leaks(*(stretches(marks, n) for marks in readable)) for n in (1, STRETCH))
    ):
        copies = sum(mark in counts for mark in readable[1])
        cause = (
            f"{copies} of the {len(theirs)} test inputs are also" if copies else "The test data is"
        )
        raise InputError(
            f"{cause} in the training data, so the figures would be too high; give test data "
            "that lies apart from it, or none, to have a part held out."
        )
    # What the training data itself repeats, such as a blank image, is no copy.
    return [row for row, mark in enumerate(ours) if mark not in seen or counts[mark] > 1]


def without_copies(learned: ImageSet, judged: ImageSet) -> tuple[ImageSet, list[int]]:
    """`apart`'s rows, and those as a set that says what it lacks."""
    rows = apart(learned, judged)
    if not (copies := len(learned) - len(rows)):
        return learned, rows
    said = f"without {copies} that the test data has too"
    return replace(learned.subset(rows), choices=(*learned.choices, said)), rows


def fingerprints(data: ImageSet | Indexed) -> list[bytes | None]:
    """Of the pixels as the model gets them, whatever the files' names and formats."""
    count = data.count if isinstance(data, Indexed) else len(data)
    step = 1 if isinstance(data, ImageSet) and data.own_sizes else BATCH
    return [
        hashlib.sha256(x.numpy().tobytes()).digest() if x.sum().isfinite() else None
        for start in range(0, count, step)
        for x in data.read(range(count)[start : start + step]).inputs.float().cpu()
    ]


def share_a_source(a: ImageSet | Indexed, b: ImageSet | Indexed) -> bool:
    if not (isinstance(a, ImageSet) and isinstance(b, ImageSet) and a.split == b.split):
        return False
    first, second = ({file.resolve() for file in data.files()} for data in (a, b))
    return bool(first) and first == second


def stretches(marks: Sequence[bytes], length: int) -> list[int]:
    return [hash(tuple(marks[start : start + length])) for start in range(len(marks) - length + 1)]


def leaks(learned: Sequence[Hashable], judged: Sequence[Hashable]) -> bool:
    """Whether more is shared than fresh data would share, going by the repeats in `learned`."""
    if not (learned and judged):
        return False
    counts = Counter(learned)
    chance = sum(count for count in counts.values() if count > 1) / len(learned)
    shared = sum(item in counts for item in judged) / len(judged)
    error = math.sqrt(chance * (1 - chance) * (1 / len(judged) + 1 / len(learned)))
    return shared > chance + max(STRAYS, 3 * error)
