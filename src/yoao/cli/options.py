"""The commands' options, as typed. Each is declared here once, and nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

ATTACK, MODEL, ENGINE = "The attack", "Feeding the model", "Running"


def option(text: str, metavar: str | None = None, panel: str | None = None, name: str = "") -> Any:
    names = [name] if name else []
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


Overwrite = Annotated[bool, option("Replace an earlier run in --out.", name="--overwrite")]


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    model: Annotated[str, option("timm:NAME or FILE.py:FUNCTION.", "SPEC")]
    data: Annotated[Path, option("An image, a folder, class folders, .npz or MNIST.", "PATH")]
    out: Annotated[Path, option("The run folder to write.", "DIR")]
    limit: Annotated[int | None, option("Take only the first N images.", "N")] = None
    overwrite: Overwrite = False

    norm: Annotated[str | None, option("l2, linf, l1 or l0.", "N", ATTACK)] = None
    eps: Annotated[str | None, option("The budget, such as 0.5 or 8/255.", "E", ATTACK)] = None
    steps: Annotated[int | None, option("The most iterations.", "K", ATTACK)] = None
    targets: Annotated[str | None, option("The class to arrive at.", "INDEX|NAME", ATTACK)] = None
    confidence: Annotated[float | None, option("Its least probability.", "P", ATTACK)] = None
    mask: Annotated[Path | None, option("White where pixels may change.", "IMAGE", ATTACK)] = None
    levels: Annotated[str, option("256 saves PNG; none saves .npy.", "256|none", ATTACK)] = "256"
    options: Annotated[
        list[str] | None, option("A method's own option.", "NAME=VALUE", ATTACK, name="--option")
    ] = None

    normalize: Annotated[str | None, option("Such as .5,.5,.5:.2,.2,.2", "MEAN:STD", MODEL)] = None
    bounds: Annotated[str, option("Black and white; 0,1 by default.", "LOW,HIGH", MODEL)] = "0,1"
    size: Annotated[int | None, option("Resize and crop to N x N.", "N", MODEL)] = None

    device: Annotated[str | None, option("By default a GPU, if any.", "cpu|cuda", ENGINE)] = None
    precision: Annotated[str, option("full never uses bfloat16.", "auto|full", ENGINE)] = "auto"
    batch_size: Annotated[int | None, option("By default, what fits.", "N", ENGINE)] = None
    seed: Annotated[int, option("0 by default.", "N", ENGINE)] = 0
    cache: Annotated[Path | None, option("Keep first gradients here.", "DIR", ENGINE)] = None
    cache_gb: Annotated[float, option("The cache's size; 2 by default.", "GB", ENGINE)] = 2.0
    progress: Annotated[bool | None, option("By default, in a terminal.", None, ENGINE)] = None


@dataclass(frozen=True, kw_only=True)
class AttackOptions(RunOptions):
    method: Annotated[str, option("once (the default), tight, pgd and more.", "M")] = "once"


@dataclass(frozen=True, kw_only=True)
class CompareOptions(RunOptions):
    methods: Annotated[str, option("Such as once,tight,pgd.", "A,B,C")]
    transfer: Annotated[str | None, option("Also try the examples on this model.", "SPEC")] = None
