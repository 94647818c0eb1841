"""What a call's result and a run's report must work out and word alike."""

from collections.abc import Mapping


def share(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def holds_at(row: Mapping[str, str], eps: float) -> bool:
    """Whether an evaluation's input is right, and was not broken within the budget `eps`."""
    if row["status"] == "fooled":
        return float(row["budget"]) > eps
    return row["status"] == "not_fooled"


def budget_text(eps: float) -> str:
    levels = eps * 255
    whole = 0 < levels < 128 and abs(levels - round(levels)) < 1e-9 and round(levels) % 51
    return f"{round(levels)}/255" if whole else f"{eps:.6g}"
