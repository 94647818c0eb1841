"""The results for a model that returns labels and no scores."""

import math
from dataclasses import replace

from yoao.core.outcome import Outcome
from yoao.core.result import Result

UNKNOWN = "clean_confidence", "confidence"


def of_labels(outcome: Outcome) -> Outcome:
    """It has no confidences, and as many classes as have been seen."""

    def without_confidences(result: Result) -> Result:
        unknown = result.confidence * math.nan
        return replace(result, clean_confidence=unknown, confidence=unknown)

    result, saved = outcome.result, outcome.saved
    outcome.diagnostics.classes = max(int(result.label.maximum(result.clean_class).max()) + 1, 2)
    return replace(
        outcome, result=without_confidences(result), saved=saved and without_confidences(saved),
        columns=outcome.columns | {name: [None] * len(result) for name in UNKNOWN},
    )  # fmt: skip
