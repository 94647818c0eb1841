"""Writes an attack's results into a run folder, a pool at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from yoao.core.result import Result
from yoao.core.samples import Samples
from yoao.store.run_folder import RunFolder

ORIGINALS_KEPT = 12  # for the report's pictures


@dataclass
class ResultWriter:
    folder: RunFolder
    ids: Sequence[str]
    class_names: Sequence[str]
    bounds: tuple[float, float]
    png: bool
    written: int = 0
    fooled: int = 0

    def write(self, samples: Samples, result: Result) -> None:
        fields = {
            name: values if isinstance(values, list) else values.tolist()
            for name, values in vars(result).items()
            if name != "adversarial"
        }
        fields["l2"] = (result.adversarial - samples.inputs).flatten(1).norm(dim=1).tolist()
        rows = []
        for place in range(len(result)):
            found = {name: values[place] for name, values in fields.items()}
            row = self._row(self.ids[self.written + place], found, samples.labels is not None)
            if found["success"]:
                name = file_name(row)
                row["image"] = self._save(f"images/{name}", result.adversarial[place])
                if self.fooled < ORIGINALS_KEPT:
                    row["original"] = self._save(f"originals/{name}", samples.inputs[place])
                self.fooled += 1
            rows.append(row)
        # Rows come after their images, so that a row never names a missing file.
        self.folder.append_rows(rows)
        self.written += len(result)

    def _save(self, name: str, image: Any) -> str:
        return self.folder.save_image(name, image, self.bounds, self.png)

    def _row(self, name: str, found: dict[str, Any], labelled: bool) -> dict[str, Any]:
        readable = found["clean_class"] >= 0
        return {
            "id": name,
            "label": found["label"] if labelled or readable else "",
            "clean_class": found["clean_class"] if readable else "",
            "predicted": found["predicted"] if readable else "",
            "status": found["status"],
            "distance": f"{found['distance']:.7g}",
            "image": "",
            "l2": f"{found['l2']:.7g}" if found["success"] else "",
            "clean_name": self._class_name(found["clean_class"]),
            "predicted_name": self._class_name(found["predicted"]),
            "clean_confidence": f"{found['clean_confidence']:.4f}" if readable else "",
            "confidence": f"{found['confidence']:.4f}" if readable else "",
            **{cost: found[cost] for cost in ("steps", "forwards", "backwards")},
            "original": "",
        }

    def _class_name(self, index: int) -> str:
        return str(self.class_names[index]) if 0 <= index < len(self.class_names) else ""


def file_name(row: dict[str, Any]) -> str:
    """Class folders are kept, and made for numbered inputs, so that images/ is labelled data."""
    if row["id"].isdecimal():
        return f"{row['label']}/{row['id']}"
    name = str(PurePosixPath(row["id"]).with_suffix(""))
    return name.encode(errors="replace").decode()
