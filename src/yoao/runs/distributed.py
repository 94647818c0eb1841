"""The processes that share one run. Under torchrun they meet in torch's own key-value store."""

import json
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar
from uuid import uuid4

import torch

from yoao.core.errors import InputError

T = TypeVar("T")
# The others wait in a collective while the leader measures. If it dies, torchrun stops them anyway.
LONGEST_WAIT = timedelta(days=7)


class Group:
    """A group of one. Every member of a larger one must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, compute: Callable[[], T]) -> T:
        """What the leader computes, which must fit in JSON."""
        return compute()

    def counter(self) -> Callable[[int], int]:
        """A function that adds to a total that all members share, and returns it."""
        total = 0

        def add(amount: int) -> int:
            nonlocal total
            total += amount
            return total

        return add

    def claim(self, work: Sequence[T]) -> Iterator[T]:
        """Each item goes to whichever member asks first."""
        taken = self.counter()
        return (work[place] for place in iter(lambda: min(taken(1) - 1, len(work)), len(work)))

    def meet(self) -> None:
        """Waits for all members."""

    def check(self) -> None:
        """Raises if the run has to stop."""


class Workers(Group):
    def __init__(self) -> None:
        # Some builds of torch have no distributed package.
        from torch.distributed import PrefixStore, rendezvous  # type: ignore[attr-defined]

        store, self.rank, self.size = next(rendezvous("env://"))
        self._stopped, self._calls = False, count()
        self.store = PrefixStore(self._agree_on_round(store), store)
        # When one worker dies, torchrun stops the rest. They first store the chunk in hand.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopped", True))

    def share(self, compute: Callable[[], T]) -> T:
        key = f"shared/{next(self._calls)}"
        if self.leads:
            self.store.set(key, json.dumps(compute()))
        self._wait_for(lambda: self.store.check([key]))
        return json.loads(self.store.get(key))

    def counter(self) -> Callable[[int], int]:
        key = f"counter/{next(self._calls)}"
        return lambda amount: self.store.add(key, amount)

    def meet(self) -> None:
        arrived = self.counter()
        arrived(1)
        self._wait_for(lambda: arrived(0) == self.size)

    def check(self) -> None:
        if self._stopped:
            raise SystemExit(128 + signal.SIGTERM)
        if self.store.check(["failure"]):
            raise InputError(self.store.get("failure").decode(errors="replace"))

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.check()
            time.sleep(0.01)

    def _agree_on_round(self, store: Any) -> str:
        """A prefix for this round's keys.

        The store outlives a restart, and the nodes' restart counts need not agree.
        """
        mine = uuid4().hex
        if not self.leads:
            store.set(f"yoao/hello/{self.rank}", mine)
            store.add(f"yoao/{(theirs := store.get(f'yoao/welcome/{mine}').decode())}/joined", 1)
            return f"yoao/{theirs}"
        while store.add(f"yoao/{mine}/joined", 0) < self.size - 1:
            for rank in range(1, self.size):
                store.set(f"yoao/welcome/{store.get(f'yoao/hello/{rank}').decode()}", mine)
            time.sleep(0.01)
        return f"yoao/{mine}"


def backend_for(device: torch.device | None) -> str:
    """NCCL refuses two processes on one GPU."""
    shared = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count()
    return "nccl" if device and device.type == "cuda" and not shared else "gloo"


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def joined() -> Iterator[Group]:
    """Bad input that one member meets ends the run for all."""
    if not under_torchrun():
        yield Group()
        return
    group = Workers()
    try:
        yield group
    except (InputError, OSError) as error:
        group.store.set("failure", str(error).encode(errors="replace").decode())
        raise
    group.meet()
