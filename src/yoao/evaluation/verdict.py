"""An evaluation's figures, from its rows and findings alone."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from yoao import intervals
from yoao.core.result import Result
from yoao.evaluation.checks import Check, clean_accuracy_check, measured_checks, sample_size_check
from yoao.figures import budget_text, holds_at
from yoao.findings import Findings

Row = Mapping[str, str]


def judge(
    rows: Iterable[Row],
    findings: Findings,
    budgets: Sequence[float],
    expected_accuracy: float | None,
    fail_under: float | None,
) -> dict[str, Any]:
    """What summary.json says of an evaluation. Without labels, "accuracy" is self-agreement."""
    ids, closest = [], []
    holding, files = Counter[float](), Counter[str]()
    for row in rows:
        ids.append(row["id"])
        holding.update(eps for eps in budgets if holds_at(row, eps))
        files[row["eight_bit"]] += 1
        if row["status"] in ("fooled", "not_fooled"):
            closest.append(float(row["closest"]))
    clean, *clean_interval = intervals.of_share(len(closest), len(ids))
    table = [
        dict(zip(("eps", "robust_accuracy", "low", "high"), (eps, *estimate), strict=True))
        for eps in budgets
        for estimate in [intervals.of_share(holding[eps], len(ids))]
    ]
    robust = table[-1]["robust_accuracy"] if table else None
    interval: Any = (table[-1]["low"], table[-1]["high"]) if table else None
    checks = [
        clean_accuracy_check(findings, tuple(clean_interval), expected_accuracy),  # type: ignore[arg-type]
        *measured_checks(findings, ids),
        sample_size_check(interval, fail_under),
    ]
    void = [check.name for check in checks if check.triggered and check.weight == "void"]
    passed = None if fail_under is None else not void and (robust or 0) >= fail_under
    return {
        "verdict": verdict(table, robust, len(ids), checks),
        "reliable": not void,
        "passed": passed,
        "fail_under": fail_under,
        "clean_accuracy": clean if findings["labelled"] else None,
        "clean_interval": clean_interval if findings["labelled"] else None,
        "robust_accuracy": robust,
        "robust_interval": interval,
        "budgets": table,
        "median_distance": intervals.of_median(closest)[0],
        "eight_bit": files["1"] if files["1"] or files["0"] else None,
        "checks": [asdict(check) for check in checks],
        "stages": stages(findings),
    }


def verdict(
    table: Sequence[Mapping[str, Any]], robust: float | None, count: int, checks: Sequence[Check]
) -> str:
    def named(weight: str) -> str:
        return ", ".join(c.name.lower() for c in checks if c.triggered and c.weight == weight)

    if robust is None:
        figure = f"The accuracy against distance was measured on {count} inputs"
    else:
        figure = (
            f"{robust:.1%} of {count} inputs hold at a budget of {budget_text(table[-1]['eps'])}"
        )
    if void := named("void"):
        failed = "attack" if "unbounded" in void else "evaluation"
        return f"The {failed} failed, so its figures do not show robustness ({void})."
    if robust != 0 and (doubt := named("doubt")):
        return f"{figure}, with doubts ({doubt})."
    return f"{figure}."


def stages(findings: Findings) -> list[dict[str, Any]]:
    names = [key.partition("/")[2] for key in findings.counts if key.startswith("seconds/")]
    return [
        {
            "stage": name,
            **{meter: findings[f"{meter}/{name}"] for meter in ("broke", "forwards", "backwards")},
            "seconds": findings.counts[f"seconds/{name}"],
        }
        for name in names
    ]


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` found. docs/evaluating.md describes each field."""

    verdict: str
    reliable: bool
    passed: bool | None
    clean_accuracy: float
    clean_interval: tuple[float, float]
    robust_accuracy: float | None
    robust_interval: tuple[float, float] | None
    budgets: dict[float, float]
    median_distance: float | None
    eight_bit: int | None
    checks: list[Check]
    stages: list[dict[str, Any]]
    result: Result

    def __repr__(self) -> str:
        return f"Evaluation({self.verdict})"

    def accuracy_at(self, distance: float) -> float:
        """The share of the inputs that are right, and have no known example within `distance`."""
        valid = [status != "invalid" for status in self.result.status]
        holding = (self.result.distance.cpu() > distance * (1 + 1e-5))[valid]
        return self.budgets.get(distance, int(holding.sum()) / len(valid))

    @classmethod
    def of(cls, figures: Mapping[str, Any], result: Result) -> "Evaluation":
        right = sum(status in ("fooled", "not_fooled") for status in result.status)
        clean, *interval = intervals.of_share(right, len(result))
        own = {
            "clean_accuracy": clean,
            "clean_interval": tuple(interval),
            "budgets": {line["eps"]: line["robust_accuracy"] for line in figures["budgets"]},
            "checks": [Check(**check) for check in figures["checks"]],
            "result": result,
        }
        return cls(
            **{name: value for name, value in {**figures, **own}.items() if name != "fail_under"}
        )
