"""The table, plot and page of a comparison."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from yoao.core.figures import budget_text, metric_text, metric_value
from yoao.report.page import Example
from yoao.report.plots import as_url, new_figure
from yoao.report.summary import capitalised, circumstances
from yoao.store.finished import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INPUTS_SHOWN = 6


def cells(line: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """By heading: a value, and the small print under it."""

    def text(key: str, style: str, scale: float = 1) -> str:
        return "-" if line[key] is None else format(line[key] * scale, style)

    def estimate(key: str, style: str, ends: str, scale: float = 1) -> tuple[str, str]:
        low, high = (text(f"{key}_{end}", ends, scale) for end in ("low", "high"))
        return text(key, style), "" if line[f"{key}_low"] is None else f"{low}–{high}"

    def rate(key: str) -> tuple[str, str]:
        return estimate(key, ".1%", ".0f", 100)

    budget = "" if line["eps"] is None else f" {budget_text(line['eps'])}"
    return {
        "Method": (line["method"], line["norm"] + budget),
        "Fooled": rate("success_rate"),
        "Saved": rate("saved_rate"),
        **{
            key.removesuffix("_rate").replace("_", " ").capitalize(): rate(key)
            for key in line
            if key.startswith("transfer") and key.endswith("_rate")
        },
        **{
            capitalised(metric_text(name)): (metric_value(name, line[key]), "")
            for key in line
            if (name := key.removeprefix("attacked_")) != key
        },
        "Mean L2": estimate("mean_l2", ".3g", ".3g"),
        "Steps": (text("mean_steps", ".1f"), ""),
        "Passes": (f"{text('mean_forwards', '.1f')} F", f"{text('mean_backwards', '.1f')} B"),
        "ms": (text("seconds_per_image", ".1f", 1000), ""),
    }


def shared_circumstances(manifest: Mapping[str, Any]) -> list[tuple[str, str]]:
    budgets = manifest.get("budgets") or manifest["settings"].get("budgets") or ()
    whole = {**manifest, "settings": manifest["settings"] | {"budgets": budgets}}
    shared = {name: text for name, text in circumstances(whole) if name != "Method"}
    # The first release let each method keep its own norm and budget.
    threats = {(s["norm"], s["eps"]) for s in manifest["method_settings"].values()}
    if len(threats) > max(len(budgets), 1):
        shared["Threat"] = "one for each method, so the rows cannot be ranked"
    if manifest["transfer"]:
        shared["Transfer to"] = manifest["transfer"]
    return list(shared.items())


def content(run: Run, most: int) -> dict[str, Any]:
    lines = run.summary["methods"]
    return {
        "table": dict(zip(run.parts, map(cells, lines), strict=True)),
        "plot": any(line["mean_l2"] for line in lines) and as_url(plot_comparison(run)),
        "examples": same_inputs(run, min(most, INPUTS_SHOWN)),
        "circumstances": shared_circumstances(run.manifest),
    }


def title_of(settings: Mapping[str, Any]) -> str:
    budget = "" if settings["eps"] is None else f" {budget_text(settings['eps'])}"
    return settings["method"] + budget


def same_inputs(run: Run, most: int) -> Iterator[tuple[Example, list[tuple[str, Example | None]]]]:
    """The first inputs that any method fooled, each with every method's example of it."""
    shown = 0
    for records in zip(*(part.records for part in run.parts.values()), strict=True):
        own = list(zip(run.parts.values(), records, strict=True))
        kept = [part.images[record.original] for part, record in own if record.original][:1]
        examples = [
            (
                title_of(part.settings),
                Example.of(part, record, *kept) if record.image else None,
            )
            for part, record in own * len(kept)
        ]
        if first := next((example for _, example in examples if example), None):
            yield first, examples
            if (shown := shown + 1) == most:
                return


def plot_comparison(run: Run) -> "Figure":
    """With several budgets the success at each, and else each method's L2 against its time."""
    from matplotlib.ticker import LogLocator

    axes, by_method = (figure := new_figure(7.5, 4)).subplots(), defaultdict(list)
    for line in run.summary["methods"]:
        by_method[line["method"]].append(line)
    several = len(by_method) < len(run.summary["methods"])
    for index, (name, lines) in enumerate(by_method.items()):
        marker, first = "os^"[index // 10 % 3], lines[0]  # the colours repeat after ten
        if several:
            points = sorted((line["eps"], 100 * (line["success_rate"] or 0)) for line in lines)
            axes.plot(*zip(*points, strict=True), f"{marker}:", label=name, clip_on=False)
        else:
            label = f"{name} ({first['success_rate'] or 0:.0%} fooled)"
            axes.plot(
                1000 * first["seconds_per_image"], first["mean_l2"] or math.nan, marker, label=label
            )
    if several:
        axes.set(xlabel=f"budget ({first['norm']})", ylabel="fooled, %", ylim=(0, 101))
    else:
        axes.set(xlabel="milliseconds per image", ylabel="mean L2 of successes")
    if not several and any(line["mean_l2"] for line in run.summary["methods"]):
        axes.set(xscale="log", yscale="log")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure
