"""`yoao attack`: from files to a run folder."""

from rich.table import Table
from rich.text import Text

from yoao.cli.job import Job, settings_for
from yoao.cli.options import AttackOptions
from yoao.cli.terminal import show
from yoao.cli.values import parse_options
from yoao.report.summary import circumstances, headline


def run_attack(options: AttackOptions, data_title: str | None = None) -> None:
    settings = settings_for(options.method, options, parse_options(options.options))
    job = Job(options, data_title)
    job.run(settings, job.folder, lambda manifest: job.folder.start(manifest, options.overwrite))

    manifest, table = job.folder.manifest(), Table.grid(padding=(0, 2))
    for name, value, explanation in headline(job.folder.summary(), manifest):
        table.add_row(name, Text(value, style="bold"), Text(explanation, style="dim"))
    show(job.folder, circumstances(manifest), table)
