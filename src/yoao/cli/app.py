"""The commands. Heavy imports wait until one runs."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from yoao.cli.options import AttackOptions, CompareOptions, Overwrite, option
from yoao.errors import InputError

app = typer.Typer(
    help="Find adversarial images that still fool the model once saved.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def command(run: Callable[[Any], None]) -> None:
    """Adds a command whose options are the fields of its one argument's dataclass."""
    options = run.__annotations__["options"]

    def from_keywords(**values: Any) -> None:
        run(options(**values))

    signature = inspect.signature(options)
    from_keywords.__signature__ = signature  # type: ignore[attr-defined]
    from_keywords.__annotations__ = {n: p.annotation for n, p in signature.parameters.items()}
    app.command(run.__name__, help=run.__doc__)(from_keywords)


@command
def attack(options: AttackOptions) -> None:
    """Attack a model on some images, and write the examples and a report."""
    from yoao.cli.attack import run_attack

    run_attack(options)


@command
def compare(options: CompareOptions) -> None:
    """Run several methods on the same images, and set them side by side."""
    from yoao.cli.compare import run_compare

    run_compare(options)


@app.command()
def demo(
    out: Annotated[Path | None, option("The run folder; yoao-demo by default.", "DIR")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fool a pretrained ResNet-18 on a few public-domain photos."""
    from yoao.cli.demo import run_demo

    run_demo(out, overwrite)


def main() -> None:
    try:
        app(prog_name="yoao")
    except InputError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error}; check the path, its permissions and the free space.")


def fail(message: str) -> None:
    print(f"yoao: {message}", file=sys.stderr)
    sys.exit(2)
