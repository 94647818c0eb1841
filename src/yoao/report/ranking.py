"""Several runs on the same inputs, side by side."""

import math
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from yoao.core import intervals
from yoao.core.errors import InputError
from yoao.core.figures import budget_text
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
        return {"command": manifest["command"]} | {key: manifest["settings"][key] for key in keys}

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


def paired(a: tuple[int, RunFolder], b: tuple[int, RunFolder], eps: float | None) -> str:
    """Input by input, which is far sharper than two intervals: McNemar's test, or the sign test."""
    (first, one), (second, other) = a, b
    title = f"Run {first} ({one.path}) against run {second} ({other.path})"
    if not all(folder.summary().get("reliable", True) for folder in (one, other)):
        return f"{title}: undecided, since an evaluation failed."
    if eps is None and one.summary().get("budgets"):
        return f"{title}: undecided, since the runs share no budget."

    def strength(row: Any) -> float:
        if eps is not None:
            return row.holds_at(eps)
        return 0 if row.status == "invalid" else row.distance

    wins = losses = count = 0
    for ours, theirs in zip(
        map(strength, read_records(one)), map(strength, read_records(other)), strict=True
    ):
        wins, losses, count = wins + (ours > theirs), losses + (ours < theirs), count + 1
    decided = abs(wins - losses) - 1 > intervals.Z * math.sqrt(wins + losses)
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
