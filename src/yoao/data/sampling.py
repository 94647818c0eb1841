"""Which inputs a limit keeps: the first ones, unless they would misrepresent the rest."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Classes = NDArray[np.int64]


def kept_rows(groups: Sequence[Any], limit: int | None) -> tuple[Sequence[int], tuple[str, ...]]:
    """`groups` has each input's class, or what stands for it. Also says what was kept."""
    if limit is None or limit >= (count := len(groups)):
        return range(len(groups)), ()
    classes = np.unique(groups, return_inverse=True)[1]
    if is_sorted(classes) or is_lopsided(classes, limit):
        return stratified(classes, limit), (f"a sample of {limit} from {count}",)
    return range(limit), (f"the first {limit} of {count}",)


def families(names: Sequence[str]) -> list[str]:
    """For inputs without labels: cat.7.jpg and cat/8.jpg show their class all the same."""
    found = [re.sub(r"\d+(?=[^/]*$)", "", name) for name in names]
    return found if 2 * len(set(found)) <= len(found) else [""] * len(found)


def is_sorted(classes: Classes) -> bool:
    """Whether the classes come in order, or in longer runs than chance would give."""
    steps, counts = np.diff(classes), np.bincount(classes)
    changes, expected = np.count_nonzero(steps), len(classes) - (counts**2).sum() / len(classes)
    in_order = (steps >= 0).all() or (steps <= 0).all()
    in_blocks = changes == len(counts) - 1 and 2 * len(counts) <= len(classes)
    in_runs = changes < expected - max(4 * expected**0.5, 0.05 * expected)
    return len(counts) > 1 and bool(in_order or in_blocks or in_runs)


def is_lopsided(classes: Classes, limit: int) -> bool:
    """Whether the first inputs hold far more or fewer of some class than a random draw would."""
    expected = np.bincount(classes) * limit / len(classes)
    found = np.bincount(classes[:limit], minlength=len(expected))
    return bool((abs(found - expected) > 5 * expected**0.5 + 4).any())


def stratified(classes: Classes, limit: int) -> list[int]:
    """A random sample in which each class has its share, to within one input."""
    # NumPy keeps this generator's numbers the same in every release.
    random = np.random.RandomState(0)
    ranks = random.permutation(classes.max() + 1)[classes]
    order = np.lexsort((random.random_sample(len(classes)), ranks))
    return sorted(order[(2 * np.arange(limit) + 1) * len(classes) // (2 * limit)].tolist())
