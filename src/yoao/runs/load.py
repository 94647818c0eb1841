"""Opens a run folder as the result of the call that wrote it."""

import os
from pathlib import Path
from typing import Any

from yoao.core.errors import InputError
from yoao.runs.examples import ReadInputs
from yoao.runs.results import result_of
from yoao.store.finished import Run
from yoao.store.run_folder import RunFolder


def load_run(path: str | os.PathLike[str], *, inputs: ReadInputs | None = None) -> Any:
    """Open the folder of a finished run, without its model or its data.

    It gives what the run's call returns: a `Result`, `Evaluation`, `Detection`, `Comparison`,
    `Training` or `Universal`. Examples are read when they are indexed, so they need not fit in
    memory. A folder has none for the inputs that were not fooled, and those read as NaN.

    Args:
        path: A folder from the command, from `out=` or from `save`.
        inputs: A function from a list of places to those clean inputs, to read in place of NaN.

    Raises:
        InputError: The folder holds no run, or an unfinished or damaged one.

    Example:
        >>> result = yoao.load_run("runs/a")
        >>> result.success_rate, result[result.success].adversarial[:8]
    """
    folder = finished_folder(path)
    with folder.showing():
        try:
            return result_of(Run.read(folder), inputs=inputs)
        except FileNotFoundError as error:
            raise InputError(f"{error.filename} is missing; copy the whole run folder.") from error


def finished_folder(path: str | os.PathLike[str]) -> RunFolder:
    folder = RunFolder(Path(path).expanduser())
    if folder.has_finished_replacement:
        with folder.locked():
            pass
    if not folder.is_run():
        raise InputError(f"{folder.path} is not a run folder; name one that has a run.json.")
    if not folder.finished:
        raise InputError(f"The run in {folder.path} is not finished; run its command again.")
    folder.found_finished = True
    return folder
