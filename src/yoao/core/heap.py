"""Keeps freed memory in the process while an attack runs on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if LIBC:
    LIBC.malloc.restype, LIBC.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    LIBC.free.argtypes = [ctypes.c_void_p]
BLOCK = 31 << 20  # glibc takes a block from its heap up to 32 MB, once it has seen one freed.
BLOCKS = 32


@contextmanager
def reusing_freed_memory(worthwhile: bool = True) -> Iterator[None]:
    """glibc returns each pass's activations to the system, and the next pass faults them in again.

    That can double the time of a forward pass. But it returns only the top of its heap, so a block
    that is held above a free gigabyte keeps that for reuse. Untouched pages cost nothing, and none
    of malloc's settings is changed.
    """
    if not (LIBC and worthwhile):
        yield
        return
    LIBC.free(LIBC.malloc(BLOCK + (1 << 16)))
    *room, lid = sorted(LIBC.malloc(BLOCK) or 0 for _ in range(BLOCKS + 1))
    for block in room:
        LIBC.free(block)
    try:
        yield
    finally:
        LIBC.free(lid)
