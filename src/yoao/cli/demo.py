"""`yoao demo`: the main job, on photos that scikit-image ships."""

import shutil
from importlib.resources import files
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from yoao.cli.attack import run_attack
from yoao.cli.options import AttackOptions

MODEL = "timm:resnet18.a1_in1k"
CREDITS = {
    "chelsea.png": "Stefan van der Walt, CC0",
    "coffee.png": "Rachel Michetti, CC0",
    "rocket.jpg": "SpaceX, public domain",
}


def run_demo(out: Path | None, overwrite: bool) -> None:
    if out is None:
        names = (Path("yoao-demo" + (f"-{number}" if number > 1 else "")) for number in count(1))
        out = next(name for name in names if overwrite or not name.exists())
    credits = "; ".join(f"{name} ({maker})" for name, maker in CREDITS.items())
    with TemporaryDirectory() as photos:
        for name in CREDITS:
            shutil.copy(str(files("skimage") / "data" / name), photos)
        title = f"photos from scikit-image: {credits}"
        run_attack(
            AttackOptions(model=MODEL, data=Path(photos), out=out, overwrite=overwrite), title
        )
