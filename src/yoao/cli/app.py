"""The commands. Heavy imports wait until one runs."""

import atexit
import gc
import inspect
import sys
from importlib import import_module
from typing import Any

import typer

from yoao.cli import options
from yoao.cli.launch import launch

app = typer.Typer(
    help="Find adversarial images that still fool the model once saved, and measure robustness.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def add_command(name: str, fields: type) -> None:
    """`yoao NAME` takes the fields of a dataclass, and hands it to cli/NAME.py's `run_NAME`."""

    def from_keywords(**values: Any) -> None:
        run = getattr(import_module(f"yoao.cli.{name}"), f"run_{name}")
        status, message = launch(run, fields(**values))
        if message:
            print(f"yoao: {message}", file=sys.stderr)
        raise typer.Exit(status)

    signature = inspect.signature(fields)
    from_keywords.__signature__ = signature  # type: ignore[attr-defined]
    from_keywords.__annotations__ = {n: p.annotation for n, p in signature.parameters.items()}
    app.command(name, help=fields.__doc__)(from_keywords)


add_command("attack", options.AttackOptions)
add_command("evaluate", options.EvaluateOptions)
add_command("compare", options.CompareOptions)
add_command("detect", options.DetectOptions)
add_command("train", options.TrainOptions)
add_command("universal", options.UniversalOptions)
add_command("report", options.ReportOptions)
add_command("reproduce", options.ReproduceOptions)
add_command("demo", options.DemoOptions)


def main() -> None:
    # The imports make a million objects that last, which the collector would walk again and again,
    # and once more at the exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="yoao")
