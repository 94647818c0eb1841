"""What a chunk's outcome gains at the end: its task's figures, and its features' own units."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.features import Features
from yoao.core.feed import Feed
from yoao.core.goals import INVALID, Goal, Output
from yoao.core.outcome import Outcome, Totals, only
from yoao.core.problem import Problem
from yoao.core.records import RESERVED_COLUMNS
from yoao.core.result import Result
from yoao.core.rows import where
from yoao.core.task import Task

CHANGES_SHOWN = 8  # of a row's features, the largest first
# Beside a task's own tally: the moments of its accuracy over the inputs, for the interval.
MOMENTS = "moments of the accuracy"


def measured(
    task: Task, outcome: Outcome, chunk: Problem, final: Output, names: Sequence[str]
) -> Outcome:
    """For a task that is no classification. `final` is the output at each example."""
    count, rows = len(chunk), where(chunk.goal.valid(chunk.clean))
    goal, clean, found = replace(chunk.goal, guard=None), chunk.clean, outcome.diagnostics

    def for_all(values: Sequence[Any], missing: Any) -> list[Any]:
        known = dict(zip(rows.tolist(), values, strict=True))
        return [known.get(row, missing) for row in range(count)]

    columns, figures = outcome.columns | {"label": [None] * count}, {}
    totals = dict(outcome.totals)
    for stage, prefix, column, output in (
        ("clean", "clean_", "clean_name", clean),
        ("attacked", "", "predicted_name", final),
    ):
        own = goal[rows], output[rows]
        for name, values in task.figures(*own).items():
            if prefix + name in RESERVED_COLUMNS:
                raise InputError(f"results.csv has a column {prefix + name}; rename that figure.")
            figures[prefix + name] = for_all(list(map(finite, values.tolist())), None)
        columns[column] = for_all(task.words(*own, names), "")
        totals[stage] = tally_of(task, *own)
    found.add("labelled", 0 if outcome.samples.labels is None else count)
    found.add("right", len(chunk.attackable()))
    found.add("is target", at_target := int((goal.status(clean)[rows] == INVALID).sum()))
    found.add("not finite", -at_target)
    x, examples, (low, high) = chunk.x, outcome.result.adversarial, chunk.threat.bounds or (0, 1)

    def exhibit(row: int) -> dict[str, Any]:
        one, example = slice(row, row + 1), examples[row : row + 1]
        before, after = ((u.view_as(example) - low) / (high - low) for u in (x[one], example))
        return {"pictures": task.pictures(goal[one], before, after, clean[one], final[one])}

    saves = ("fooled", "not_fooled") if task.graded else ()
    return replace(
        outcome, columns=columns, figures=figures, totals=totals,
        saves=tuple({*outcome.saves, *saves}), exhibit=exhibit if examples.ndim == 4 else None,
    )  # fmt: skip


def tally_of(task: Task, goal: Goal, output: Output) -> Totals:
    """As JSON holds it."""
    if not len(output):
        return {}
    sums = task.tally(goal, output)
    if task.accuracy and (each := task.figures(goal, output).get(task.accuracy)) is not None:
        each = each[each.isfinite()].cpu().double()
        sums[MOMENTS] = torch.stack([(each**power).sum() for power in range(3)])
    return {name: v.cpu().double().nan_to_num(0, 0, 0).tolist() for name, v in sums.items()}


def added(parts: Iterable[Mapping[str, Totals]]) -> dict[str, dict[str, Tensor]]:
    """The chunks' totals, by their stage: "clean", "attacked", or a budget."""
    whole: dict[str, dict[str, Tensor]] = {}
    for part in parts:
        for stage, totals in part.items():
            sums = whole.setdefault(stage, {})
            for name, values in totals.items():
                sums[name] = sums.get(name, 0) + torch.tensor(values, dtype=torch.float64)
    return whole


def summary_of(task: Task, parts: Iterable[Mapping[str, Totals]]) -> dict[str, Any]:
    """What summary.json says of the task's metrics."""
    if not (totals := added(parts)):
        return {}
    by_stage = {stage: metrics_of(task, sums) for stage, sums in totals.items()}
    summary = {"clean_metrics": by_stage["clean"], "metrics": by_stage.pop("attacked")}
    if len(by_stage) == 1:
        return summary
    errors = {stage: standard_error(sums.get(MOMENTS)) for stage, sums in totals.items()}
    own = {"accuracy_metric": task.accuracy, "standard_errors": errors} if task.accuracy else {}
    return summary | {"metrics_by_stage": by_stage} | own


def standard_error(moments: Tensor | None) -> float | None:
    if moments is None or moments[0] < 2:
        return None
    count, total, squares = moments.tolist()
    return math.sqrt(max(squares - total**2 / count, 0) / (count - 1) / count)


def metrics_of(task: Task, totals: Mapping[str, Tensor]) -> dict[str, float | None]:
    own = {name: values for name, values in totals.items() if name != MOMENTS}
    return {name: finite(value) for name, value in task.metrics(own).items()} if own else {}


def finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def in_own_units(outcome: Outcome, chunk: Problem, feed: Feed) -> Outcome:
    """The examples as the model got them. Distances stay in the units of the search."""
    shown, inputs = outcome.saved or outcome.result, outcome.samples.inputs
    if feed.is_idle and inputs.ndim != 2:
        return outcome
    moves = shown.adversarial.flatten(1).to(chunk.x) - chunk.x

    def decoded(result: Result) -> Result:
        points = feed.decoded(result.adversarial.flatten(1).to(chunk.x), chunk.rows)
        # An input that is not finite comes back as it is.
        points = points.where(chunk.x.isfinite(), chunk.x).to(result.adversarial)
        return replace(result, adversarial=points.view_as(result.adversarial))

    if not feed.is_idle:
        l2 = only(moves.norm(dim=1).tolist(), shown.success.tolist())
        saved, columns = outcome.saved and decoded(outcome.saved), outcome.columns | {"l2": l2}
        outcome = replace(outcome, result=decoded(outcome.result), saved=saved, columns=columns)
    if inputs.ndim != 2:
        return outcome
    examples, features = (outcome.saved or outcome.result).adversarial, feed.features or Features()

    def exhibit(row: int) -> dict[str, Any]:
        changed = where(moves[row] != 0)
        largest = changed[moves[row, changed].abs().argsort(descending=True, stable=True)]
        changes = [
            (features.name(k), float(inputs[row, k]), float(examples[row, k]), float(moves[row, k]))
            for k in largest[:CHANGES_SHOWN].tolist()
        ]
        return {"changes": changes, "changed": len(changed)}

    return replace(outcome, exhibit=exhibit)
