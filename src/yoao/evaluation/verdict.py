"""An evaluation's figures, from its records and diagnostics alone."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from torch import Tensor

from yoao.core import intervals
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.figures import budget_text
from yoao.core.records import EvaluationRecord
from yoao.core.result import Result
from yoao.evaluation.checks import (
    Check,
    clean_accuracy_check,
    measured_checks,
    one_answer_check,
    sample_size_check,
)
from yoao.evaluation.config import EvaluationConfig


def judge(
    records: Iterable[EvaluationRecord], diagnostics: Diagnostics, plan: EvaluationConfig
) -> dict[str, Any]:
    """What summary.json says of an evaluation. Without labels, "accuracy" is self-agreement."""
    ids, closest, gated = [], [], plan.fail_under is not None
    holding, files, answers = dict.fromkeys(plan.budgets, 0), Counter[Any](), Counter[Any]()
    for record in records:
        ids.append(record.id)
        for eps in plan.budgets:
            holding[eps] += record.holds_at(eps)
        files[record.eight_bit] += 1
        if record.clean_class is not None and diagnostics["labelled"]:
            answers[record.label, record.clean_class] += 1
        if record.attacked:
            closest.append(record.closest)
    clean, *clean_interval = intervals.of_share(len(closest), len(ids))
    table = [
        dict(zip(("eps", "robust_accuracy", "low", "high"), (eps, *estimate), strict=True))
        for eps in plan.budgets
        for estimate in [intervals.of_share(holding[eps], len(ids))]
    ]
    robust = table[-1]["robust_accuracy"] if table else None
    interval: Any = (table[-1]["low"], table[-1]["high"]) if table else None
    # A stored run may have been made, or begun, by the first release.
    outdated = {
        "tried/outdated": len(ids),
        "failed/outdated": len(ids) - diagnostics["ranked by distance"],
    }
    diagnostics = replace(diagnostics, counts=diagnostics.counts | outdated)
    checks = [
        clean_accuracy_check(diagnostics, tuple(clean_interval), plan.expected_accuracy, gated),  # type: ignore[arg-type]
        one_answer_check(answers, gated),
        *measured_checks(diagnostics, ids, holding),
        sample_size_check(interval, plan.fail_under),
    ]
    passed = not standing(checks, plan.accept) and (robust or 0) >= (plan.fail_under or 0)
    return {
        "verdict": verdict(table, len(ids), checks, plan.accept),
        "reliable": not standing(checks),
        "passed": passed if gated else None,
        "fail_under": plan.fail_under,
        "accepted": list(plan.accept),
        "clean_accuracy": clean if diagnostics["labelled"] else None,
        "clean_interval": clean_interval if diagnostics["labelled"] else None,
        "robust_accuracy": robust,
        "robust_interval": interval,
        "budgets": table,
        # A search within a budget stops at the first example, however far that is.
        "median_distance": None if table else intervals.of_median(closest)[0],
        "eight_bit": files[True] if files[True] or files[False] else None,
        "checks": [asdict(check) for check in checks],
        "stages": stages(diagnostics),
    }


def standing(checks: Iterable[Check], accepted: Sequence[str] = ()) -> list[Check]:
    """Those that speak against the figure."""
    against = (check for check in checks if check.triggered and check.weight != "handled")
    return [check for check in against if check.name not in accepted]


def verdict(
    table: Sequence[Mapping[str, Any]], count: int, checks: Sequence[Check], accepted: Sequence[str]
) -> str:
    def title(check: Check) -> str:
        elsewhere = check.eps is not None and check.eps != table[-1]["eps"]
        where = f" at {budget_text(check.eps or 0)}" * elsewhere
        return f"{check.name.lower()}{where}{', accepted' * (check.name in accepted)}"

    def named(weight: str) -> str:
        return "; ".join(title(check) for check in standing(checks) if check.weight == weight)

    if void := named("void"):
        failed = "attack" if void == "unbounded attack" else "evaluation"
        return f"The {failed} failed, so its figures do not show robustness ({void})."
    figure = f"The accuracy against distance was measured on {count} inputs"
    if table:
        robust, eps = table[-1]["robust_accuracy"], budget_text(table[-1]["eps"])
        figure = f"{robust:.1%} of {count} inputs hold at a budget of {eps}"
    return f"{figure}, with doubts ({named('doubt')})." if named("doubt") else f"{figure}."


def stages(diagnostics: Diagnostics) -> list[dict[str, Any]]:
    names = [key.partition("/")[2] for key in diagnostics.counts if key.startswith("seconds/")]
    return [
        {
            "stage": name,
            **{
                meter: diagnostics[f"{meter}/{name}"]
                for meter in ("broke", "forwards", "backwards")
            },
            "seconds": diagnostics.counts[f"seconds/{name}"],
        }
        for name in names
    ]


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` found. docs/evaluating.md describes each field."""

    verdict: str
    reliable: bool
    passed: bool | None
    clean_accuracy: float | None
    clean_interval: tuple[float, float] | None
    robust_accuracy: float | None
    robust_interval: tuple[float, float] | None
    budgets: dict[float, float]
    median_distance: float | None
    eight_bit: int | None
    checks: list[Check]
    stages: list[dict[str, Any]]
    result: Result
    # The least distance of each input, from a search that is run when it is first needed.
    _nearest: Callable[[], Tensor] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"Evaluation({self.verdict})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_nearest": None}  # The model stays behind.

    def accuracy_at(self, distance: float) -> float:
        """The share of the inputs that are right, and hold within `distance`.

        After a run with budgets, the first call for another distance searches the broken inputs
        for their nearest examples, so the model must be as it was.

        Raises:
            InputError: `distance` is beyond the largest budget, where nothing was searched.
        """
        for eps, accuracy in self.budgets.items():
            if math.isclose(distance, eps, rel_tol=1e-6):
                return accuracy
        distances = self.result.distance
        if self.budgets and distance > 0:
            if distance > max(self.budgets) or self._nearest is None:
                raise InputError(
                    f"Nothing was searched at a distance of {budget_text(distance)}; add it to "
                    "eps, or leave eps out for the whole curve."
                )
            distances = self._nearest()
        valid = [status != "invalid" for status in self.result.status]
        return int((distances.cpu() > distance * (1 + 1e-5))[valid].sum()) / len(valid)

    @classmethod
    def of(
        cls, figures: Mapping[str, Any], result: Result, nearest: Callable[[], Tensor] | None = None
    ) -> "Evaluation":
        own = {
            "clean_interval": figures["clean_interval"] and tuple(figures["clean_interval"]),
            "budgets": {line["eps"]: line["robust_accuracy"] for line in figures["budgets"]},
            "checks": [Check(**check) for check in figures["checks"]],
            "result": result,
            "_nearest": nearest,
        }
        return cls(**{field.name: {**figures, **own}[field.name] for field in fields(cls)})
