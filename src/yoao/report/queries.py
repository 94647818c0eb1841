"""What an attack without gradients had found after each number of queries."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from yoao.core.figures import share
from yoao.report.plots import new_figure
from yoao.store.finished import Run


def by_queries(nearest: Mapping[str, Sequence[float | None]]) -> dict[str, Any]:
    """For a summary. `nearest` has each attacked input's distance, by the number of queries."""
    table = []
    for queries, found in nearest.items():
        distances = [math.inf if distance is None else distance for distance in found]
        median = statistics.median(distances or [math.inf])
        table.append({
            "queries": int(queries),
            "success_rate": share(sum(distance is not None for distance in found), len(found)),
            "median_distance": median if median < math.inf else None,
        })  # fmt: skip
    return {"by_queries": table} if any(nearest.values()) else {}


def plot_queries(run: Run) -> Any:
    draw_queries((figure := new_figure(5.6, 3.4)).subplots(), run)
    return figure


def draw_queries(axes: Any, run: Run) -> None:
    """The median distance where the attack makes that small, and otherwise the success rate."""
    table, settings = run.summary["by_queries"], run.settings
    medians = [(row["queries"], row["median_distance"]) for row in table if row["median_distance"]]
    if settings["eps"] is None and medians:
        axes.loglog(*zip(*medians, strict=True), "o-", markersize=3)
        axes.set_ylabel(f"median distance ({settings['norm']})")
        axes.yaxis.set_major_formatter("{x:g}")
        low, high = axes.get_ylim()
        if high < 20 * low:  # There may be no power of ten in sight.
            axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:e}"[0] in "2357"))
    else:
        rates = [100 * row["success_rate"] for row in table]
        axes.semilogx([row["queries"] for row in table], rates, "o-", markersize=3, clip_on=False)
        axes.set(ylabel="success rate, %", ylim=(0, 101))
    axes.set_xlabel("queries for each input")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.grid(alpha=0.3, which="both")
