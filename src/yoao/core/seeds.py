"""Random numbers that can be repeated, and that leave the caller's alone."""

import math
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

ROW_STRIDE = 61  # a prime, so that no row's draws are another's moved by whole lines or channels


def derived_seed(*parts: object) -> int:
    """A seed for one piece of a run, so that pieces can be taken in any order."""
    return zlib.crc32(repr(parts).encode())


def draws_by_row(
    draw: Callable[[int], Tensor], rows: Tensor, count: int, shape: Sequence[int]
) -> Tensor:
    """For some of `count` rows. The draws are the same on any device, whichever rows are left.

    Rows are attacked apart, so they can take overlapping windows of one short sequence.
    """
    size = math.prod(shape)
    stride = max(min(size, ROW_STRIDE), 1)
    sequence = draw(size + stride * (count - 1)).to(rows.device)
    return sequence.unfold(0, size, stride)[rows].view(len(rows), *shape)


def reseed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    # Models and transforms draw from these too.
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def own_random_numbers(seed: int, device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            reseed(int(seed), device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def random_state(device: torch.device) -> tuple[object, ...]:
    """Changes whenever a global generator is drawn from. Its first part is torch's."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    legacy: Any = np.random.get_state()
    return torch.cat(states).numpy().tobytes(), random.getstate(), legacy[1].tobytes(), legacy[2:]
