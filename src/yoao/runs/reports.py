"""Pages from run folders alone."""

import os
from collections.abc import Sequence
from pathlib import Path

from yoao.core.errors import InputError
from yoao.report.pages import write_report
from yoao.report.ranking import write_ranking
from yoao.runs.load import finished_folder


def rebuild_reports(
    paths: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None
) -> tuple[Path, list[str]]:
    """Gives the run's page, or for several runs their comparison with what it found."""
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("Name one or more run folders, each by its path.")
    folders = [finished_folder(path) for path in paths]
    if out and (len(folders) == 1 or Path(out).suffix != ".html"):
        raise InputError("--out names the .html file for a comparison of several run folders.")
    for folder in folders:
        with folder.showing():
            write_report(folder)
    if len(folders) == 1:
        return folders[0].path / "report.html", []
    page = Path(out or folders[0].path / "comparison.html").expanduser()
    return page, write_ranking(folders, page)
