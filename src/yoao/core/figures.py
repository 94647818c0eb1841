"""What a call's result and a run's report must work out and word alike."""


def share(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def budget_text(eps: float) -> str:
    levels = eps * 255
    whole = 0 < levels < 128 and abs(levels - round(levels)) < 1e-9 and round(levels) % 51
    return f"{round(levels)}/255" if whole else f"{eps:.6g}"


ABBREVIATIONS = {"miou": "mIoU", "mae": "MAE", "rmse": "RMSE", "f1": "F1"}
SHARES = "accuracy", "miou", "f1", "match", "rate"  # how the names of metrics that are shares end


def metric_text(name: str) -> str:
    return " ".join(ABBREVIATIONS.get(word, word) for word in name.split("_"))


def metric_value(name: str, value: float | None) -> str:
    return "none" if value is None else format(value, ".1%" if name.endswith(SHARES) else ".4g")
