"""The table and the page of `yoao reproduce`."""

from collections.abc import Mapping
from typing import Any

from yoao.report.page import data_url, render
from yoao.store.run_folder import RunFolder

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


def write_reproduction_report(folder: RunFolder) -> None:
    summary = folder.summary()
    files = {title: folder.path / name for name, title in FIGURES.items()}
    render(
        folder,
        "reproduce.html",
        table=[cells(line) for line in summary["table"]],
        clamp=clamp_finding(summary),
        pictures=[(title, data_url(f.read_bytes())) for title, f in files.items() if f.exists()],
        circumstances=[("Model", title) for title in summary["models"]],
    )
