"""Runs a command, here or in --workers processes, and gives its exit status."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from yoao.core.errors import InputError, brief, inert

STOPPED = "Stopped. The same command goes on from what is stored."
CRASHED = 3  # the exit status; Python's own, 1, means "below the floor" here
MOST_WORKERS = 256  # more than any one machine has GPUs, or a use for
Run = Callable[[Any], int | None]


def print_report(text: str) -> None:
    """Of a crash, whose message may quote a file's name."""
    print(*map(inert, text.splitlines()), sep="\n", file=sys.stderr)


def attempt(run: Run, options: Any) -> tuple[int, str]:
    """The exit status, and what is wrong with the input."""
    try:
        return run(options) or 0, ""
    except InputError as error:
        return 2, str(error)
    except KeyboardInterrupt:
        return 130, STOPPED
    except OSError as error:
        return 2, f"{error}; check the path, its permissions and the free space, and run it again."
    except (MemoryError, RuntimeError) as error:
        from yoao.core.network import out_of_memory

        if not out_of_memory(error):
            raise
        return 2, f"Memory ran out ({brief(error)}); use smaller images or a smaller batch."


def launch(run: Run, options: Any) -> tuple[int, str]:
    workers = getattr(options, "workers", 1)
    if not 1 <= workers <= MOST_WORKERS:
        return 2, f"--workers must be from 1 to {MOST_WORKERS}, not {workers}."
    if workers == 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        return attempt(run, options)

    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from yoao.runs.workers import RESTARTS, in_workers

    try:  # Bad input is an answer, not a crash, so that the workers are not started again.
        return max(in_workers(partial(attempt, run, options), workers))
    except SignalException as stop:
        return 128 + stop.sigval, STOPPED
    except ChildFailedError as error:
        print_report(str(error))
        return CRASHED, f"Workers died {RESTARTS + 1} times; run the command again to go on."
