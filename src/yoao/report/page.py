"""report.html: one page that needs nothing else."""

import base64
import io
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from yoao.data.pictures import to_picture
from yoao.report.summary import circumstances, headline
from yoao.store.files import write_whole
from yoao.store.images import shown
from yoao.store.run_folder import RunFolder


def write_attack_report(folder: RunFolder) -> None:
    manifest = folder.manifest()
    bounds = manifest["settings"]["bounds"]
    render(
        folder,
        "attack.html",
        figures=headline(folder.summary(), manifest),
        circumstances=circumstances(manifest),
        examples=[example(folder, row, bounds) for row in folder.rows() if row["original"]],
    )


def render(folder: RunFolder, template: str, **content: Any) -> None:
    manifest = folder.manifest()
    command = shlex.join(["yoao", *manifest["arguments"]])
    fill(
        folder.path / "report.html", template, manifest=manifest, summary=folder.summary(),
        command=command, **content,
    )  # fmt: skip


def fill(page: Path, template: str, **content: Any) -> None:
    pages = Environment(
        loader=PackageLoader("yoao.report"), autoescape=True, undefined=StrictUndefined
    )
    write_whole(page, pages.get_template(template).render(**content).encode(errors="replace"))


def example(
    folder: RunFolder, row: Mapping[str, str], bounds: tuple[float, float]
) -> dict[str, Any]:
    original, adversarial = (folder.load_image(row[key], bounds) for key in ("original", "image"))
    difference, gain = difference_picture(original, adversarial)
    return {
        "id": row["id"],
        "distance": float(row["distance"]),
        "closest": float(row.get("closest", row["distance"])),
        "gain": gain,
        "before": caption(row["clean_name"], row["clean_class"], row["clean_confidence"]),
        "after": caption(row["predicted_name"], row["predicted"], row["confidence"]),
        "original": embedded(shown(original, original)),
        "adversarial": embedded(shown(adversarial, original)),
        "difference": embedded(difference),
        "small": original.shape[-1] < 128,
    }


def difference_picture(original: Tensor, adversarial: Tensor) -> tuple[Tensor, float]:
    """Mid-grey is no change, and the largest change is black or white. Also gives the factor."""
    difference = adversarial - original
    gain = 0.5 / max(float(difference.abs().max()), 1e-12)
    return 0.5 + gain * difference, gain


def caption(name: str, index: str, confidence: str) -> str:
    return f"{name or f'class {index}'}, {float(confidence):.1%}"


def embedded(image: Tensor, longest: int = 224) -> str:
    picture, file = to_picture(image), io.BytesIO()
    picture.thumbnail((longest, longest))
    picture.save(file, "PNG", compress_level=3)
    return data_url(file.getvalue())


def data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
