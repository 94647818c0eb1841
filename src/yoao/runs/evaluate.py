"""The evaluation job: robust accuracy, and the checks on it."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from yoao.core.diagnostics import Diagnostics
from yoao.core.outcome import Outcome
from yoao.core.result import Result
from yoao.core.rows import where
from yoao.evaluation.checks import Check
from yoao.evaluation.config import EvaluationConfig
from yoao.evaluation.curve import nearest_distances
from yoao.evaluation.evaluator import Evaluator
from yoao.evaluation.surviving import SurvivalEvaluator
from yoao.evaluation.verdict import judge, standing
from yoao.runs.chunks import ChunkRun, Done
from yoao.runs.job import Job
from yoao.runs.manifest import manifest_of


def run_evaluation(job: Job, given: EvaluationConfig) -> Done:
    plan, folder = replace(given, settings=job.resolved(given.settings)), job.folder
    kind = SurvivalEvaluator if plan.settings.survive else Evaluator
    runner = job.placed(kind(job.model, job.data, job.labels, plan))
    thresholds = [plan.expected_accuracy, plan.fail_under]
    broken: list[Tensor] = []

    def keep(outcome: Outcome) -> None:
        broken.append(outcome.samples.inputs[outcome.result.success])

    def nearest(result: Result) -> Tensor:
        if not broken:  # The run went into a folder.
            rows = where(result.success).tolist()
            broken.append(job.data.read(rows).inputs if rows else torch.empty(0))
        return nearest_distances(job.model, plan, result, torch.cat(broken))

    def figures(diagnostics: Diagnostics, summary: dict[str, Any]) -> dict[str, Any]:
        return {
            **judge(run.records(), diagnostics, plan, summary),
            "notes": diagnostics.notes + diagnostics.of_inputs(),
            "findings": asdict(diagnostics),
            "thresholds": thresholds,
        }

    run, own = (
        ChunkRun(job, runner, figures, keep),
        {"budgets": plan.budgets, "effort": plan.effort},
    )
    done = run.complete(lambda: manifest_of(job, runner, dict, **own))
    if folder and job.group.leads:
        # The thresholds are no part of the run, so a finished one can be held to new ones.
        summary = folder.summary()
        judged = summary["thresholds"], tuple(summary.get("accepted", ()))
        if judged != (thresholds, plan.accept) or ("accepted" not in summary and plan.fail_under):
            folder.finish(summary | figures(Diagnostics(**summary["findings"]), summary))
    # That search knows only the classes of the inputs that it takes again.
    searchable = runner.task.classifies and not (plan.settings.extras or plan.settings.survive)
    searchable &= not runner.outsider.active  # It would ask beyond the cap.
    return replace(done, nearest=nearest if plan.budgets and searchable else None)


def why_not_passed(summary: dict[str, Any]) -> str:
    floor = f"the floor of {summary['fail_under']:.1%}"
    if summary["robust_accuracy"] < summary["fail_under"]:
        return f"The robust accuracy is under {floor}."
    against = standing((Check(**check) for check in summary["checks"]), summary["accepted"])
    causes = " ".join(f"{check.name}: {check.message}" for check in against)
    if all(check.weight == "doubt" for check in against):
        causes += " To pass all the same, add" + "".join(f' --accept "{c.name}"' for c in against)
    return f"The robust accuracy cannot be trusted to meet {floor}. {causes}"
