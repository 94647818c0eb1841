"""What every result can do: become a table, a plot, a page or a run folder."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yoao.core.errors import InputError
from yoao.core.records import OBJECT_COUNTS, Box, Record
from yoao.report import pages
from yoao.report.summary import summarize
from yoao.store.finished import Run, StoredFiles
from yoao.store.results import columns_of
from yoao.store.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PRECISIONS = "map_clean", "map_attacked", "map50_clean", "map50_attacked"
CLASS_COLUMNS = "label", "label_name", "clean_class", "predicted", "clean_confidence", "confidence"
DTYPES = {int: "Int64", float: "float64", bool: "boolean"}  # which all can be missing


@dataclass(frozen=True, repr=False, eq=False)
class View:
    _run: Run = field(kw_only=True, repr=False, compare=False)

    @property
    def metrics(self) -> dict[str, float | None]:
        """The task's own figures of the whole run, under attack. A classifier has none."""
        return dict(self._run.summary.get("metrics", {}))

    @property
    def clean_metrics(self) -> dict[str, float | None]:
        """As `metrics`, at the inputs themselves."""
        return dict(self._run.summary.get("clean_metrics", {}))

    def to_pandas(self) -> Any:
        """A DataFrame with a row per input, and the columns of results.csv. It needs pandas."""
        records = list(self._run.records)
        columns = columns_of(type(records[0])) if records else columns_of(Record)
        # Only a folder has files to name.
        hidden: tuple[str, ...] = (
            () if isinstance(self._run.images, StoredFiles) else ("image", "original")
        )
        if "task" in self._run.manifest.get("settings", {}):
            hidden += CLASS_COLUMNS
        shown = {n: kind for n, (kind, _) in columns.items() if n not in hidden}
        cells = {n: [getattr(r, n) for r in records] for n in shown}
        for name in records[0].figures if records else ():
            cells[name], shown[name] = [r.figures[name] for r in records], float
        return data_frame(cells).astype({n: DTYPES[k] for n, k in shown.items() if k in DTYPES})

    def plot(self) -> "Figure":
        """A matplotlib figure. A notebook shows it, and `.savefig("figure.png")` keeps it."""
        return pages.plot(self._run)

    def _repr_html_(self) -> str:
        return pages.page(self._run, inline=True)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a run folder with its report, which `load_run` opens again. Returns its path.

        Raises:
            InputError: The folder holds a run already and `overwrite` is not set, or it has files
                of yours that would be overwritten.
        """
        run, folder = self._run, RunFolder(Path(path).expanduser())
        if not run.summary["count"]:
            raise InputError("This result has no inputs, so there is nothing to save.")
        folder.check_usable(())
        if isinstance(run.images, StoredFiles) and run.images.lies_in(folder.path):
            raise InputError(f"This result is read from {folder.path}; save it to another folder.")
        with folder.locked():
            if folder.is_run() and not overwrite:
                raise InputError(
                    f"{folder.path} holds a run already; name a new folder, or pass overwrite=True."
                )
            folder.open(
                run.manifest | {"identity": run.manifest.get("identity", {"data": None})}, overwrite
            )
            run.write(folder)
            pages.write_report(folder)
        return folder.path


def data_frame(content: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Any:
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("to_pandas needs pandas; run pip install pandas.") from error
    return pandas.DataFrame(content)


def part_of(run: Run, places: Sequence[int]) -> Run:
    """A run of just these inputs, whose records are in memory. Its time is their share."""
    assert isinstance(run.records, Sequence)
    whole, records = run.summary, [run.records[place] for place in places]
    labelled, seconds = whole["clean_accuracy"] is not None, whole["seconds_per_image"]
    summary = summarize(records, labelled, seconds * len(records)) | carried(
        whole, "notes", "columns"
    )
    # It must not pass for the whole run, to be resumed or to be compared with another.
    identity = run.manifest.get("identity", {})
    choice = hashlib.sha256(repr([identity.get("choice"), *places]).encode()).hexdigest()
    manifest = run.manifest | {"identity": identity | {"choice": choice}}
    if len(records) != whole["count"]:
        manifest["data"] = f"{len(records)} chosen from {manifest['data']}"
    if "no_objects" in whole:  # The precisions would need the annotations.
        summary |= dict.fromkeys(PRECISIONS)
        summary |= {name: sum(getattr(r, name) or 0 for r in records) for name in OBJECT_COUNTS}
        summary["no_objects"] = sum(record.status == "no_objects" for record in records)
    boxes = BoxesOf(run.boxes, {record.id for record in records})
    return Run(manifest, summary, records, run.images, boxes, exhibits=run.exhibits)


def carried(summary: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: summary[name] for name in names if name in summary}


@dataclass(frozen=True)
class BoxesOf:
    """Sifted only when they are shown, so that indexing does not go through all of a run's."""

    boxes: Iterable[Box]
    ids: set[str]

    def __iter__(self) -> Iterator[Box]:
        return (box for box in self.boxes if box.id in self.ids)


def as_attack(run: Run) -> Run:
    """An evaluation's examples, seen as those of one attack."""
    run = run.found or run
    manifest = run.manifest | {"command": "attack"}
    summary = summarize(
        run.records, run.summary["clean_accuracy"] is not None, run.summary["seconds"]
    )
    summary |= carried(run.summary, "notes", "columns", "metrics", "clean_metrics")
    return replace(run, manifest=manifest, summary=summary, folder=None)
