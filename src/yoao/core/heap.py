"""Keeps freed memory in the process while an attack runs on a CPU."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if LIBC:
    LIBC.malloc.restype, LIBC.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    LIBC.free.argtypes = [ctypes.c_void_p]
    LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
BLOCK = 30 << 20  # glibc takes a block from its heap up to 32 MB, once it has seen one freed.
BLOCKS, WARM_BLOCKS = 32, 2  # glibc itself keeps up to 64 MB.
MADV_HUGEPAGE = 14


@cache
def raise_thresholds() -> None:
    """As any program does that frees a large block."""
    if LIBC:
        LIBC.free(LIBC.malloc(BLOCK + (3 << 19)))


@contextmanager
def reusing_freed_memory(much: bool = True) -> Iterator[None]:
    """glibc returns each pass's activations to the system, and the next pass faults them in again.

    That can double the time of a forward pass. But it returns only the top of its heap, so a block
    that is held above a free gigabyte keeps that for reuse. Untouched pages cost nothing, and none
    of malloc's settings is changed. A job without `much` work is served by glibc's own 64 MB.
    """
    raise_thresholds()
    if not (LIBC and much):
        yield
        return
    *room, lid = sorted(LIBC.malloc(BLOCK) or 0 for _ in range(BLOCKS + 1))
    for block in room:
        LIBC.madvise(block & -mmap.PAGESIZE, BLOCK + mmap.PAGESIZE, MADV_HUGEPAGE)
        LIBC.free(block)
    try:
        yield
    finally:
        # These stay for the next call.
        for block in lid, *[LIBC.malloc(BLOCK) for _ in range(WARM_BLOCKS)]:
            LIBC.free(block)
