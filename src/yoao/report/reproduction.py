"""The table and the page of `yoao reproduce`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yoao.report.page import data_url
from yoao.report.plots import new_figure
from yoao.store.finished import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = {
    "figure6.png": "Figure 6: max-iter on the weak models",
    "figure7.png": "Figure 7: a weak and an accurate model",
    "figure8.png": "Figure 8: one step on CIFAR-10",
    "figure9.png": "Figure 9: one step on an ImageNet model",
}


def cells(line: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """By heading: our value, and the paper's."""

    def pair(key: str, style: str, scale: float = 1) -> tuple[str, str]:
        ours, theirs = line[key], line[f"paper_{key}"]
        return format(ours * scale, style), "" if theirs is None else format(theirs * scale, style)

    return {
        "Method": (line["method"], line["data"]),
        "Success": pair("success_rate", ".1%"),
        "L2": pair("l2", ".2f"),
        "Steps": pair("steps", ".1f"),
        "ms": pair("seconds", ".1f", 1000),
    }


def clamp_finding(summary: Mapping[str, Any]) -> str:
    clamp = summary["clamp"]
    return (
        f"At 8/255 the L2 cannot pass {clamp['largest_l2']:.2f} in these units. Clamping the "
        f"normalised CIFAR-10 images to [0, 1], with no attack, moves them by {clamp['l2']:.2f} "
        f"and leaves {clamp['error_rate']:.1%} misclassified."
    )


def content(run: Run, most: int) -> dict[str, Any]:
    assert run.folder
    files = {title: run.folder.path / name for name, title in FIGURES.items()}
    return {
        "table": [cells(line) for line in run.summary["table"]],
        "clamp": clamp_finding(run.summary),
        "pictures": [(title, data_url(f.read_bytes())) for title, f in files.items() if f.exists()],
        "circumstances": [("Model", title) for title in run.summary["models"]],
    }


def plot_table(run: Run) -> "Figure":
    """Table 1's success rates, beside the paper's."""
    table = run.summary["table"]
    axes = (figure := new_figure(6, 1 + 0.3 * len(table))).subplots()
    names = [f"{line['method']}, {line['data']}" for line in table]
    for key, style, label in (
        ("success_rate", "o", "measured"),
        ("paper_success_rate", "x", "paper"),
    ):
        axes.plot([line[key] and 100 * line[key] for line in table], names, style, label=label)
    axes.set(xlabel="success rate, %", xlim=(0, 102))
    axes.invert_yaxis()
    axes.legend(frameon=False)
    return figure
