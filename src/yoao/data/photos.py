"""Three free photos, for a first run. They are scikit-image's samples, made smaller."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

CREDITS = {
    "chelsea.jpg": "Stefan van der Walt, CC0",
    "coffee.jpg": "Rachel Michetti, CC0",
    "rocket.jpg": "SpaceX, public domain",
}
TITLE = "sample photos: " + "; ".join(f"{name} ({maker})" for name, maker in CREDITS.items())


def sample_photos() -> AbstractContextManager[Path]:
    return nullcontext(Path(__file__).with_name("samples"))
