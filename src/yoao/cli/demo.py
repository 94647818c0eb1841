"""`yoao demo`: the main job, on a few free photos."""

from itertools import count
from pathlib import Path

from yoao.cli.attack import run_attack
from yoao.cli.options import AttackOptions, DemoOptions
from yoao.data.photos import TITLE, sample_photos

MODEL = "timm:resnet18.a1_in1k"


def run_demo(options: DemoOptions) -> None:
    names = (Path("yoao-demo" + (f"-{number}" if number > 1 else "")) for number in count(1))
    out = options.out or next(name for name in names if options.overwrite or not name.exists())
    with sample_photos() as photos:
        attack = AttackOptions(model=MODEL, data=photos, out=out, overwrite=options.overwrite)
        run_attack(attack, TITLE)
