"""What a call's result and a run's report must work out and word alike."""


def share(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def budget_text(eps: float) -> str:
    levels = eps * 255
    whole = 0 < levels < 128 and abs(levels - round(levels)) < 1e-9 and round(levels) % 51
    return f"{round(levels)}/255" if whole else f"{eps:.6g}"
