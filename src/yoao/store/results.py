"""Results as rows of results.csv, and as image files."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from torch import Tensor

from yoao.core.result import Result
from yoao.data.imageset import ImageSet
from yoao.store.images import save_image
from yoao.store.run_folder import RunFolder


def rows_of(
    result: Result,
    inputs: Tensor,
    ids: Sequence[str],
    class_names: Sequence[str],
    labelled: bool,
    columns: Mapping[str, Sequence[Any]],
) -> Iterator[dict[str, str]]:
    def class_name(index: int) -> str:
        return class_names[index] if 0 <= index < len(class_names) else ""

    fields = {
        name: values if isinstance(values, list) else values.tolist()
        for name, values in vars(result).items()
        if name != "adversarial" and isinstance(values, list | Tensor)
    }
    fields["l2"] = (result.adversarial - inputs).flatten(1).norm(dim=1).tolist()
    for place, name in enumerate(ids):
        found = {field: values[place] for field, values in fields.items()}
        readable = found["clean_class"] >= 0
        row = {
            "id": name,
            "label": found["label"] if labelled or readable else "",
            "clean_class": found["clean_class"] if readable else "",
            "predicted": found["predicted"] if readable else "",
            "status": found["status"],
            "distance": f"{found['distance']:.7g}",
            "image": "",
            "l2": f"{found['l2']:.7g}" if found["success"] else "",
            "clean_name": class_name(found["clean_class"]),
            "predicted_name": class_name(found["predicted"]),
            "clean_confidence": f"{found['clean_confidence']:.4f}" if readable else "",
            "confidence": f"{found['confidence']:.4f}" if readable else "",
            **{cost: found[cost] for cost in ("steps", "forwards", "backwards")},
            "original": "",
            "label_name": class_name(found["label"]) if labelled or readable else "",
            **{column: values[place] for column, values in columns.items()},
        }
        yield {column: str(cell) for column, cell in row.items()}


class ImageWriter:
    """Saves each input's images under a name that depends on the data alone, not on the order."""

    def __init__(self, folder: RunFolder, data: ImageSet) -> None:
        self.folder, self.data = folder, data
        self._renamed: dict[int, str] = {}
        taken: Counter[str] = Counter()
        for place, first in enumerate(map(stem, data.ids)):
            name = first
            # Some file systems ignore case.
            while taken[name.casefold()]:
                taken[first.casefold()] += 1
                name = self._renamed[place] = f"{first}-{taken[first.casefold()]}"
            taken[name.casefold()] += 1

    def save(self, kind: str, place: int, row: Mapping[str, str], image: Tensor, png: bool) -> str:
        name = self._renamed.get(place) or stem(row["id"])
        if row["id"].isdecimal():  # Numbered inputs get class folders.
            name = f"{row['label']}/{name}"
        bounds, levels = self.data.bounds, self.data.levels
        return save_image(self.folder.path, f"{kind}/{name}", image, bounds, png, levels)


def stem(name: str) -> str:
    """Without its suffix, and without any part that would lead out of the folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    *folders, file = (part.replace(":", "") for part in (*path.parent.parts, path.stem))
    parts = [*(part for part in folders if part.strip("./")), file if file.strip(".") else "_"]
    return "/".join(parts).encode(errors="replace").decode()
