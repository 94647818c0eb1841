"""The page and the plot of a universal perturbation."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from yoao.core import intervals
from yoao.data.patches import AREAS, DEGREES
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

    fooled, count = summary["fooled"], summary["fooled"] + summary["not_fooled"]
    _, low, high = intervals.of_share(fooled, count)
    interval = "" if low is None or high is None else f"{percent_range(low, high)}, "
    figures = [
        ("Fooling rate", percent("fooling_rate"), f"{interval}of {count} images"),
        ("Random noise", percent("noise_rate"), "of the same size"),
    ]
    if "objects" in summary:  # Those of one image are not independent, so there is no interval.
        objects = f"{summary['vanished']} of {summary['objects']}"
        objects += f"; none is left in {fooled} of {count} images"
        figures[0] = "Objects that vanish", percent("fooling_rate"), objects
    if summary["clean_accuracy"] is not None:
        clean = f"{percent('clean_accuracy')} without the perturbation"
        figures.append(("Accuracy", percent("perturbed_accuracy"), clean))
    return figures


def universal_circumstances(manifest: Mapping[str, Any]) -> list[tuple[str, str]]:
    settings, lines = manifest["settings"], dict(circumstances(manifest))
    if "patch" in settings:
        least, most = (f"{100 * settings['patch'] * factor:.3g}%" for factor in AREAS)
        where = "each object's box" if "goal" in settings else "the image"
        lines["Threat"] = (
            f"a patch on {least} to {most} of {where}, placed at random and turned by up to "
            f"{DEGREES} degrees"
        )
    if "goal" in settings:
        which = "all objects" if settings["classes"] is None else f"classes {settings['classes']}"
        lines["Goal"] = f"vanish, {which}, scores above {settings['threshold']:g}"
        del lines["Normalisation"]
    return list(lines.items())


def picture_of(v: Tensor | None, settings: Mapping[str, Any]) -> Tensor | None:
    """A patch as it is, or a perturbation amplified. None if the inputs are not pictures."""
    if v is None or not is_picture(v.shape):
        return None
    if "patch" not in settings:
        return difference_picture(0 * v, v)[0].cpu()
    low, high = settings["bounds"]
    return (v.cpu() - low) / (high - low)


def write_picture(v: Tensor, path: Path, settings: Mapping[str, Any] | None = None) -> None:
    if (picture := picture_of(v, settings or {})) is not None and not path.exists():
        with replacing(path) as file:
            to_picture(picture).save(file, "PNG")


def content(run: Run, most: int) -> dict[str, Any]:
    picture = picture_of(run.perturbation, run.settings)
    return {
        "figures": universal_headline(run.summary),
        "circumstances": universal_circumstances(run.manifest),
        "picture": None if picture is None else embedded(picture, 512),
        "examples": examples_of(run, min(most, EXAMPLES_SHOWN)),
    }


def plot_universal(run: Run) -> "Figure":
    """The perturbation, beside its fooling rate and that of noise."""
    left, right = (figure := new_figure(6.4, 3)).subplots(1, 2)
    if (picture := picture_of(run.perturbation, run.settings)) is not None:
        draw_picture(left, picture, "the patch" if "patch" in run.settings else "amplified")
    elif run.perturbation is not None:
        left.plot(run.perturbation.flatten().cpu(), ".")
        left.set(xlabel="entry", ylabel="perturbation")
    rates = [100 * (run.summary[key] or 0) for key in ("fooling_rate", "noise_rate")]
    names = ["patch" if "patch" in run.settings else "perturbation", "random noise"]
    right.bar_label(right.bar(names, rates), fmt="%.1f")
    harm = "objects that vanish" if "objects" in run.summary else "answers changed"
    right.set(ylabel=f"{harm}, %", ylim=(0, 108))
    return figure
