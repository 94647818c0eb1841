"""What a command prints when it is done."""

import os
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from yoao.core.errors import inert
from yoao.store.run_folder import RunFolder


class Terminal(Console):
    def on_broken_pipe(self) -> None:
        """As after `| head`. rich would exit with 1, which means "below the floor"."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def printable(text: str, style: str = "") -> Text:
    return Text(inert(text), style)


def say(text: str, style: str = "", stderr: bool = False) -> None:
    Terminal(highlight=False, stderr=stderr).print(printable(text, style), soft_wrap=True)


def figure_table(figures: Iterable[tuple[str, str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    for name, value, explanation in figures:
        table.add_row(printable(name), printable(value, "bold"), printable(explanation, "dim"))
    return table


def show(
    folder: RunFolder,
    circumstances: Iterable[tuple[str, str]],
    table: Table,
    verdict: str | None = None,
    warnings: Iterable[str] = (),
) -> None:
    for name, text in circumstances:
        say(f"{name}: {text}", "dim")
    Terminal(highlight=False, markup=False).print("", table, "")
    if verdict:
        say(verdict, "bold")
    for note in (*folder.summary()["notes"], *warnings):
        say(f"Warning: {note}", "yellow")
    say(f"Report: {folder.path / 'report.html'}")
