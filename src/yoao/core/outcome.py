"""One chunk's results, as a runner hands them over."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

from yoao.core.diagnostics import Diagnostics
from yoao.core.records import Box, Record, class_name
from yoao.core.result import Result
from yoao.core.samples import Samples

Totals = dict[str, Any]  # a task's tally, as numbers and lists


@dataclass
class Outcome:
    samples: Samples
    result: Result
    diagnostics: Diagnostics
    # Further fields of `kind`, and any that take the place of the result's, with a value per input.
    columns: dict[str, list[Any]] = field(default_factory=dict)
    saved: Result | None = None  # the examples to save, where they are not `result`'s
    as_png: list[bool] | None = None  # which of those are 8-bit, if only some are
    saves: tuple[str, ...] = ("fooled",)  # the statuses whose images are saved
    details: Any = None  # a detector's output, clean and attacked; it must fit in JSON
    kind: type[Record] = Record
    figures: dict[str, list[float | None]] = field(default_factory=dict)  # a task's own columns
    totals: dict[str, Totals] = field(default_factory=dict)  # "clean", "attacked", or by budget
    # For a row, what the report shows beyond its images: a task's "pictures", or its "changes".
    exhibit: Callable[[int], dict[str, Any]] | None = None

    def records(self, ids: Sequence[str], class_names: Sequence[str]) -> list[Record]:
        """Of the examples to save."""
        result, inputs = self.saved or self.result, self.samples.inputs
        fields: dict[str, Sequence[Any]] = {
            name: v.tolist() for name, v in result.per_input().items() if name != "adversarial"
        }
        l2 = (result.adversarial - inputs).flatten(1).norm(dim=1).tolist()
        fields["l2"] = only(l2, fields.pop("success"))
        readable = [index >= 0 for index in fields["clean_class"]]
        answers = ["clean_class", "predicted", "clean_confidence", "confidence"]
        for name in answers + ["label"] * (self.samples.labels is None):
            fields[name] = only(fields[name], readable)
        fields |= {"id": ids, "status": result.status, **self.columns}
        for name, index in NAMED_CLASSES.items():
            fields.setdefault(name, [class_name(class_names, value) for value in fields[index]])
        figures = dict(self.figures)
        if shares := fields.pop("survival", None):
            figures["survival"] = only(shares, [not math.isnan(share) for share in shares])
        fields["image"] = fields["original"] = [""] * len(ids)
        ordered = [fields.pop(name, [None] * len(ids)) for name in self.kind.__match_args__]
        if fields:
            raise KeyError(*fields)
        records = list(starmap(self.kind, zip(*ordered, strict=True)))
        for name, values in figures.items():
            for record, value in zip(records, values, strict=True):
                record.figures[name] = value
        return records


NAMED_CLASSES = {"label_name": "label", "clean_name": "clean_class", "predicted_name": "predicted"}


def only(values: Sequence[Any], kept: Sequence[bool]) -> list[Any]:
    return [value if keep else None for value, keep in zip(values, kept, strict=True)]


def by_input(details: Any) -> list[Any]:
    """A chunk of several images lists their details under "each"."""
    return details["each"] if isinstance(details, dict) else [details]


def boxes_of(name: str, details: Any, class_names: Sequence[str]) -> list[Box]:
    """From the `details` of the image with this id."""
    return [
        Box(name, stage, label, class_name(class_names, label), score, *box)
        for stage, found in zip(("clean", "attacked"), details or (), strict=False)
        for box, label, score in zip(found["boxes"], found["labels"], found["scores"], strict=True)
    ]
