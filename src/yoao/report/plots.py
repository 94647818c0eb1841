"""What the plots share, and the curve of accuracy against distance."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def as_png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


@dataclass(frozen=True)
class Curve:
    """How far each correctly classified input is known to be from an error, and the budgets."""

    distances: Any
    count: int
    budgets: Sequence[Mapping[str, float]]

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, str]], summary: Mapping[str, Any]) -> "Curve":
        right = (row for row in rows if row["status"] in ("fooled", "not_fooled"))
        distances = np.sort([float(row.get("closest", row["distance"])) for row in right])
        return cls(distances, summary["count"], summary.get("budgets", ()))

    @property
    def reach(self) -> float:
        """Beyond its largest budget a run says nothing."""
        if self.budgets:
            return self.budgets[-1]["eps"]
        finite = self.distances[np.isfinite(self.distances)]
        return float(np.quantile(finite, 0.99)) if len(finite) else 0.0


def plot_curves(curves: Sequence[Curve], norm: str) -> bytes:
    figure = new_figure(5.6, 3.4)
    axes = figure.subplots()
    for number, curve in enumerate(curves, 1):
        x = np.linspace(0, curve.reach, 400)
        holding = len(curve.distances) - curve.distances.searchsorted(x * (1 + 1e-5), "right")
        (line,) = axes.plot(x, 100 * holding / curve.count, label=f"run {number}")
        for budget in curve.budgets:
            share, low, high = (100 * budget[key] for key in ("robust_accuracy", "low", "high"))
            ends = [[max(share - low, 0)], [max(high - share, 0)]]
            axes.errorbar(budget["eps"], share, ends, fmt="o", capsize=3, color=line.get_color())
    axes.set(xlabel=f"distance ({norm})", ylabel="accuracy, %", ylim=(0, 101))
    axes.set_xlim(left=0)
    axes.locator_params(axis="x", nbins=6)
    axes.grid(alpha=0.3)
    if len(curves) > 1:
        axes.legend(frameon=False)
    return as_png(figure)
