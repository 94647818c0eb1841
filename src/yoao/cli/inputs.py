"""From a command's options to its images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from yoao.cli import values
from yoao.core.classifier import Model
from yoao.data.encoded import Request
from yoao.data.imageset import ImageSet
from yoao.data.load import load
from yoao.data.numbering import in_models_order
from yoao.data.tables import Columns


def read_images(
    model: Model, options: Any, path: Path, labels: Path | None, limit: int | None
) -> ImageSet:
    columns = Columns(options.image_column, options.label_column, options.label_offset)
    full_size, method = getattr(options, "full_size", False), getattr(options, "method", None)
    request = Request(model, options.size, limit, full_size, method=method)
    bounds = values.parse_bounds(options.bounds)
    data = load(path, labels, columns, request).mapped(lambda part: replace(part, bounds=bounds))
    return in_models_order(data, model, values.parse_normalize(options.normalize))
