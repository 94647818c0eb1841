"""The page of `yoao evaluate`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from yoao.core import intervals
from yoao.core.figures import budget_text
from yoao.report.page import data_url, example, render
from yoao.report.plots import Curve, plot_curves
from yoao.report.summary import circumstances, percent_range
from yoao.store.run_folder import RunFolder

CHANGES_SHOWN = 15
Row = Mapping[str, str]


def evaluation_headline(
    summary: Mapping[str, Any], manifest: Mapping[str, Any]
) -> list[tuple[str, str, str]]:
    """Name, value and explanation of each figure."""
    norm, clean = manifest["settings"]["norm"], summary["clean_accuracy"]
    figures = [
        (
            f"Robust accuracy, {norm} {budget_text(line['eps'])}",
            f"{line['robust_accuracy']:.1%}",
            percent_range(line["low"], line["high"]),
        )
        for line in reversed(summary["budgets"])
    ]
    if not figures:
        median = summary["median_distance"]
        value = "none" if median is None else f"{median:.4g}"
        figures.append(
            (f"Median distance, {norm}", value, "of the inputs that the model gets right")
        )
    if clean is None:
        figures.append(("Clean accuracy", "no labels", "the model's own classes were used"))
    else:
        figures.append(
            ("Clean accuracy", f"{clean:.1%}", percent_range(*summary["clean_interval"]))
        )
    if summary["eight_bit"] is not None:
        how = "within the budget" if summary["budgets"] else "when simply rounded"
        held = f"{summary['eight_bit']} of {summary['fooled']}"
        figures.append(("Breaks that hold as image files", held, how))
    statuses = Counter(check["status"] for check in summary["checks"])
    others = f"{statuses['passed']} passed, {statuses['not run']} not run"
    return [
        *figures,
        ("Checks triggered", str(statuses["triggered"]), others),
        ("Time", f"{summary['seconds']:.1f} s", f"for {summary['count']} inputs"),
    ]


def write_evaluation_report(folder: RunFolder) -> None:
    manifest, summary = folder.manifest(), folder.summary()
    weakest = sorted((r for r in folder.rows() if r["original"]), key=lambda r: float(r["closest"]))
    curve, order = Curve.of(folder.rows(), summary), ["triggered", "passed", "not run"]
    changes = Counter(
        (class_title(row, "label", "label_name"), class_title(row, "predicted", "predicted_name"))
        for row in folder.rows()
        if row["status"] == "fooled"
    )
    render(
        folder,
        "evaluate.html",
        figures=evaluation_headline(summary, manifest),
        circumstances=circumstances(manifest),
        curve=curve.reach and data_url(plot_curves([curve], manifest["settings"]["norm"])),
        classes=by_class(folder.rows(), bool(summary["budgets"])),
        changes=changes.most_common(CHANGES_SHOWN),
        examples=[example(folder, row, manifest["settings"]["bounds"]) for row in weakest],
        checks=sorted(summary["checks"], key=lambda check: order.index(check["status"])),
    )


def class_title(row: Row, index: str, name: str) -> str:
    return f"{row[name][:80]} ({row[index]})" if row[name] else f"class {row[index]}"


def by_class(rows: Iterable[Row], budgeted: bool) -> list[dict[str, Any]]:
    """The weakest class first."""
    counts = Counter[str]()
    distances: dict[str, list[float]] = {}
    for row in rows:
        if row["label"]:
            counts[title := class_title(row, "label", "label_name")] += 1
            right = distances.setdefault(title, [])
            right += [float(row["closest"])] * (row["status"] in ("fooled", "not_fooled"))
    lines = []
    for title, count in counts.items():
        robust, low, high = intervals.of_share(distances[title].count(float("inf")), count)
        median = intervals.of_median(distances[title])[0]
        lines.append({
            "title": title, "count": count, "clean": len(distances[title]) / count,
            "rank": robust if budgeted else median or 0,
            "value": f"{robust:.1%}" if budgeted else "-" if median is None else f"{median:.4g}",
            "range": f"{low:.0%}–{high:.0%}" if budgeted else "",
        })  # fmt: skip
    return sorted(lines, key=lambda line: (line["rank"], -line["count"]))
