"""What a folder of images holds: splits, class folders, or a table of labels beside them."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from yoao.core.errors import InputError
from yoao.data.encoded import Request
from yoao.data.folders import (
    class_folders,
    entries,
    from_folders,
    labels_of_examples,
    top_folder,
    unlabelled,
)
from yoao.data.imageset import ImageSet
from yoao.data.outputs import outputs_in
from yoao.data.paths import loose, stem
from yoao.data.splits import TRAIN, WHOLE, Splits, by_folder, by_path, chosen, kind_of
from yoao.data.tables import (
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Columns,
    Entry,
    NoTableError,
    listed,
    read_entries,
    read_text,
    rows_by_split,
    table_splits,
)

LABEL_FILES = r"label|truth|metadata"
OTHER_FORMS = *WORKBOOK_SUFFIXES, ".json", ".jsonl", ".npy"


def folder_splits(
    root: Path, ids: Sequence[str], columns: Columns, others: Collection[str] = ()
) -> Splits:
    """`ids` are the images below `root`, and `others` the classes of any splits beside it."""
    if not ids and outputs_in(root):
        raise InputError(f"{root} is a run's folder; name its examples, {root / 'images'}.")
    if not ids:
        raise InputError(f"There are no images in {root}; name a folder of PNG or JPEG files.")
    if labels_of_examples(root, ids):
        return {WHOLE: partial(from_folders, root, ids, others, columns.label_offset)}
    tables, groups, tops = (
        own_tables(root, ids, columns),
        by_folder(ids, 0),
        {*map(top_folder, ids)},
    )
    if len(tops) == 1 and kind_of(top := tops.pop()):
        groups = {top: list(ids)}
    if groups and WHOLE not in tables:
        parts = {name: entered(root, group) for name, group in groups.items()}
        covered, folders = set(map(kind_of, tables)), split_folders(parts, columns)
        return {name: folders[name] for name in folders if kind_of(name) not in covered} | {
            **tables
        }
    if tables:
        return tables
    if columns.image or columns.label:
        raise InputError(f"{root} is not a table, so it has no columns; name one as --labels.")
    groups = by_path(ids)
    if WHOLE not in groups and len({*map(top_folder, ids)}) == 1:  # as in images/train/1.png
        return folder_splits(*entered(root, ids), columns)
    return {
        name: partial(from_folders, root, group, others, columns.label_offset)
        for name, group in groups.items()
    }


def entered(root: Path, ids: Sequence[str]) -> tuple[Path, list[str]]:
    """The one folder that holds all `ids`, and those from there. An archive may double it."""
    name = top_folder(ids[0])
    root, ids = root / name, [path.partition("/")[2] for path in ids]
    return entered(root, ids) if set(map(top_folder, ids)) == {name} else (root, list(ids))


def split_folders(parts: dict[str, tuple[Path, list[str]]], columns: Columns) -> Splits:
    found = {name: set(map(top_folder, ids)) for name, (_, ids) in parts.items()}
    learned = {c for name in parts if kind_of(name) == TRAIN for c in found[name]}
    # A lone folder that is no class, such as test/unknown, holds images without labels.
    classless = {n for n, tops in found.items() if len(tops) == 1 and not tops & (learned - {""})}
    classes = {c for name in parts.keys() - classless for c in class_folders(*parts[name])}

    def read(name: str, request: Request) -> ImageSet:
        root, ids = parts[name]
        if name in classless and not own_tables(root, ids, columns):
            return unlabelled(root, ids, request)
        return chosen(
            root, folder_splits(root, ids, columns, classes), replace(request, split=None)
        )

    return {name: partial(read, name) for name in parts}


def own_tables(root: Path, ids: Sequence[str], columns: Columns) -> Splits:
    """The labels in the tables of `root`, unless its class folders tell as much."""
    # A sample submission's labels are made up.
    files = [
        file
        for file in entries(root)
        if file.suffix.lower() in (*TABLE_SUFFIXES, *OTHER_FORMS)
        and "submission" not in file.name.lower()
        and file.is_file()
    ]
    if not files:
        return {}
    stems = {loose(stem(name.rpartition("/")[2])) for name in ids}
    # Text files named as the images are captions or boxes.
    files = [f for f in files if f.suffix.lower() != ".txt" or loose(f.stem) not in stems]
    verdicts = {file: holds_labels(file, stems, columns) for file in files}
    tables = [file for file in files if verdicts[file]]
    classes = {top_folder("/".join(p for p in name.split("/") if not kind_of(p))) for name in ids}
    if len(classes - {""}) > 1 and not (columns.image or columns.label):
        tables = tell_more(tables, root, ids, columns)
    elif not tables:
        tables = [file for file in files if verdicts[file] is None]
    if not tables:
        return {}
    kinds = {kind_of(table.stem) for table in tables}
    if len(tables) > 1 and (None in kinds or len(kinds) < len(tables)):
        raise InputError(
            f"{root} has several tables that could hold its labels "
            f"({', '.join(table.name for table in tables)}); name one, or none, as --labels."
        )
    try:
        if (suffix := tables[0].suffix.lower()) in OTHER_FORMS:
            raise InputError(
                f"{tables[0]} may hold the labels, but is a {suffix} file; save it as CSV."
            )
        return table_splits(tables, root, columns, stated=True)
    except InputError as error:
        raise InputError(f"{str(error)[:-1]}, or go without with --labels none.") from error


def holds_labels(file: Path, stems: set[str], columns: Columns) -> bool | None:
    """None if it seems to be about the images, but has no columns of known names."""
    named, suffix = bool(re.search(LABEL_FILES, file.stem.lower())), file.suffix.lower()
    if suffix in OTHER_FORMS:
        return None if file.stem.lower().startswith("label") else False
    try:
        text = read_text(file)
    except InputError:
        return None if named else False
    try:
        next(read_entries(file, columns), None)
    except NoTableError:
        cells = {loose(cell.strip()) for cell in re.split(r'[,;\t|"/\\\n]', text)}
        mentioned = len(stems & (cells | {loose(stem(cell)) for cell in cells if "." in cell}))
        about = 2 * mentioned >= min(len(stems), text.count("\n") + 1)
        if suffix == ".txt":  # more often a list of classes, or a note
            return None if about and named else False
        if named:
            return True
        return None if about or columns.image or columns.label else False
    except InputError:  # Reading it as the labels reports the fault.
        return True
    return True


def tell_more(
    tables: Sequence[Path], root: Path, ids: Sequence[str], columns: Columns
) -> list[Path]:
    """Those that split the data, or show that the folders are not the classes."""
    usable = {}
    for table in tables:
        with suppress(InputError):
            usable[table] = listed(table, root, columns)

    def tells_more(table: Path, rows: dict[str, Entry]) -> bool:
        pairs = {(name.rpartition("/")[0], entry.label) for name, entry in rows.items()}
        mixed = len(pairs) > len(dict(pairs))
        return mixed or (unsplit and len(rows_by_split(table, rows)) > 1)

    unsplit = WHOLE in by_path(ids)
    telling = [table for table, rows in usable.items() if tells_more(table, rows)]
    split = [table for table in usable if kind_of(table.stem)]
    return split if len(split) > 1 and (unsplit or telling) else telling
