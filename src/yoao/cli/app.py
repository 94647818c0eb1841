"""The commands. Heavy imports wait until one runs."""

import atexit
import gc
import inspect
import io
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

from yoao.cli import options
from yoao.cli.launch import CRASHED, launch, print_report
from yoao.core.errors import inert

# typer exports only this subclass, and the class's home depends on its version.
UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="Find adversarial images that still fool the model once saved, and measure robustness.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def literal(value: Any) -> Any:
    """As in a shell, a path such as ~draft.png, which names nobody's home, is taken as it is."""
    if isinstance(value, list):
        return [literal(part) for part in value]
    try:
        if isinstance(value, Path):
            value.expanduser()
    except RuntimeError:
        return value.absolute()
    return value


def tell(message: str) -> None:
    if message:
        print(f"yoao: {inert(message)}", file=sys.stderr)


def add_command(name: str, fields: type) -> None:
    """`yoao NAME` takes the fields of a dataclass, and hands it to that function of commands.py."""

    def from_keywords(**values: Any) -> None:
        try:
            run = getattr(import_module("yoao.cli.commands"), name)
            status, message = launch(run, fields(**{key: literal(v) for key, v in values.items()}))
        except (Exception, SystemExit):
            # Not bad input, but a fault in the model's code or in ours, which the trace locates.
            print_report(traceback.format_exc())
            status, message = CRASHED, "The run crashed, in the model or in yoao, as traced above."
        tell(message)
        raise typer.Exit(status)

    signature = inspect.signature(fields)
    from_keywords.__signature__ = signature  # type: ignore[attr-defined]
    from_keywords.__annotations__ = {n: p.annotation for n, p in signature.parameters.items()}
    app.command(name, help=fields.__doc__)(from_keywords)


for name in "attack evaluate compare detect train universal report reproduce demo".split():  # noqa: SIM905
    add_command(name, getattr(options, f"{name.title()}Options"))


def main() -> None:
    # The imports make a million objects that last, which the collector would walk again and again,
    # and once more at the exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="replace")
    try:
        sys.exit(app(prog_name="yoao", standalone_mode=False))
    except UsageError as error:
        text = " ".join(error.format_message().split()).rstrip(".?")  # empty once help is shown
        tell(text and f"{text}; see {error.ctx.command_path if error.ctx else 'yoao'} --help.")
        sys.exit(2)
