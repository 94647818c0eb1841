"""What a command prints when it is done."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from yoao.store.run_folder import RunFolder


def show(folder: RunFolder, circumstances: Iterable[tuple[str, str]], table: Table) -> None:
    console = Console(highlight=False, markup=False)

    def line(text: str, style: str = "") -> None:
        # File names can hold escape codes, which a terminal would obey.
        printable = "".join(letter if letter.isprintable() else "?" for letter in text)
        console.print(Text(printable, style), soft_wrap=True)

    for name, text in circumstances:
        line(f"{name}: {text}", "dim")
    console.print("", table, "")
    for note in folder.summary()["notes"]:
        line(f"Warning: {note}", "yellow")
    line(f"Report: {folder.path / 'report.html'}")
