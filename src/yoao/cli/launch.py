"""Runs a command: here, or with --workers in several processes under torchrun's own agent."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from yoao.core.errors import InputError, brief, inert

STOPPED = "Stopped. The same command goes on from what is stored."
RESTARTS = 3
CRASHED = 3  # the exit status; Python's own, 1, means "below the floor" here
MOST_WORKERS = 256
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
        from yoao.core.classifier import out_of_memory

        if not out_of_memory(error):
            raise
        return 2, f"Memory ran out ({brief(error)}); use smaller images or a smaller batch."


def launch(run: Run, options: Any) -> tuple[int, str]:
    workers = getattr(options, "workers", 1)
    if not 1 <= workers <= MOST_WORKERS:
        return 2, f"--workers must be from 1 to {MOST_WORKERS}, not {workers}."
    if workers == 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        return attempt(run, options)

    import torch
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    config = LaunchConfig(
        min_nodes=1, max_nodes=1, nproc_per_node=workers, run_id=f"yoao-{os.getpid()}",
        rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1",
        max_restarts=RESTARTS,
        # A fork keeps the imports, which take seconds.
        start_method="fork" if sys.platform == "linux" else "spawn",
    )  # fmt: skip
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        config.signals_to_handle = "SIGTERM,SIGINT,SIGQUIT"
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    threads = max(torch.get_num_threads() // workers, 1)
    try:
        outcomes = elastic_launch(config, work)(run, options, threads)
    except SignalException as stop:
        return 128 + stop.sigval, STOPPED
    except ChildFailedError as error:
        print_report(str(error))
        return CRASHED, f"Workers died {RESTARTS + 1} times; run the command again to go on."
    return max(outcomes.values())


def work(run: Run, options: Any, threads: int) -> tuple[int, str]:
    """Bad input is an answer, not a crash, so that the agent does not start the workers again."""
    import torch

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A fork has the agent's handler.
    torch.set_num_threads(threads)
    return attempt(run, options)
