"""The table, plot and page of `yoao compare`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.ticker import LogLocator

from yoao.core import intervals
from yoao.core.figures import budget_text
from yoao.core.records import Record
from yoao.report.page import caption, data_url, difference_picture, embedded, render
from yoao.report.plots import as_png, new_figure
from yoao.report.summary import circumstances
from yoao.store.images import shown
from yoao.store.run_folder import RunFolder


def figures(
    name: str, summary: Mapping[str, Any], settings: Mapping[str, Any], records: Iterable[Record],
    verdicts: Mapping[str, Sequence[bool | None]],
) -> dict[str, Any]:  # fmt: skip
    """One line of compare.csv. `verdicts` has each judge's, with None where it does not count."""
    attacked = [record for record in records if record.attacked]
    estimates = {
        "success_rate": intervals.of_share(summary["fooled"], len(attacked)),
        **{
            f"{judge}_rate": intervals.of_share(own.count(True), len(own) - own.count(None))
            for judge, own in verdicts.items()
        },
        "mean_l2": intervals.of_mean([record.l2 for record in attacked if record.l2 is not None]),
        "median_distance": intervals.of_median([record.distance for record in attacked]),
    }
    line = {"method": name, "norm": settings["norm"], "eps": settings["eps"]}
    for key, interval in estimates.items():
        line |= zip((key, f"{key}_low", f"{key}_high"), interval, strict=True)
    costs = "mean_steps", "mean_forwards", "mean_backwards", "seconds_per_image"
    return line | {key: summary[key] for key in costs}


def cells(line: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """By heading: a value, and the small print under it."""

    def text(key: str, style: str, scale: float = 1) -> str:
        return "-" if line[key] is None else format(line[key] * scale, style)

    def estimate(key: str, style: str, ends: str, scale: float = 1) -> tuple[str, str]:
        low, high = (text(f"{key}_{end}", ends, scale) for end in ("low", "high"))
        return text(key, style), "" if line[f"{key}_low"] is None else f"{low}–{high}"

    def rate(key: str) -> tuple[str, str]:
        return estimate(key, ".1%", ".0f", 100)

    budget = "" if line["eps"] is None else f" {line['eps']:.3g}"
    return {
        "Method": (line["method"], line["norm"] + budget),
        "Fooled": rate("success_rate"),
        "Saved": rate("saved_rate"),
        **({"Transfer": rate("transfer_rate")} if "transfer_rate" in line else {}),
        "Mean L2": estimate("mean_l2", ".3g", ".3g"),
        "Steps": (text("mean_steps", ".1f"), ""),
        "Passes": (f"{text('mean_forwards', '.1f')} F", f"{text('mean_backwards', '.1f')} B"),
        "ms": (text("seconds_per_image", ".1f", 1000), ""),
    }


def shared_circumstances(manifest: Mapping[str, Any]) -> list[tuple[str, str]]:
    shared = {name: text for name, text in circumstances(manifest) if name != "Method"}
    # The first release let each method keep its own norm and budget.
    if len({(s["norm"], s["eps"]) for s in manifest["method_settings"].values()}) > 1:
        shared["Threat"] = "one for each method, so the rows cannot be ranked"
    if manifest["transfer"]:
        shared["Transfer to"] = manifest["transfer"]
    return list(shared.items())


def threat_text(norm: str, eps: float | None) -> str:
    return f"{norm} without a budget" if eps is None else f"{norm} {budget_text(eps)}"


def write_comparison(folder: RunFolder) -> None:
    manifest, lines = folder.manifest(), folder.summary()["methods"]
    bounds = manifest["settings"]["bounds"]
    by_original = defaultdict(list)
    for row in folder.rows():
        if row["original"]:
            by_original[row["original"]].append(row)
    examples = []
    for file, rows in by_original.items():
        original, first = folder.load_image(file, bounds), rows[0]
        before = caption(first["clean_name"], first["clean_class"], first["clean_confidence"])
        picture = embedded(shown(original, original), 160)
        pictures = [{"title": "original", "image": picture, "text": before}]
        for row in rows:
            pictures.append({"title": row["method"], "text": "not fooled"})
            if row["image"]:
                image = folder.load_image(row["image"], bounds)
                after = caption(row["predicted_name"], row["predicted"], row["confidence"])
                pictures[-1] |= {
                    "image": embedded(shown(image, original), 160),
                    "difference": embedded(difference_picture(original, image)[0], 160),
                    "text": f"{after}; L2 {float(row['l2']):.3g}",
                }
        examples.append({"id": first["id"], "pictures": pictures})
    table = [cells(line) for line in lines]
    shared = shared_circumstances(manifest)
    render(
        folder,
        "compare.html",
        table=table,
        plot=plot(lines),
        examples=examples,
        circumstances=shared,
    )


def plot(lines: Sequence[Mapping[str, Any]]) -> str | None:
    if not (lines := [line for line in lines if line["mean_l2"]]):
        return None
    figure = new_figure(7.5, 4)
    axes = figure.subplots()
    for index, line in enumerate(lines):
        label = f"{line['method']} ({line['success_rate']:.0%} fooled)"
        marker = "os^"[index // 10 % 3]  # the colours repeat after ten
        axes.plot(1000 * line["seconds_per_image"], line["mean_l2"], marker, label=label)
    axes.set(
        xscale="log", yscale="log", xlabel="milliseconds per image", ylabel="mean L2 of successes"
    )
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return data_url(as_png(figure))
