"""What the report shows of an input beyond its images: a task's pictures, or changed features."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any

from yoao.core.outcome import Outcome
from yoao.report.page import encoded
from yoao.store.finished import ORIGINALS_SAVED

Exhibit = tuple[float, int, str, dict[str, Any]]  # the input's rank, place and id, and the content
LAST = 1e300  # a rank, since JSON has no infinity


class Exhibits:
    """Makes them only for the inputs that may still be among those that the report shows."""

    def __init__(self) -> None:
        self._best: list[tuple[float, int]] = []

    def of(self, outcome: Outcome, ids: Sequence[str]) -> list[Exhibit]:
        exhibit, outcome.exhibit = outcome.exhibit, None  # It holds the chunk's outputs.
        if exhibit is None:
            return []
        start, statuses = outcome.samples.start, outcome.result.status
        ranks = outcome.columns.get("closest") or [0] * len(statuses)
        ranked = [
            (min(math.inf if status == "already_wrong" else rank, LAST), place)
            for place, (status, rank) in enumerate(zip(statuses, ranks, strict=True), start)
            if status in outcome.saves
        ]
        self._best = heapq.nsmallest(ORIGINALS_SAVED, self._best + ranked)
        return [
            (rank, place, ids[place - start], as_stored(exhibit(place - start)))
            for rank, place in self._best
            if 0 <= place - start < len(statuses)
        ]


def as_stored(content: dict[str, Any]) -> dict[str, Any]:
    if "pictures" not in content:
        return content
    pictures = content["pictures"].items()  # Each may have kept the axis of its one row.
    return {"pictures": {title: encoded(p.flatten(0, -3).cpu()) for title, p in pictures}}


def shown(exhibits: Iterable[Exhibit]) -> dict[str, Any]:
    """By id."""
    best = heapq.nsmallest(ORIGINALS_SAVED, exhibits, lambda exhibit: exhibit[:2])
    return {name: content for _, _, name, content in best if any(content.values())}
