"""The page and the plot of an attack on a detector."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from yoao.core.records import Box
from yoao.report.page import Example, examples_of
from yoao.report.plots import draw_picture, new_figure
from yoao.report.summary import circumstances, headline
from yoao.report.survival import survival_figures
from yoao.store.finished import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCENES_PLOTTED = 4


def detection_headline(
    summary: Mapping[str, Any], manifest: Mapping[str, Any]
) -> list[tuple[str, str, str]]:
    """Name, value and explanation of each figure."""

    def change(kind: str) -> str:
        ends = summary[f"{kind}_clean"], summary[f"{kind}_attacked"]
        return "none" if None in ends else "{:.1%} to {:.1%}".format(*ends)

    truth = "the annotations" if manifest["annotations"] else "the clean detections"
    success, _, steps, time, distance, _ = headline(summary, manifest)
    apart = f", {summary['no_objects']} with no such object" * bool(summary["no_objects"])
    counts = f"{summary['clean_detections']} to {summary['detections']}"
    left = f"{summary['objects_left']} of {summary['objects']} chosen objects are left"
    return [
        ("mAP", change("map"), f"against {truth}; at an overlap of 0.5, {change('map50')}"),
        ("Goal reached", success[1], success[2] + apart),
        ("Detections", counts, left if summary["objects"] else "above the threshold"),
        distance, steps, time, *survival_figures(summary, manifest),
    ]  # fmt: skip


def detection_circumstances(manifest: Mapping[str, Any]) -> list[tuple[str, str]]:
    settings = manifest["settings"]
    named = {"classes": "classes", "box": "box", "targets": "to class", "mask": "mask"}
    parts = [f"{word} {settings[key]}" for key, word in named.items() if settings[key] is not None]
    goal = ", ".join([settings["goal"], *parts, f"scores above {settings['threshold']:g}"])
    lines = dict(circumstances(manifest)) | {"Goal": goal}
    return [(name, text) for name, text in lines.items() if name != "Normalisation"]


def scenes(run: Run, most: int) -> Iterator[tuple[Example, dict[str, list[Box]]]]:
    """Each with its confident detections by stage. The best come last, to be drawn on top."""
    boxes: dict[str, Any] = {record.id: {"clean": [], "attacked": []} for record in run.shown(most)}
    for box in run.boxes:
        if box.id in boxes and box.score > run.settings["threshold"]:
            boxes[box.id][box.stage].insert(0, box)
    return ((example, boxes[example.record.id]) for example in examples_of(run, most))


def title_of(box: Box) -> str:
    return f"{box.label_name or box.label} {box.score:.0%}"


def frame(box: Box, example: Example) -> dict[str, Any]:
    """In percent of the picture."""
    height, width = example.adversarial.shape[1:]
    left, right = (min(max(100 * x / width, 0), 100) for x in (box.left, box.right))
    top, bottom = (min(max(100 * y / height, 0), 100) for y in (box.top, box.bottom))
    hue = box.label * 137 % 360  # the golden angle, which keeps neighbouring classes apart
    return {"place": (left, top, right - left, bottom - top), "title": title_of(box), "hue": hue}


def content(run: Run, most: int) -> dict[str, Any]:
    return {
        "figures": detection_headline(run.summary, run.manifest),
        "circumstances": detection_circumstances(run.manifest),
        "scenes": scenes(run, most),
        "frame": frame,
    }


def plot_detection(run: Run) -> "Figure":
    """The first images, with their detections before and after."""
    from matplotlib.patches import Rectangle

    shown = list(scenes(run, SCENES_PLOTTED))
    figure = new_figure(7, 2.7 * max(len(shown), 1))
    figure.suptitle(f"Goal reached in {run.summary['fooled']} of {run.summary['count']}", size=10)
    for row, (example, boxes) in enumerate(shown):
        sides = ("clean", example.original), ("attacked", example.adversarial)
        for column, (stage, image) in enumerate(sides):
            axes = figure.add_subplot(len(shown), 2, 2 * row + column + 1)
            draw_picture(axes, image, f"{example.record.id}\n{stage}: {len(boxes[stage])} detected")
            for box in boxes[stage] if image is not None else ():
                # A pixel's centre has whole coordinates here, and its corner in a box.
                x, y, colour = box.left - 0.5, box.top - 0.5, f"C{box.label % 10}"
                size = box.right - box.left, box.bottom - box.top
                axes.add_artist(Rectangle((x, y), *size, fill=False, color=colour, linewidth=1.5))
                axes.text(
                    x, y, title_of(box), size=6, color="white", va="top", clip_on=True,
                    parse_math=False, bbox={"color": colour, "pad": 0.5},
                )  # fmt: skip
    return figure
