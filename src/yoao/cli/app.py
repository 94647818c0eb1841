"""The commands and their options. Heavy imports wait until a command runs."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from yoao.errors import InputError

app = typer.Typer(
    help="Find adversarial images that still fool the model once saved.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def option(text: str, metavar: str | None = None, *, panel: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


ATTACK, MODEL, ENGINE = "The attack", "Feeding the model", "Running"
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run in --out.")]


@app.command()
def attack(
    model: Annotated[str, Option("--model", help="timm:NAME or FILE.py:FUNCTION.", metavar="SPEC")],
    data: Annotated[Path, option("An image, a folder, class folders, a .npz or an MNIST file.")],
    out: Annotated[Path, option("The run folder to write.", "DIR")],
    limit: Annotated[int | None, option("Take only the first N images.", "N")] = None,
    overwrite: Overwrite = False,
    method: Annotated[
        str,
        option(
            "once (the default), tight, deepfool, superdeepfool, yoao or yoao-released.",
            "M",
            panel=ATTACK,
        ),
    ] = "once",
    norm: Annotated[
        str | None, option("l2 (the default), linf, l1 or l0.", "N", panel=ATTACK)
    ] = None,
    eps: Annotated[
        str | None, option("A cap on the distance, such as 0.5 or 8/255.", "E", panel=ATTACK)
    ] = None,
    steps: Annotated[int | None, option("The most iterations.", "K", panel=ATTACK)] = None,
    targets: Annotated[
        str | None, option("The class to arrive at, by index or name.", "CLASS", panel=ATTACK)
    ] = None,
    confidence: Annotated[
        float | None, option("A floor on the new class's probability.", "P", panel=ATTACK)
    ] = None,
    mask: Annotated[
        Path | None, option("An image that is white where pixels may change.", panel=ATTACK)
    ] = None,
    levels: Annotated[
        str, option("256 (the default) saves PNG; none saves .npy.", "256|none", panel=ATTACK)
    ] = "256",
    options: Annotated[
        list[str] | None,
        Option(
            "--option",
            help="A method's own option; repeat for several.",
            metavar="NAME=VALUE",
            rich_help_panel=ATTACK,
        ),
    ] = None,
    normalize: Annotated[
        str | None,
        option("What the model expects, such as 0.5,0.5,0.5:0.2,0.2,0.2.", "MEAN:STD", panel=MODEL),
    ] = None,
    bounds: Annotated[
        str, option("The values of black and white; 0,1 by default.", "LOW,HIGH", panel=MODEL)
    ] = "0,1",
    size: Annotated[
        int | None, option("Resize and crop to this many pixels a side.", "N", panel=MODEL)
    ] = None,
    device: Annotated[
        str | None, option("cpu, cuda or cuda:N; by default a GPU if there is one.", panel=ENGINE)
    ] = None,
    precision: Annotated[
        str, option("full never takes gradients in bfloat16.", "auto|full", panel=ENGINE)
    ] = "auto",
    batch_size: Annotated[int | None, option("By default, what fits.", "N", panel=ENGINE)] = None,
    seed: Annotated[int, option("0 by default.", "N", panel=ENGINE)] = 0,
    cache: Annotated[
        Path | None, option("Keep first gradients here for later runs.", "DIR", panel=ENGINE)
    ] = None,
    cache_gb: Annotated[float, option("The cache's size; 2 by default.", "GB", panel=ENGINE)] = 2.0,
    progress: Annotated[
        bool | None, option("Show a bar; by default only in a terminal.", panel=ENGINE)
    ] = None,
) -> None:
    """Attack a model on some images, and write the examples and a report."""
    arguments = dict(locals())
    from yoao.cli.attack import AttackCommand

    AttackCommand(**arguments).run()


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
