"""What the plots share: accuracy against distance, and a strip of examples."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from yoao.core import intervals
from yoao.data.pictures import to_picture
from yoao.report.page import Example, data_url
from yoao.store.finished import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DISTANCE_SLACK = 1 + 1e-5  # An example on a budget's very edge may measure this much further.
EXAMPLES_PLOTTED, LONGEST_TITLE = 6, 24


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=130, layout="constrained")
    # Without this, a notebook shows a figure only after pyplot has been used.
    vars(figure)["_repr_png_"] = partial(as_png, figure)
    return figure


def as_png(figure: "Figure") -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def as_url(figure: "Figure") -> str:
    return data_url(as_png(figure))


@dataclass(frozen=True)
class Curve:
    """A run's accuracy: at each of its budgets, and between them where `distances` are tight."""

    distances: Sequence[float] | None  # of the inputs that the model gets right
    summary: Mapping[str, Any]

    @classmethod
    def of(cls, run: Run) -> "Curve":
        # A search within a budget stops at its first example, however far that is.
        if run.summary.get("budgets"):
            return cls(None, run.summary)
        return cls([record.nearest for record in run.records if record.attacked], run.summary)

    def draw(self, axes: Any, **style: Any) -> None:
        count, budgets = self.summary["count"], self.summary.get("budgets", ())
        if self.distances is not None:
            distances = np.sort(self.distances)
            finite = distances[np.isfinite(distances)]
            # A few far inputs would squeeze all the others into a corner.
            usual = min(1.02 * finite[-1], 2 * np.quantile(finite, 0.9)) if len(finite) else 0
            x = np.linspace(0, budgets[-1]["eps"] if budgets else usual, 400)
            holding = len(distances) - distances.searchsorted(x * DISTANCE_SLACK, "right")
            axes.plot(x, 100 * holding / max(count, 1), **style)
            style["label"] = None
        if budgets:
            right = self.summary["fooled"] + self.summary["not_fooled"]
            points = [(0, *intervals.of_share(right, count))]
            if metric := self.summary.get("accuracy_metric"):
                clean = self.summary["clean_metrics"].get(metric) or 0
                lowest, highest = self.summary["clean_interval"] or (clean, clean)
                points = [(0, clean, lowest, highest)]
            points += [(b["eps"], b["robust_accuracy"], b["low"], b["high"]) for b in budgets]
            eps, share, low, high = np.array(points).T * [[1], [100], [100], [100]]
            ends = np.maximum([share - low, high - share], 0)
            axes.errorbar(eps, share, ends, fmt="o", capsize=3, clip_on=False, **style)


def draw_curves(axes: Any, curves: Sequence[Curve], norm: str, measured: str) -> None:
    for number, curve in enumerate(curves):
        curve.draw(axes, label=f"run {number + 1}", color=f"C{number}")
    axes.set(xlabel=f"distance ({norm})", ylim=(0, 101))
    axes.set_ylabel(f"{measured}, %", parse_math=False)
    axes.set_xlim(left=0)
    axes.locator_params(axis="x", nbins=6)
    axes.grid(alpha=0.3)
    if len(curves) > 1:
        axes.legend(frameon=False)


def draw_picture(axes: Any, image: Tensor | None, title: str) -> None:
    axes.set_axis_off()
    if image is not None:
        axes.imshow(to_picture(image), cmap="gray", vmin=0, vmax=255)
        lines = (
            line if len(line) <= LONGEST_TITLE else shortened(line) for line in title.split("\n")
        )
        axes.set_title("\n".join(lines).encode(errors="replace").decode(), size=8, parse_math=False)


def shortened(line: str) -> str:
    """Its end is kept, where a confidence or a file's name stands."""
    return f"{line[: LONGEST_TITLE - 9]}…{line[-8:]}"


def draw_examples(figure: Any, examples: Sequence[Example], norm: str) -> None:
    """A column for each example, or a row for a single one."""
    grid = figure.subplots(3, len(examples)).T if examples[1:] else figure.subplots(1, 3)[None]
    for (first, second, third), example in zip(grid, examples, strict=True):
        record = example.record
        draw_picture(first, example.original, f"input {record.id}\n{example.before}")
        own = "" if record.original else f"input {record.id}, "
        draw_picture(
            second, example.adversarial, f"{own}{norm} {record.distance:.3g}\n{example.after}"
        )
        draw_picture(third, example.difference, f"difference × {example.gain:.3g}")
