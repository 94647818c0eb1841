"""The page and the plot of an evaluation."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from yoao.core import intervals
from yoao.core.figures import budget_text, metric_text, metric_value
from yoao.core.records import EvaluationRecord
from yoao.report.page import examples_of
from yoao.report.plots import Curve, as_url, draw_curves, new_figure
from yoao.report.summary import (
    capitalised,
    circumstances,
    metric_figures,
    own_answers,
    percent_range,
)
from yoao.store.finished import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHANGES_SHOWN = 15


def evaluation_headline(
    summary: Mapping[str, Any], manifest: Mapping[str, Any]
) -> list[tuple[str, str, str]]:
    """Name, value and explanation of each figure."""
    norm, clean = manifest["settings"]["norm"], summary["clean_accuracy"]
    metric = summary.get("accuracy_metric")
    accuracy = metric_text(metric or "accuracy")
    figures = [
        (
            f"Robust {accuracy}, {norm} {budget_text(line['eps'])}",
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
        figures.append(("Clean accuracy", "no labels", own_answers(manifest)))
    else:
        figures.append(
            (f"Clean {accuracy}", f"{clean:.1%}", percent_range(*summary["clean_interval"]))
        )
    others = {name: value for name, value in summary.get("metrics", {}).items() if name != metric}
    figures += metric_figures({**summary, "metrics": others})
    if summary["eight_bit"] is not None:
        how = "within the budget" if summary["budgets"] else "when simply rounded"
        held = f"{summary['eight_bit']} of {summary['fooled']}"
        figures.append(("Breaks that hold as image files", held, how))
    statuses = Counter(check["status"] for check in summary["checks"])
    rest = f"{statuses['passed']} passed, {statuses['not run']} not run"
    return [
        *figures,
        ("Checks triggered", str(statuses["triggered"]), rest),
        ("Time", f"{summary['seconds']:.1f} s", f"for {summary['count']} inputs"),
    ]


def gate_text(summary: Mapping[str, Any]) -> str:
    """Why the gate passed or failed, and which doubts were let through."""
    against = [
        c for c in summary["checks"] if c["status"] == "triggered" and c["weight"] != "handled"
    ]
    accepted = [check["name"] for check in against if check["name"] in summary.get("accepted", ())]
    standing = "; ".join(check["name"] for check in against if check["name"] not in accepted)
    let_through = f" Accepted doubts: {'; '.join(accepted)}." * bool(accepted)
    if summary["passed"] is None:
        return let_through.strip()
    figure, floor = f"{summary['robust_accuracy']:.1%}", f"the floor of {summary['fail_under']:.1%}"
    if summary["passed"]:
        return f"Passed: {figure} meets {floor}.{let_through}"
    if summary["robust_accuracy"] < summary["fail_under"]:
        return f"Failed on the figure: {figure} does not meet {floor}.{let_through}"
    return (
        f"Failed on a doubt, not on the figure: {figure} would meet {floor}, but cannot be trusted "
        f"({standing}).{let_through}"
    )


def content(run: Run, most: int) -> dict[str, Any]:
    summary, order = run.summary, ["triggered", "passed", "not run"]
    changes = Counter(
        (class_title(r.label, r.label_name), class_title(r.predicted, r.predicted_name))
        for r in run.records
        if r.status == "fooled" and r.predicted is not None
    )
    return {
        "gate": gate_text(summary),
        "figures": evaluation_headline(summary, run.manifest),
        "circumstances": circumstances(run.manifest),
        "curve": (summary["budgets"] or summary["fooled"]) and as_url(plot_evaluation(run)),
        "classes": by_class(run.records, bool(summary["budgets"])),
        "metrics": metrics_table(summary),
        "changes": changes.most_common(CHANGES_SHOWN),
        "examples": examples_of(run, most),
        "checks": sorted(summary["checks"], key=lambda check: order.index(check["status"])),
    }


def metrics_table(summary: Mapping[str, Any]) -> list[list[str]]:
    """With several budgets: a heading, and a line for the clean inputs and for each budget."""
    lines = {budget_text(b["eps"]): b["metrics"] for b in summary["budgets"] if "metrics" in b}
    if len(lines) < 2:
        return []
    names = list(clean := summary["clean_metrics"])
    return [["Budget", *(capitalised(metric_text(name)) for name in names)]] + [
        [title, *(metric_value(name, values.get(name)) for name in names)]
        for title, values in ({"clean": clean} | lines).items()
    ]


def plot_evaluation(run: Run, distances: Sequence[float] | None = None) -> "Figure":
    """`distances` are those of a later search, which give a run with budgets its curve."""
    curve = Curve.of(run) if distances is None else Curve(distances, run.summary)
    axes = (figure := new_figure(5.6, 3.4)).subplots()
    labelled = run.summary["clean_accuracy"] is not None
    metric = run.summary.get("accuracy_metric")
    measured = metric_text(metric) if metric else "accuracy" if labelled else "answers unchanged"
    draw_curves(axes, [curve], run.settings["norm"], measured)
    if not run.summary["reliable"]:
        axes.set_title("A check speaks against these figures", size=9, color="C3")
    if curve.distances is None and not metric:
        figure.supxlabel(
            "Only the points were measured. For the whole curve, leave eps out.", size=8
        )
    return figure


def class_title(index: int | None, name: str) -> str:
    return f"{name[:80]} ({index})" if name else f"class {index}"


def by_class(records: Iterable[EvaluationRecord], budgeted: bool) -> list[dict[str, Any]]:
    """The weakest class first."""
    counts = Counter[str]()
    distances: dict[str, list[float]] = {}
    for record in records:
        if record.label is not None:
            counts[title := class_title(record.label, record.label_name)] += 1
            distances.setdefault(title, []).extend([record.closest] * record.attacked)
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
