"""Threads that decode and save beside an attack."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier

import torch


@contextmanager
def background(count: int = 1) -> Iterator[ThreadPoolExecutor]:
    """Threads whose torch operations are serial.

    A parallel one would give its thread an OpenMP team. Once threads outnumber cores, those of the
    attack's own team stop spinning between operations, and every pass is slower.
    """
    ours, all_started = torch.get_num_threads(), Barrier(count)

    def go_serial(_: int) -> None:
        torch.get_num_threads()  # A thread's first call would undo the next line.
        torch.set_num_threads(1)
        all_started.wait()

    with ThreadPoolExecutor(count) as threads:
        if ours > 1:
            list(threads.map(go_serial, range(count)))
            torch.set_num_threads(ours)  # It is also the default for any later thread.
        yield threads
