"""What the pages share: their templates, and examples as pictures."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from yoao.core.records import Record
from yoao.data.pictures import to_picture
from yoao.store.files import write_whole
from yoao.store.finished import Run
from yoao.store.images import shown
from yoao.store.results import is_picture

PNG_URL = "data:image/png;base64,"
SMALL_SIDE = 128  # A narrower image is shown with sharp pixels.


def filled(template: str, **content: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined, UndefinedError

    pages = Environment(
        loader=PackageLoader("yoao.report"), autoescape=True, undefined=StrictUndefined
    )
    try:
        text = pages.get_template(template).render(**content)
    except UndefinedError as error:
        raise LookupError(str(error)) from error
    return text.encode(errors="replace").decode()  # A file name need not be valid Unicode.


def write_page(path: Path, text: str) -> None:
    write_whole(path, text.encode())


@dataclass(frozen=True)
class Example:
    """A record's pictures, in [0, 1]. Without its original, there is no difference either."""

    record: Record
    adversarial: Tensor
    original: Tensor | None = None
    difference: Tensor | None = None
    gain: float = 1
    pictures: dict[str, str] = field(default_factory=dict)  # a task's own, as URLs by title

    @classmethod
    def of(cls, run: Run, record: Record, original: Tensor | None = None) -> "Example | None":
        """None if the inputs are not pictures."""
        if not is_picture((image := run.images[record.image]).shape):
            return None
        original = run.images[record.original] if record.original else original
        low, high = run.settings["bounds"] or map(float, image.aminmax())
        image = (image.float() - low) / (high - low or 1)
        if original is None:
            return cls(record, shown(image, image) if record.image.endswith("png") else image)
        original = (original.float() - low) / (high - low or 1)
        difference = difference_picture(original, image)
        return cls(record, shown(image, original), shown(original, original), *difference)

    @property
    def small(self) -> bool:
        return self.adversarial.shape[-1] < SMALL_SIDE

    @property
    def before(self) -> str:
        record = self.record
        return caption(record.clean_name, record.clean_class, record.clean_confidence)

    @property
    def after(self) -> str:
        return caption(self.record.predicted_name, self.record.predicted, self.record.confidence)

    def url(self, picture: str, longest: int = 224) -> str:
        return embedded(getattr(self, picture), longest)


def examples_of(run: Run, most: int) -> Iterator[Example]:
    """One at a time, since a photo at full size is large."""
    for record in run.shown(most):
        if example := Example.of(run, record):
            own = run.exhibits.get(record.id, {}).get("pictures", {})
            yield replace(example, pictures={title: PNG_URL + png for title, png in own.items()})


def changed_rows(run: Run, most: int) -> list[tuple[Record, dict[str, Any]]]:
    """The examples that are rows of features, each with its largest changes."""
    shown = run.shown(most) if run.exhibits else ()
    found = ((record, run.exhibits.get(record.id, {})) for record in shown)
    return [(record, exhibit) for record, exhibit in found if exhibit.get("changes")]


def difference_picture(original: Tensor, adversarial: Tensor) -> tuple[Tensor, float]:
    """Mid-grey is no change, and the largest change is black or white. Also gives the factor."""
    difference = adversarial - original
    gain = 0.5 / max(float(difference.abs().max()), 1e-12)
    return 0.5 + gain * difference, gain


def caption(name: str, index: int | None, confidence: float | None) -> str:
    name = name or ("" if index is None else f"class {index}")
    return name + ("" if confidence is None else f", {confidence:.1%}")


def embedded(image: Tensor, longest: int = 224) -> str:
    return PNG_URL + encoded(image, longest)


def encoded(image: Tensor, longest: int = 224) -> str:
    """As a PNG, in base 64."""
    picture, file = to_picture(image), io.BytesIO()
    picture.thumbnail((longest, longest))
    picture.save(file, "PNG", compress_level=3)
    return base64.b64encode(file.getvalue()).decode()


def data_url(png: bytes) -> str:
    return PNG_URL + base64.b64encode(png).decode()
