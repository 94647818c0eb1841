"""The page and the plot of a universal perturbation."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from yoao.core import intervals
from yoao.data.pictures import to_picture
from yoao.report.page import difference_picture, embedded, examples_of
from yoao.report.plots import draw_picture, new_figure
from yoao.report.summary import circumstances, percent_range
from yoao.store.files import replacing
from yoao.store.finished import Run
from yoao.store.results import is_picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EXAMPLES_SHOWN = 4


def universal_headline(summary: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Name, value and explanation of each figure."""

    def percent(key: str) -> str:
        return "none" if summary[key] is None else f"{summary[key]:.1%}"

    count = summary["fooled"] + summary["not_fooled"]
    _, low, high = intervals.of_share(summary["fooled"], count)
    interval = "" if low is None or high is None else f"{percent_range(low, high)}, "
    figures = [
        ("Fooling rate", percent("fooling_rate"), f"{interval}of {count} images"),
        ("Random noise", percent("noise_rate"), "of the same size"),
    ]
    if summary["clean_accuracy"] is not None:
        clean = f"{percent('clean_accuracy')} without the perturbation"
        figures.append(("Accuracy", percent("perturbed_accuracy"), clean))
    return figures


def amplified(v: Tensor | None) -> Tensor | None:
    """None if the inputs are not pictures."""
    return difference_picture(0 * v, v)[0].cpu() if v is not None and is_picture(v.shape) else None


def write_picture(v: Tensor, path: Path) -> None:
    if (picture := amplified(v)) is not None and not path.exists():
        with replacing(path) as file:
            to_picture(picture).save(file, "PNG")


def content(run: Run, most: int) -> dict[str, Any]:
    picture = amplified(run.perturbation)
    return {
        "figures": universal_headline(run.summary),
        "circumstances": circumstances(run.manifest),
        "picture": None if picture is None else embedded(picture, 512),
        "examples": examples_of(run, min(most, EXAMPLES_SHOWN)),
    }


def plot_universal(run: Run) -> "Figure":
    """The perturbation, beside its fooling rate and that of noise."""
    left, right = (figure := new_figure(6.4, 3)).subplots(1, 2)
    if (picture := amplified(run.perturbation)) is not None:
        draw_picture(left, picture, "amplified")
    elif run.perturbation is not None:
        left.plot(run.perturbation.flatten().cpu(), ".")
        left.set(xlabel="entry", ylabel="perturbation")
    rates = [100 * (run.summary[key] or 0) for key in ("fooling_rate", "noise_rate")]
    right.bar_label(right.bar(["perturbation", "random noise"], rates), fmt="%.1f")
    right.set(ylabel="answers changed, %", ylim=(0, 108))
    return figure
