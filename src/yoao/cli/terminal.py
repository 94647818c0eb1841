"""What a command prints when it is done."""

import os

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from yoao.core.errors import inert
from yoao.runs.digest import digest_of
from yoao.store.run_folder import RunFolder


class Terminal(Console):
    def on_broken_pipe(self) -> None:
        """As after `| head`. rich would exit with 1, which means "below the floor"."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def printable(text: str, style: str = "") -> Text:
    return Text(inert(text), style)


def say(text: str, style: str = "", stderr: bool = False) -> None:
    Terminal(highlight=False, stderr=stderr).print(printable(text, style), soft_wrap=True)


def print_run(folder: RunFolder) -> None:
    with folder.showing():
        digest = digest_of(folder)
    table = Table.grid(padding=(0, 2))
    if digest.headings:
        table = Table(*digest.headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        table.caption = digest.caption
    for row in digest.rows:
        table.add_row(*(row if digest.headings else map(printable, row, ("", "bold", "dim"))))
    for line in digest.circumstances:
        say(line, "dim")
    Terminal(highlight=False, markup=False).print("", table, "")
    if digest.verdict:
        say(digest.verdict, "bold")
    for warning in digest.warnings:
        say(f"Warning: {warning}", "yellow")
    for name, path in digest.files.items():
        say(f"{name}: {path}")
