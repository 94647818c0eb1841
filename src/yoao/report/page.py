"""report.html: one page that needs nothing else."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from yoao.report.summary import circumstances, headline
from yoao.store.run_folder import RunFolder, to_picture


def write_report(folder: RunFolder) -> Path:
    manifest, summary = folder.manifest(), folder.summary()
    bounds = manifest["settings"]["bounds"]
    pages = Environment(
        loader=PackageLoader("yoao.report"), autoescape=True, undefined=StrictUndefined
    )
    page = pages.get_template("attack.html").render(
        manifest=manifest,
        summary=summary,
        figures=headline(summary, manifest),
        circumstances=circumstances(manifest),
        examples=[example(folder, row, bounds) for row in folder.rows() if row["original"]],
    )
    path = folder.path / "report.html"
    path.write_text(page, encoding="utf-8", errors="replace")
    return path


def example(
    folder: RunFolder, row: Mapping[str, str], bounds: tuple[float, float]
) -> dict[str, Any]:
    original, adversarial = (folder.load_image(row[key], bounds) for key in ("original", "image"))
    difference = adversarial - original
    # Mid-grey is no change, and the largest change is black or white.
    gain = 0.5 / max(float(difference.abs().max()), 1e-12)
    return {
        "id": row["id"],
        "distance": float(row["distance"]),
        "gain": gain,
        "before": caption(row["clean_name"], row["clean_class"], row["clean_confidence"]),
        "after": caption(row["predicted_name"], row["predicted"], row["confidence"]),
        "original": embedded(original),
        "adversarial": embedded(adversarial),
        "difference": embedded(0.5 + gain * difference),
        "small": original.shape[-1] < 128,
    }


def caption(name: str, index: str, confidence: str) -> str:
    return f"{name or f'class {index}'}, {float(confidence):.1%}"


def embedded(image: Tensor) -> str:
    picture, file = to_picture(image), io.BytesIO()
    picture.thumbnail((384, 384))
    picture.save(file, "PNG", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
