"""Finds a normalisation that was left out or applied twice, by trying the usual ones."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from yoao.core.problem import Problem
from yoao.core.rows import where

USUAL: dict[str, tuple[Any, Any]] = {
    "ImageNet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CIFAR-10": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    "MNIST": ((0.1307,), (0.3081,)),
    "Inception": ((0.5,), (0.5,)),
}
SCREENED, SAMPLE = 8, 128  # wrong inputs for a first look, and all inputs for the test
SIGNIFICANT = 3  # standard errors, in a sign test on the inputs that change
Change = Callable[[Tensor], Tensor]


def better_normalization(chunk: Problem, labels: Tensor) -> str | None:
    """A sentence that names the change under which the model gets clearly more inputs right."""
    oracle = chunk.oracle
    if len(oracle.shape) != 3 or oracle.shape[0] not in (1, 3) or chunk.threat.bounds != (0, 1):
        return None
    rows = where(chunk.clean.isfinite().all(1))[:SAMPLE]
    was_right = chunk.clean[rows].argmax(1) == labels[rows]
    if len(wrong := rows[~was_right]) <= SIGNIFICANT**2:
        return None

    def right_under(change: Change, rows: Tensor) -> Tensor:
        x = change(chunk.x[rows].view(-1, *oracle.shape)).flatten(1)
        return oracle.draw(x, chunk.rows[rows]).argmax(1) == labels[rows]

    found = []
    for remedy, change in changes(chunk):
        if right_under(change, wrong[:SCREENED]).float().mean() > 0.3:
            right = right_under(change, rows)
            won, lost = int((right & ~was_right).sum()), int((was_right & ~right).sum())
            if won - lost > SIGNIFICANT * math.sqrt(won + lost):
                found.append((int(right.sum()), remedy))
    if not found:
        return None
    # Those that are nearly the same differ by chance, so the commonest of them is named.
    best = max(found)[0]
    count, remedy = next(pair for pair in found if pair[0] >= best - 0.03 * len(rows))
    return (
        f"The model gets {int(was_right.sum())} of {len(rows)} clean inputs right, but {count} "
        f"with {remedy}."
    )


def changes(chunk: Problem) -> Iterator[tuple[str, Change]]:
    """Each with the words for it. What the caller declared is applied after it."""
    classifier, channels = chunk.oracle.network, chunk.oracle.shape[0]

    def normalising(statistics: Any) -> Change:
        mean, std = (torch.as_tensor(values).to(chunk.x).view(-1, 1, 1) for values in statistics)
        return lambda x: (x - mean) / std

    def undoing(statistics: Any) -> Change:
        mean, std = map(torch.as_tensor, statistics)
        return normalising((-mean / std, 1 / std))

    if declared := classifier.normalize or classifier.own_normalization:
        yield "its declared normalisation undone, so it needs none, or has one", undoing(declared)
        return
    for name, statistics in USUAL.items():
        if len(statistics[0]) == channels or name == "Inception":
            yield f"the {name} normalisation; give normalize={statistics}", normalising(statistics)
    yield "pixels from 0 to 255; pass such pixels, with bounds=(0, 255)", lambda x: 255 * x
    if channels == 3:
        twice = "the ImageNet normalisation undone, so it seems to apply that twice"
        yield twice, undoing(USUAL["ImageNet"])
        yield "red and blue swapped; have the model reverse its channels", lambda x: x.flip(1)
