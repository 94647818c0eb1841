"""The page and the plot of an attack."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yoao.report.page import examples_of
from yoao.report.plots import (
    EXAMPLES_PLOTTED,
    Curve,
    as_url,
    draw_curves,
    draw_examples,
    new_figure,
)
from yoao.report.queries import draw_queries, plot_queries
from yoao.report.summary import circumstances, headline
from yoao.report.survival import survival_figures
from yoao.store.finished import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def attack_headline(
    summary: Mapping[str, Any], manifest: Mapping[str, Any]
) -> list[tuple[str, str, str]]:
    return headline(summary, manifest) + survival_figures(summary, manifest)


def content(run: Run, most: int) -> dict[str, Any]:
    return {
        "figures": attack_headline(run.summary, run.manifest),
        "circumstances": circumstances(run.manifest),
        "examples": examples_of(run, most),
        "queries": "by_queries" in run.summary and as_url(plot_queries(run)),
    }


def plot_attack(run: Run) -> "Figure":
    """The first examples, over the accuracy that this attack leaves at each distance."""
    examples, norm = list(examples_of(run, EXAMPLES_PLOTTED)), run.settings["norm"]
    if examples and run.summary["count"] == 1:
        draw_examples(figure := new_figure(6, 2.4), examples, norm)
        return figure
    parts: Any
    if examples:
        height = 5 if examples[1:] else 2.4
        figure = new_figure(max(1.5 * len(examples), 6), height + 2.6)
        parts = figure.subfigures(2, height_ratios=(height, 2.6))
        draw_examples(parts[0], examples, norm)
    else:
        parts = [figure := new_figure(5.6, 3.4)]
    axes = parts[-1].subplots()
    if "by_queries" in run.summary:
        draw_queries(axes, run)
        return figure
    draw_curves(axes, [Curve.of(run)], norm, "accuracy under this attack")
    title = f"From the examples of {run.settings['method']}; nearer ones may exist"
    axes.set_title(title, size=9, parse_math=False)
    return figure
