"""The page of `yoao universal`."""

from collections.abc import Mapping
from typing import Any

from yoao.core import intervals
from yoao.report.page import data_url, example, render
from yoao.report.summary import circumstances, percent_range
from yoao.store.run_folder import RunFolder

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


def write_universal_report(folder: RunFolder) -> None:
    manifest = folder.manifest()
    shown = [row for row in folder.rows() if row["original"]][:EXAMPLES_SHOWN]
    render(
        folder,
        "universal.html",
        figures=universal_headline(folder.summary()),
        circumstances=circumstances(manifest),
        picture=data_url((folder.path / "perturbation.png").read_bytes()),
        examples=[example(folder, row, manifest["settings"]["bounds"]) for row in shown],
    )
