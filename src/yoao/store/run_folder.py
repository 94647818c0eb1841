"""The run folder, as docs/run-folder.md lays it out."""

import csv
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yoao.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "run.json"
CONTENTS = (
    "summary.json",
    "report.html",
    "results.csv",
    "compare.csv",
    "images",
    "originals",
    "methods",
    MANIFEST,
)
TEXT_COLUMNS = "id", "clean_name", "predicted_name"
# A spreadsheet runs a cell that starts with one of these. The quote is there to be reversible.
FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r", "'"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check_free(self, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; name a folder with --out.")
        if (self.path / MANIFEST).exists() and self._is_run():
            if not overwrite:
                raise InputError(
                    f"{self.path} holds another run; choose a new --out, or add --overwrite."
                )
        elif taken := [name for name in CONTENTS if (self.path / name).exists()]:
            raise InputError(
                f"{self.path} is not a run folder, and its {taken[0]} would be overwritten; "
                "choose a new --out."
            )

    def holds(self, path: Path) -> bool:
        """Whether starting a run here would remove `path`."""
        return any(path.resolve().is_relative_to((self.path / n).resolve()) for n in CONTENTS)

    def start(self, manifest: Mapping[str, Any], overwrite: bool) -> None:
        self.check_free(overwrite)
        self.path.mkdir(parents=True, exist_ok=True)
        for path in (self.path / name for name in CONTENTS if overwrite):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        # Exclusive, so that of two runs that start together only one gets the folder.
        self._write_json(MANIFEST, {"program": "yoao", **manifest}, mode="x")
        (self.path / ("methods" if "methods" in manifest else "images")).mkdir()

    def of_method(self, name: str) -> "RunFolder":
        """One method's own run within a comparison."""
        return RunFolder(self.path / "methods" / name)

    def manifest(self) -> dict[str, Any]:
        return self._read_json(MANIFEST)

    def summary(self) -> dict[str, Any]:
        return self._read_json("summary.json")

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._write_json("summary.json", summary, mode="w")

    def append_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        # A file name need not be valid Unicode.
        with self._open_table("a", errors="backslashreplace") as file:
            writer = csv.writer(file)
            for row in rows:
                if not file.tell():
                    writer.writerow(row)
                writer.writerow(
                    f"'{cell}"
                    if column in TEXT_COLUMNS and cell.startswith(FORMULA_STARTS)
                    else cell
                    for column, cell in row.items()
                )

    def write_table(self, name: str, lines: Sequence[Mapping[str, Any]]) -> None:
        """For figures alone: nothing here guards users' text."""
        with (self.path / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([lines[0], *(line.values() for line in lines)])

    def rows(self) -> Iterator[dict[str, str]]:
        with self._open_table("r") as file:
            for row in csv.DictReader(file):
                yield row | {column: row[column].removeprefix("'") for column in TEXT_COLUMNS}

    def save_image(self, name: str, image: Tensor, bounds: tuple[float, float], png: bool) -> str:
        """Writes a new file under `name`, or a numbered one if that is taken; returns its path."""
        suffix = ".png" if png else ".npy"
        path, number = self.path / (name + suffix), 1
        path.parent.mkdir(parents=True, exist_ok=True)
        while path.exists():
            number += 1
            path = self.path / f"{name}-{number}{suffix}"
        if png:
            to_picture(image, bounds).save(path, compress_level=1)
        else:
            np.save(path, image.numpy())
        return path.relative_to(self.path).as_posix()

    def load_image(self, name: str, bounds: tuple[float, float]) -> Tensor:
        """Channels first, in [0, 1]."""
        if name.endswith(".npy"):
            return (torch.tensor(np.load(self.path / name)) - bounds[0]) / (bounds[1] - bounds[0])
        with Image.open(self.path / name) as picture:
            return torch.tensor(np.atleast_3d(np.array(picture))).permute(2, 0, 1) / 255

    def _is_run(self) -> bool:
        try:
            return json.loads((self.path / MANIFEST).read_bytes())["program"] == "yoao"
        except (ValueError, KeyError, TypeError):
            return False

    def _open_table(self, mode: str, errors: str = "strict") -> Any:
        return (self.path / "results.csv").open(mode, newline="", encoding="utf-8", errors=errors)

    def _write_json(self, name: str, content: Mapping[str, Any], mode: str) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False)
        with (self.path / name).open(mode, encoding="utf-8") as file:
            file.write(text + "\n")

    def _read_json(self, name: str) -> dict[str, Any]:
        content: dict[str, Any] = json.loads((self.path / name).read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer yoao; upgrade to read it.")
        return content


def to_picture(image: Tensor, bounds: tuple[float, float] = (0, 1)) -> Image.Image:
    levels = (image.numpy() - bounds[0]) * (255 / (bounds[1] - bounds[0]))
    pixels = levels.round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
