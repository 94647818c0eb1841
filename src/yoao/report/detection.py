"""The page of `yoao detect`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from yoao.report.page import difference_picture, embedded, render
from yoao.report.summary import circumstances, headline
from yoao.store.images import shown
from yoao.store.run_folder import RunFolder

LONGEST_SIDE = 480
Row = Mapping[str, str]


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
        distance, steps, time,
    ]  # fmt: skip


def detection_circumstances(manifest: Mapping[str, Any]) -> list[tuple[str, str]]:
    settings = manifest["settings"]
    named = {"classes": "classes", "box": "box", "targets": "to class", "mask": "mask"}
    parts = [f"{word} {settings[key]}" for key, word in named.items() if settings[key] is not None]
    goal = ", ".join([settings["goal"], *parts, f"scores above {settings['threshold']:g}"])
    lines = dict(circumstances(manifest)) | {"Goal": goal}
    return [(name, text) for name, text in lines.items() if name != "Normalisation"]


def write_detection_report(folder: RunFolder) -> None:
    manifest = folder.manifest()
    kept = {row["id"]: row for row in folder.rows() if row["original"]}
    boxes = defaultdict(list)
    for box in folder.rows("detections.csv"):
        if box["id"] in kept and float(box["score"]) > manifest["settings"]["threshold"]:
            boxes[box["id"], box["stage"]].append(box)
    render(
        folder,
        "detect.html",
        figures=detection_headline(folder.summary(), manifest),
        circumstances=detection_circumstances(manifest),
        scenes=[
            scene(folder, row, boxes[name, "clean"], boxes[name, "attacked"])
            for name, row in kept.items()
        ],
    )


def scene(
    folder: RunFolder, row: Row, before: Sequence[Row], after: Sequence[Row]
) -> dict[str, Any]:
    original, adversarial = (folder.load_image(row[key], (0, 1)) for key in ("original", "image"))
    height, width = original.shape[1:]

    def frame(box: Row) -> dict[str, Any]:
        """In percent of the picture."""
        left, right = (min(max(100 * float(box[k]) / width, 0), 100) for k in ("left", "right"))
        top, bottom = (min(max(100 * float(box[k]) / height, 0), 100) for k in ("top", "bottom"))
        title = f"{box['label_name'] or box['label']} {float(box['score']):.0%}"
        hue = int(box["label"]) * 137 % 360
        return {"place": (left, top, right - left, bottom - top), "title": title, "hue": hue}

    difference, gain = difference_picture(original, adversarial)
    return {
        "row": row, "small": width < 128, "gain": gain, "difference": embedded(difference, 128),
        "sides": [
            (title, embedded(shown(image, original), LONGEST_SIDE), [*map(frame, reversed(found))])
            for title, image, found in (("Before", original, before), ("After", adversarial, after))
        ],
    }  # fmt: skip
