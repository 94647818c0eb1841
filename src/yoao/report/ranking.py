"""Several runs on the same inputs, side by side."""

import math
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from yoao.core import intervals
from yoao.core.errors import InputError
from yoao.core.figures import budget_text, metric_text
from yoao.data.depth import SHALLOW
from yoao.report.page import filled, write_page
from yoao.report.plots import Curve, as_url, draw_curves, new_figure
from yoao.report.summary import model_title
from yoao.store.finished import SUMS, Run
from yoao.store.identity import changed_values
from yoao.store.results import read_records
from yoao.store.run_folder import RunFolder


def write_ranking(folders: Sequence[RunFolder], page: Path) -> list[str]:
    """Returns the findings, a sentence for each pair of runs."""
    for folder in folders:
        with folder.showing():
            check_comparable(folders[0], folder)
    summaries = [folder.summary() for folder in folders]
    budgets = sorted(
        set.intersection(*({b["eps"] for b in s.get("budgets", ())} for s in summaries))
    )
    curves = [Curve.of(Run.read(folder)) for folder in folders]
    runs = [
        {
            "path": str(folder.path),
            "model": model_title(folder.manifest()),
            "method": folder.manifest()["settings"]["method"],
            "summary": summary,
            "robust": [b for b in summary.get("budgets", ()) if b["eps"] in budgets],
        }
        for folder, summary in zip(folders, summaries, strict=True)
    ]
    pairs = combinations(enumerate(folders, 1), 2)
    findings = [paired(a, b, budgets[-1] if budgets else None) for a, b in pairs]
    norm = folders[0].manifest()["settings"]["norm"]
    attacks = folders[0].manifest()["command"] == "attack"
    measured = "accuracy under its attack" if attacks else "accuracy"
    draw_curves((figure := new_figure(5.6, 3.4)).subplots(), curves, norm, measured)
    text = filled(
        "ranking.html", inline=False, runs=runs, findings=findings, norm=norm, attacks=attacks,
        budgets=[budget_text(eps) for eps in budgets], curve=as_url(figure),
        data=folders[0].manifest()["data"],
    )  # fmt: skip
    write_page(page, text)
    return findings


def check_comparable(first: RunFolder, other: RunFolder) -> None:
    def threat(manifest: dict[str, Any]) -> dict[str, Any]:
        keys = "norm", "bounds", "levels", "targets", "confidence", "mask"
        if manifest["command"] == "attack" or not manifest["settings"].get("budgets"):
            keys += ("eps",)  # type: ignore[assignment]
        own = {key: manifest["settings"].get(key) for key in ("task", "features", "extras")}
        return {"command": manifest["command"]} | {k: manifest["settings"][k] for k in keys} | own

    a, b = first.manifest(), other.manifest()
    if b["command"] not in ("attack", "evaluate"):
        raise InputError(f"{other.path} cannot be compared; name runs of attack or evaluate.")
    found = list(changed_values(threat(a), threat(b)))
    if found:
        raise InputError(
            f"{first.path} and {other.path} have different threats ({found[0]}); "
            "run both with the same settings."
        )
    if not same_inputs(first, other):
        raise InputError(
            f"{first.path} and {other.path} have different inputs; "
            "run both with the same --data and --limit."
        )


def same_inputs(first: RunFolder, other: RunFolder) -> bool:
    """By their digests, or if those are of two kinds, by the ids, labels and kept originals."""
    a, b = first.manifest()["identity"], other.manifest()["identity"]
    if a.get("choice") != b.get("choice"):
        return False
    if a["data"].startswith(SUMS) == b["data"].startswith(SUMS):
        return a["data"] == b["data"]
    one, two = Run.read(first), Run.read(other)
    if one.summary["count"] != two.summary["count"]:
        return False
    for ours, theirs in zip(one.records, two.records, strict=True):
        if (ours.id, ours.label) != (theirs.id, theirs.label):
            return False
        if ours.original and theirs.original:
            x, y = one.images[ours.original], two.images[theirs.original]
            if x.shape != y.shape or (x - y).abs().max() > x.abs().max() / (SHALLOW - 1):
                return False
    return True


def by_metric(a: tuple[int, RunFolder], b: tuple[int, RunFolder], metric: str) -> str:
    """By each input's own figure, which is kept for the largest budget."""
    (first, one), (second, other) = a, b
    eps, summary = one.manifest()["settings"]["eps"], one.summary()
    if eps != other.manifest()["settings"]["eps"] or metric not in summary["columns"]:
        return (
            f"undecided, since the runs have no {metric_text(metric)} of each input at one budget"
        )
    pairs = zip(*(Run.read(folder).records for folder in (one, other)), strict=True)
    gaps = [(x.figures[metric] or 0) - (y.figures[metric] or 0) for x, y in pairs]
    wins, losses = sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)
    outcome = f"run {first if wins > losses else second} is more robust"
    return (
        f"{outcome if is_decided(wins, losses) else 'undecided'} at {budget_text(eps)}. The first "
        f"keeps more {metric_text(metric)} on {wins} inputs, the second on {losses}"
    )


def is_decided(wins: int, losses: int) -> bool:
    return abs(wins - losses) - 1 > intervals.Z * math.sqrt(wins + losses)


def paired(a: tuple[int, RunFolder], b: tuple[int, RunFolder], eps: float | None) -> str:
    """Input by input, which is far sharper than two intervals: McNemar's test, or the sign test."""
    (first, one), (second, other) = a, b
    title = f"Run {first} ({one.path}) against run {second} ({other.path})"
    if not all(folder.summary().get("reliable", True) for folder in (one, other)):
        return f"{title}: undecided, since an evaluation failed."
    if eps is None and one.summary().get("budgets"):
        return f"{title}: undecided, since the runs share no budget."

    if metric := one.summary().get("accuracy_metric"):
        return f"{title}: {by_metric(a, b, metric)}."

    def strength(row: Any) -> float:
        if eps is not None:
            return row.holds_at(eps)
        return 0 if row.status == "invalid" else row.distance

    wins = losses = count = 0
    for ours, theirs in zip(
        map(strength, read_records(one)), map(strength, read_records(other)), strict=True
    ):
        wins, losses, count = wins + (ours > theirs), losses + (ours < theirs), count + 1
    decided = is_decided(wins, losses)
    outcome = f"run {first if wins > losses else second} is more robust" if decided else "undecided"
    if decided and one.manifest()["command"] == "attack":
        outcome += " to its attack"
    if eps is None:
        return f"{title}: {outcome}. The first is further on {wins} inputs, the second on {losses}."
    gap = 100 * (wins - losses) / count
    return (
        f"{title}: {outcome} at {budget_text(eps)}. The gap is {gap:+.1f} "
        f"points; {wins} inputs hold only in the first, and {losses} only in the second."
    )
