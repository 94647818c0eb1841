"""Several processes on one machine, under torchrun's own agent."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

RESTARTS = 3  # enough for a preemption or two, and few enough that a real fault soon shows
T = TypeVar("T")


def in_workers(work: Callable[[], T], count: int) -> list[T]:
    """Each worker's answer. If one dies, all start again."""
    config = LaunchConfig(
        min_nodes=1, max_nodes=1, nproc_per_node=count, run_id=f"yoao-{os.getpid()}",
        rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1",
        max_restarts=RESTARTS,
        start_method=start_method(),
    )  # fmt: skip
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        config.signals_to_handle = "SIGTERM,SIGINT,SIGQUIT"
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    threads = max(torch.get_num_threads() // count, 1)
    return list(elastic_launch(config, as_worker)(work, threads).values())


def start_method() -> str:
    """A fork keeps the imports, which take seconds, but CUDA cannot start in one."""
    return "fork" if sys.platform == "linux" and not torch.cuda.device_count() else "spawn"


def as_worker(work: Callable[[], T], threads: int) -> T:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A fork has the agent's handler.
    torch.set_num_threads(threads)
    return work()
