"""The figures of a run."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from yoao.core.figures import budget_text, metric_text, metric_value, share
from yoao.core.records import Record

STATUSES = "fooled", "not_fooled", "already_wrong", "invalid"


def summarize(records: Iterable[Record], labelled: bool, seconds: float) -> dict[str, Any]:
    """A figure that does not exist, or is infinite, is None."""
    counts: Counter[str] = Counter()
    totals = dict.fromkeys(("steps", "forwards", "backwards"), 0)
    distances, l2, right = [], 0.0, 0
    shares = []
    for record in records:
        counts[record.status] += 1
        of_classes = record.clean_class is not None
        right += record.clean_class == record.label if of_classes else record.attacked
        if record.status == "fooled" and (lasts := record.figures.get("survival")) is not None:
            shares.append(lasts)
        if record.attacked:
            distances.append(record.distance)
            l2 += record.l2 or 0
            totals = {cost: total + getattr(record, cost) for cost, total in totals.items()}
    count, attacked = counts.total(), len(distances)
    median = statistics.median(distances) if distances else math.inf
    return {
        "count": count,
        **{status: counts[status] for status in STATUSES},
        "clean_accuracy": share(right, count) if labelled else None,
        "success_rate": share(counts["fooled"], attacked),
        "median_distance": median if math.isfinite(median) else None,
        "mean_l2": share(l2, counts["fooled"]),
        **{f"mean_{cost}": share(total, attacked) for cost, total in totals.items()},
        **({"survival": statistics.fmean(shares)} if shares else {}),
        "seconds": seconds,
        "seconds_per_image": seconds / max(count, 1),
    }


def headline(summary: Mapping[str, Any], manifest: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Name, value and explanation of each figure. The first four are the paper's metrics."""

    def show(key: str, style: str, otherwise: str = "none") -> str:
        return otherwise if summary[key] is None else format(summary[key], style)

    attacked = summary["fooled"] + summary["not_fooled"]
    norm, labelled = manifest["settings"]["norm"], summary["clean_accuracy"] is not None
    apart = f"{summary['already_wrong']} already wrong, {summary['invalid']} invalid"
    passes = f"{show('mean_forwards', '.2f')} forward, {show('mean_backwards', '.2f')} backward"
    return [
        (
            "Success rate",
            show("success_rate", ".1%"),
            f"{summary['fooled']} of {attacked} attacked",
        ),
        ("L2", show("mean_l2", ".4g"), "mean over the successes"),
        ("Steps", show("mean_steps", ".2f"), f"passes per image: {passes}"),
        (
            "Time per image",
            f"{summary['seconds_per_image'] * 1000:.1f} ms",
            "from reading to the result",
        ),
        (
            f"Median distance ({norm})",
            show("median_distance", ".4g", "infinite" if attacked else "none"),
            "of this attack's examples; failures count as infinite",
        ),
        (
            "Clean accuracy",
            show("clean_accuracy", ".1%", "no labels"),
            f"of {summary['count']}: {apart}" if labelled else own_answers(manifest),
        ),
        *metric_figures(summary),
    ]


def own_answers(manifest: Mapping[str, Any]) -> str:
    return f"the model's own {'answers' if 'task' in manifest['settings'] else 'classes'} were used"


def capitalised(text: str) -> str:
    return text if text[:2] != text[:2].lower() else text[:1].upper() + text[1:]


def metric_figures(summary: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """The task's own, under attack."""
    return [
        (
            capitalised(metric_text(name)),
            metric_value(name, value),
            f"under attack; {metric_value(name, summary['clean_metrics'].get(name))} clean",
        )
        for name, value in summary.get("metrics", {}).items()
    ]


def percent_range(low: float, high: float) -> str:
    return f"{low:.1%} to {high:.1%}"


def model_title(manifest: Mapping[str, Any]) -> str:
    return " with ".join(filter(None, (manifest["model"], manifest.get("weights"))))


def circumstances(manifest: Mapping[str, Any]) -> list[tuple[str, str]]:
    """What was run, in words."""
    settings = manifest["settings"]
    options = ", ".join(
        f"{name} {value}" for name, value in settings["options"].items() if value is not None
    )
    options = f"effort {settings['effort']:g}" if "effort" in settings else options
    if "queries" in settings:
        options = ", ".join(filter(None, (options, f"at most {settings['queries']:,} queries")))
    budgets = settings.get("budgets") or [settings["eps"]]
    budget = "no budget" if None in budgets else f"budget {', '.join(map(budget_text, budgets))}"
    levels, targets = settings["levels"], settings["targets"]
    grid = {None: "continuous", "auto": "on the inputs' grid, if any"}.get(levels)
    grid = grid or (
        f"{levels} levels" if levels & (levels - 1) else f"{levels.bit_length() - 1}-bit grid"
    )
    goal = "any other class" if targets is None else f"class {targets}"
    goal = goal if isinstance(targets, int | None) else "a class for each input"
    if settings["confidence"]:
        goal += f", with a probability of at least {settings['confidence']:g}"
    if manifest.get("queried") and not levels:
        grid = "on the inputs' grid, if any"
    extent = manifest.get("features") or f"range {settings['bounds']}"
    grid = "" if "features" in manifest and not levels else f", {grid}"
    return [
        ("Model", model_title(manifest)),
        ("Data", manifest["data"]),
        ("Preprocessing", manifest["preprocessing"]),
        ("Normalisation", manifest["normalization"]),
        ("Method", settings["method"] + f" ({options})" * bool(options)),
        ("Goal", manifest.get("goal", goal)),
        ("Threat", f"{settings['norm']}, {budget}, {extent}{grid}"),
        *([("Survives", settings["survive"])] if "survive" in settings else []),
        ("Seed", str(settings["seed"])),
    ]
