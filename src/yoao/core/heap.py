"""Keeps freed memory in the process while an attack runs on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
MALLOPT = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def reusing_freed_memory(large_blocks: bool = True) -> Iterator[None]:
    """glibc returns each pass's activations to the system, and the next pass faults them in again.

    That can double the time of a forward pass. Afterwards the limits stand where glibc's own
    adjustment takes them in any program that frees large blocks.
    """
    if (mallopt := MALLOPT) is None:
        yield
        return
    # Without `large_blocks`, those over 32 MB still go back: a photo's would fragment the heap.
    mallopt(*((M_MMAP_MAX, 0) if large_blocks else (M_MMAP_THRESHOLD, 32 << 20)))
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        mallopt(M_MMAP_MAX, 65536)
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 64 << 20)
