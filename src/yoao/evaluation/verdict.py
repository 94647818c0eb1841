"""An evaluation's figures, from its records and diagnostics alone."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from yoao.core import intervals
from yoao.core.diagnostics import Diagnostics
from yoao.core.figures import budget_text, metric_text
from yoao.core.records import EvaluationRecord
from yoao.evaluation.checks import (
    Check,
    clean_accuracy_check,
    measured_checks,
    one_answer_check,
    sample_size_check,
)
from yoao.evaluation.config import EvaluationConfig


def judge(
    records: Iterable[EvaluationRecord], diagnostics: Diagnostics, plan: EvaluationConfig,
    measured: Mapping[str, Any],
) -> dict[str, Any]:  # fmt: skip
    """What summary.json says of an evaluation. Without labels, "accuracy" is self-agreement.

    `measured` is the summary so far, with the task's metrics if it has any.
    """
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
    table: list[dict[str, Any]] = [
        dict(zip(("eps", "robust_accuracy", "low", "high"), (eps, *estimate), strict=True))
        for eps in plan.budgets
        for estimate in [intervals.of_share(holding[eps], len(ids))]
    ]
    by_stage, metric = measured.get("metrics_by_stage", {}), measured.get("accuracy_metric")
    for line in table * bool(by_stage):
        if (stage := repr(line["eps"])) in by_stage:
            line["metrics"] = by_stage[stage]
        if metric:
            line["robust_accuracy"], line["low"], line["high"] = accuracy_of(measured, stage)
            holding[line["eps"]] = line["robust_accuracy"] > 0
    if metric:
        clean, *clean_interval = accuracy_of(measured, "clean")
    robust = table[-1]["robust_accuracy"] if table else None
    interval: Any = (table[-1]["low"], table[-1]["high"]) if table else None
    # A stored run may have been made, or begun, by the first release.
    outdated = {
        "tried/outdated": len(ids),
        "failed/outdated": len(ids) - diagnostics["ranked by distance"],
    }
    diagnostics = replace(diagnostics, counts=diagnostics.counts | outdated)
    span: Any = tuple(clean_interval)
    checks = [
        clean_accuracy_check(
            diagnostics,
            span,
            plan.expected_accuracy,
            gated,
            (metric, clean or 0) if metric else None,
        ),
        one_answer_check(answers, gated),
        *measured_checks(diagnostics, ids, holding),
        sample_size_check(interval, plan.fail_under),
    ]
    passed = not standing(checks, plan.accept) and (robust or 0) >= (plan.fail_under or 0)
    return {
        "verdict": verdict(table, len(ids), checks, plan.accept, metric) + caveat_of(plan),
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


def caveat_of(plan: EvaluationConfig) -> str:
    survive = plan.settings.survive
    return f" Only examples that survive {survive} count." if survive else ""


def accuracy_of(measured: Mapping[str, Any], stage: str) -> tuple[float, float, float]:
    """The metric that stands as accuracy, with the interval of a mean over the inputs."""
    value = measured["metrics_by_stage"].get(stage, {}).get(measured["accuracy_metric"]) or 0.0
    error = measured["standard_errors"].get(stage)
    half = 1 if error is None else intervals.Z * error
    return value, max(value - half, 0), min(value + half, 1)


def standing(checks: Iterable[Check], accepted: Sequence[str] = ()) -> list[Check]:
    """Those that speak against the figure."""
    against = (check for check in checks if check.triggered and check.weight != "handled")
    return [check for check in against if check.name not in accepted]


def verdict(
    table: Sequence[Mapping[str, Any]], count: int, checks: Sequence[Check],
    accepted: Sequence[str], metric: str | None = None,
) -> str:  # fmt: skip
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
        if metric:
            figure = (
                f"The {metric_text(metric)} of {count} inputs is {robust:.1%} at a budget of {eps}"
            )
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
