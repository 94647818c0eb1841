"""`yoao evaluate`: robust accuracy, from files to a run folder."""

import json
from dataclasses import asdict, replace
from typing import Any

from yoao.cli.chunks import ChunkRun
from yoao.cli.job import Job, shared_settings, started
from yoao.cli.options import EvaluateOptions
from yoao.cli.terminal import figure_table, say, show
from yoao.core.diagnostics import Diagnostics
from yoao.evaluation.checks import Check
from yoao.evaluation.config import EvaluationConfig
from yoao.evaluation.evaluator import Evaluator
from yoao.evaluation.verdict import judge, standing
from yoao.report.evaluation import evaluation_headline
from yoao.report.pages import write_report
from yoao.report.summary import circumstances
from yoao.store.results import read_records
from yoao.store.run_folder import RunFolder


def run_evaluate(options: EvaluateOptions) -> int:
    plan = EvaluationConfig.resolve(
        options.norm, options.eps and ",".join(options.eps), options.effort,
        options.expected_accuracy, options.fail_under, options.accept or (),
        **shared_settings(options),
    )  # fmt: skip
    with started(options, "evaluate", Job) as job:
        plan = replace(plan, settings=job.on_grid(plan.settings))
        if options.substitute:
            settings = replace(plan.settings, substitute=job.load(options.substitute))
            plan = replace(plan, settings=settings)
        evaluate_into(job.folder, job, plan, options.overwrite)
        if not job.group.leads:
            return 0
        summary = job.folder.summary()
        if options.json:
            print(json.dumps(summary, indent=2))
        else:
            print_evaluation(job.folder, job.folder)
        if summary["passed"] is False:
            say(why_not_passed(summary), "red", stderr=True)
        return int(summary["passed"] is False)


def why_not_passed(summary: dict[str, Any]) -> str:
    floor = f"the floor of {summary['fail_under']:.1%}"
    if summary["robust_accuracy"] < summary["fail_under"]:
        return f"The robust accuracy is under {floor}."
    against = standing((Check(**check) for check in summary["checks"]), summary["accepted"])
    causes = " ".join(f"{check.name}: {check.message}" for check in against)
    if all(check.weight == "doubt" for check in against):
        causes += " To pass all the same, add" + "".join(f' --accept "{c.name}"' for c in against)
    return f"The robust accuracy cannot be trusted to meet {floor}. {causes}"


def evaluate_into(folder: RunFolder, job: Job, plan: EvaluationConfig, overwrite: bool) -> None:
    runner, thresholds = (
        Evaluator(job.model, job.data, None, plan),
        [plan.expected_accuracy, plan.fail_under],
    )

    def manifest() -> dict[str, Any]:
        own = job.manifest_of(runner, budgets=plan.budgets, effort=plan.effort)
        return own | {"command": "evaluate"}

    def figures(diagnostics: Diagnostics, summary: dict[str, Any]) -> dict[str, Any]:
        return {
            **judge(read_records(folder), diagnostics, plan),
            "notes": diagnostics.notes + diagnostics.of_inputs(),
            "findings": asdict(diagnostics),
            "thresholds": thresholds,
        }

    ChunkRun(job, runner, folder).complete(manifest, overwrite, figures)
    if job.group.leads:
        # The thresholds are no part of the run, so a finished one can be held to new ones.
        summary = folder.summary()
        judged = summary["thresholds"], tuple(summary.get("accepted", ()))
        if judged != (thresholds, plan.accept) or ("accepted" not in summary and plan.fail_under):
            folder.finish(summary | figures(Diagnostics(**summary["findings"]), summary))
        write_report(folder)


def print_evaluation(evaluation: RunFolder, whole: RunFolder) -> None:
    """`whole` is the run that the evaluation is, or is part of."""
    summary, manifest = evaluation.summary(), evaluation.manifest()
    table = figure_table(evaluation_headline(summary, manifest))
    triggered = [check for check in summary["checks"] if check["status"] == "triggered"]
    warnings = [f"{check['name']}: {check['message']}" for check in triggered]
    show(whole, circumstances(manifest), table, summary["verdict"], warnings)
