"""A few free photos, which scikit-image ships."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

CREDITS = {
    "chelsea.png": "Stefan van der Walt, CC0",
    "coffee.png": "Rachel Michetti, CC0",
    "rocket.jpg": "SpaceX, public domain",
}
TITLE = "photos from scikit-image: " + "; ".join(f"{n} ({maker})" for n, maker in CREDITS.items())


@contextmanager
def sample_photos() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        for name in CREDITS:
            shutil.copy(str(files("skimage") / "data" / name), folder)
        yield Path(folder)
