"""`yoao attack`: from files to a run folder."""

from dataclasses import replace
from typing import Any

from yoao.attacks.config import AttackConfig
from yoao.attacks.runner import Runner
from yoao.cli.chunks import ChunkRun
from yoao.cli.job import Job, shared_settings, started
from yoao.cli.options import AttackOptions, MethodOptions
from yoao.cli.terminal import figure_table, show
from yoao.cli.values import parse_options
from yoao.core.errors import InputError
from yoao.report.pages import write_report
from yoao.report.summary import circumstances, headline


def settings_for(method: str, options: MethodOptions, own: dict[str, Any]) -> AttackConfig:
    return AttackConfig.resolve(
        method, options.norm, options.eps, options.steps, own, confidence=options.confidence,
        cache=options.cache, cache_gb=options.cache_gb, **shared_settings(options),
    )  # fmt: skip


def runner_for(job: Job, options: MethodOptions, settings: AttackConfig) -> Runner:
    substitute = job.load(options.substitute) if options.substitute else None
    settings = replace(settings, targets=job.class_index(options.targets), substitute=substitute)
    return Runner(job.model, job.data, None, job.on_grid(settings))


def run_attack(options: AttackOptions, data_title: str | None = None) -> None:
    """`data_title` stands in the report in place of the data's path."""
    settings = settings_for(options.method, options, parse_options(options.options))
    if options.full_size and not settings.levels:
        raise InputError("--full-size goes through an 8-bit loader; leave --levels none out.")
    with started(options, "attack", Job) as job:
        job.data_title = data_title or job.data_title
        runner, folder = runner_for(job, options, settings), job.folder
        ChunkRun(job, runner, folder).complete(lambda: job.manifest_of(runner), options.overwrite)
        if job.group.leads:
            write_report(folder)
            figures = headline(folder.summary(), folder.manifest())
            show(folder, circumstances(folder.manifest()), figure_table(figures))
