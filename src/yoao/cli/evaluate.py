"""`yoao evaluate`: robust accuracy, from files to a run folder."""

import json
from dataclasses import asdict, replace
from typing import Any

from yoao.cli.job import shared_settings, started
from yoao.cli.options import EvaluateOptions
from yoao.cli.pools import PoolRun
from yoao.cli.terminal import figure_table, say, show
from yoao.evaluation.evaluator import Evaluator
from yoao.evaluation.plan import Plan
from yoao.evaluation.verdict import judge
from yoao.findings import Findings
from yoao.report.evaluation import evaluation_headline, write_evaluation_report
from yoao.report.summary import circumstances


def run_evaluate(options: EvaluateOptions) -> int:
    plan = Plan.resolve(
        options.norm, options.eps and ",".join(options.eps), options.effort,
        options.expected_accuracy, options.fail_under, **shared_settings(options),
    )  # fmt: skip
    with started(options, "evaluate") as job:
        folder = job.folder
        if options.substitute:
            settings = replace(plan.settings, substitute=job.load(options.substitute))
            plan = replace(plan, settings=settings)
        runner = Evaluator(job.model, job.data, None, plan)

        def figures(findings: Findings) -> dict[str, Any]:
            thresholds = plan.expected_accuracy, plan.fail_under
            return {
                **judge(folder.rows(), findings, plan.budgets, *thresholds),
                "notes": findings.notes + findings.of_inputs(),
                "findings": asdict(findings),
            }

        PoolRun(job, runner, folder).complete(
            lambda: job.manifest_of(runner, budgets=plan.budgets, effort=plan.effort),
            options.overwrite,
            figures,
        )
        if not job.team.leads:
            return 0
        summary = folder.summary()
        if summary.get("thresholds") != (asked := [plan.expected_accuracy, plan.fail_under]):
            # They are no part of the run, so a finished one can be held to new ones.
            summary |= figures(Findings(**summary["findings"])) | {"thresholds": asked}
            folder.finish(summary)
        write_evaluation_report(folder)

    if options.json:
        print(json.dumps(folder.summary(), indent=2))
    else:
        table = figure_table(evaluation_headline(summary, folder.manifest()))
        triggered = [check for check in summary["checks"] if check["status"] == "triggered"]
        warnings = [f"{check['name']}: {check['message']}" for check in triggered]
        show(folder, circumstances(folder.manifest()), table, summary["verdict"], warnings)
    if summary["passed"] is False:
        cause = "is under" if summary["reliable"] else "cannot be trusted to meet"
        say(f"The robust accuracy {cause} the floor of {plan.fail_under:.1%}.", "red", stderr=True)
    return int(summary["passed"] is False)
