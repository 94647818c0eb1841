"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@cache
def error_console() -> Console:
    return Console(stderr=True)


@contextmanager
def progress_bar(
    title: str, total: int | None, show: bool | None, done: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. By default it shows in a terminal or notebook."""
    console = error_console()
    if not (console.is_terminal or console.is_jupyter if show is None else show):
        yield lambda count: None
        return
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, TimeRemainingColumn(), console=console, refresh_per_second=2, transient=not show
    ) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total, completed=done))
