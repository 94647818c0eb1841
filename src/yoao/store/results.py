"""Records as the rows of a table, and examples as files. Only here do they become text."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, TypeVar, get_args, get_type_hints

from torch import Tensor

from yoao.core.records import Box, EvaluationRecord, Record, SceneRecord
from yoao.store.images import save_image
from yoao.store.run_folder import RunFolder

R = TypeVar("R", bound=Record | Box)
# Seven digits are what single precision holds. A budget is kept whole, to be compared with again.
USUAL_FORMAT, FORMATS = ".7g", {"clean_confidence": ".4f", "confidence": ".4f", "budget": ""}
_COLUMNS: dict[type, dict[str, tuple[type, bool]]] = {}


def columns_of(kind: type) -> dict[str, tuple[type, bool]]:
    """Each column's type, and whether it may be None."""
    if kind not in _COLUMNS:
        hints = [pair for pair in get_type_hints(kind).items() if pair[0] != "figures"]
        _COLUMNS[kind] = {n: ((get_args(h) or [h])[0], bool(get_args(h))) for n, h in hints}
    return _COLUMNS[kind]


def as_text(record: Record | Box) -> dict[str, str]:
    def cell(name: str, kind: type) -> str:
        if (value := getattr(record, name)) is None:
            return ""
        if kind is float:
            return format(value, FORMATS.get(name, USUAL_FORMAT))
        return str(int(value) if kind is bool else value)

    cells = {name: cell(name, kind) for name, (kind, _) in columns_of(type(record)).items()}
    figures = record.figures.items() if isinstance(record, Record) else ()
    return cells | {name: "" if v is None else format(v, USUAL_FORMAT) for name, v in figures}


def parsed_as(kind: type[R], row: Mapping[str, str]) -> R:
    values: dict[str, Any] = {}
    for name, (column, optional) in columns_of(kind).items():
        read: Callable[[str], Any] = (
            {"0": False, "1": True}.__getitem__ if column is bool else column
        )
        values[name] = None if optional and not row[name] else read(row[name])
    return kind(**values)


def parsed(row: Mapping[str, str], figures: Sequence[str] = ()) -> Record:
    """`figures` are the columns of the run's task."""
    kind = EvaluationRecord if "closest" in row else SceneRecord if "objects" in row else Record
    record = parsed_as(kind, row)
    figures = [*figures, *["survival"] * ("survival" in row)]
    record.figures = {name: float(row[name]) if row[name] else None for name in figures}
    return record


def read_records(folder: RunFolder) -> Iterator[Any]:
    """Of the kind that the folder's command writes."""
    return map(parsed, folder.rows())


def write_feature_table(folder: RunFolder, manifest: Mapping[str, Any]) -> None:
    """Examples that are rows of features, in one table beside their files."""
    if len(shape := manifest.get("shape") or []) != 1:
        return
    names = manifest.get("feature_names") or [f"feature {entry}" for entry in range(shape[0])]

    def rows() -> Iterator[dict[Any, str]]:
        for row in (row for row in folder.rows() if row["image"]):
            values = folder.load_image(row["image"], (0, 1)).numpy()
            cells = (str(value).removesuffix(".0") for value in values)
            yield {"id": row["id"]} | dict(enumerate(cells))

    folder.write_table("images/examples.csv", rows(), ["id", *names])


def is_picture(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


class ImageWriter:
    """Saves each input's images under a name that depends on the data alone, not on the order."""

    def __init__(
        self, folder: RunFolder, ids: Sequence[str], bounds: tuple[float, float] | None, levels: int
    ) -> None:
        self.folder, self.bounds, self.levels = folder, bounds, levels
        self._renamed: dict[int, str] = {}
        taken: Counter[str] = Counter()
        for place, first in enumerate(map(stem, ids)):
            name = first
            # Some file systems ignore case.
            while taken[name.casefold()]:
                taken[first.casefold()] += 1
                name = self._renamed[place] = f"{first}-{taken[first.casefold()]}"
            taken[name.casefold()] += 1

    def save(self, kind: str, place: int, record: Record, image: Tensor, png: bool) -> str:
        name = self._renamed.get(place) or stem(record.id)
        if record.id.isdecimal() and record.label is not None:  # Numbered inputs get class folders.
            name = f"{record.label}/{name}"
        png = png and self.bounds is not None and is_picture(image.shape)
        bounds = self.bounds or (0, 1)
        return save_image(self.folder.path, f"{kind}/{name}", image.cpu(), bounds, png, self.levels)


def stem(name: str) -> str:
    """Without its suffix, and without any part that would lead out of the folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    *folders, file = (part.replace(":", "") for part in (*path.parent.parts, path.stem))
    parts = [*(part for part in folders if part.strip("./")), file if file.strip(".") else "_"]
    return "/".join(parts).encode(errors="replace").decode()
