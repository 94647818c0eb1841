"""The page and the plot of any run. Jinja and matplotlib are imported only once they are used."""

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from yoao.report import attack, comparison, detection, evaluation, reproduction, training, universal
from yoao.report.page import caption, changed_rows, filled, write_page
from yoao.store.finished import ORIGINALS_SAVED, Run
from yoao.store.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EXAMPLES_INLINE = 4  # A notebook stores each picture that it shows.


class Kind(NamedTuple):
    content: Callable[[Run, int], dict[str, Any]]  # for its template, with so many examples at most
    plot: Callable[[Run], "Figure"]


KINDS = {
    "attack": Kind(attack.content, attack.plot_attack),
    "evaluate": Kind(evaluation.content, evaluation.plot_evaluation),
    "compare": Kind(comparison.content, comparison.plot_comparison),
    "detect": Kind(detection.content, detection.plot_detection),
    "train": Kind(training.content, training.plot_history),
    "universal": Kind(universal.content, universal.plot_universal),
    "reproduce": Kind(reproduction.content, reproduction.plot_table),
}


def page(run: Run, inline: bool = False) -> str:
    """A page that needs nothing else, or with `inline` a part of a notebook's."""
    command, arguments = run.manifest["command"], run.manifest.get("arguments")
    most = EXAMPLES_INLINE if inline else ORIGINALS_SAVED
    return filled(
        f"{command}.html", inline=inline, manifest=run.manifest, summary=run.summary,
        command=arguments and shlex.join(["yoao", *arguments]),
        changed_rows=changed_rows(run, most), caption=caption, **KINDS[command].content(run, most),
    )  # fmt: skip


def plot(run: Run) -> "Figure":
    return KINDS[run.manifest["command"]].plot(run)


def write_report(folder: RunFolder) -> None:
    """report.html, and that of each run within this one which has none."""
    run = Run.read(folder)
    for name in run.parts:
        if not (folder.path / name / "report.html").exists():
            write_report(folder.part(name))
    if run.perturbation is not None:
        universal.write_picture(run.perturbation, folder.path / "perturbation.png", run.settings)
    write_page(folder.path / "report.html", page(run))
