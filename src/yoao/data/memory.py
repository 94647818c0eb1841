"""How large a photo can be attacked at its own size in the memory that there is."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from yoao.core.errors import InputError
from yoao.data.depth import UNREADABLE, Source, opened

MOST_PIXELS = 64_000_000
# Measured, with some room: docs/data.md has the figures.
BYTES_PER_PIXEL, BYTES_BESIDES = 230, 1_000_000_000
# These hold a gradient for each rival class, or more copies of the photo.
BYTES_BY_METHOD = {
    "apgd": 330, "pifgsmpp": 330, "deepfool": 420, "superdeepfool": 420, "sparsefool": 420,
    "yoao": 560,
}  # fmt: skip
CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def memory() -> int:
    """The machine's bytes, or its container's, or as many as the process is allowed."""
    if sys.platform == "win32":  # where the page file grows
        return sys.maxsize
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is none, or it says "max".
            limits.append(int(Path(file).read_text()))
    return min(limit for limit in limits if limit > 0)


def check_sizes(photos: Iterable[tuple[str, Source]], method: str | None) -> None:
    """From the headers, so that a run does not end at its last photo."""
    there, each = memory(), BYTES_BY_METHOD.get(method or "", BYTES_PER_PIXEL)
    for name, source in photos:
        try:
            with opened(source) as file:
                pixels = file.width * file.height
        except UNREADABLE:  # Reading it as an input reports the cause.
            continue
        if pixels > MOST_PIXELS:
            raise InputError(
                f"{name} has over {MOST_PIXELS:,} pixels, the limit for an attack at full size; "
                "shrink it first."
            )
        if (needed := BYTES_BESIDES + each * pixels) > there:
            fitting = max(there - BYTES_BESIDES, 0) // each
            raise InputError(
                f"{name} needs {needed / 1e9:.1f} GB for an attack at full size, and there are "
                f"{there / 1e9:.1f}; shrink it to {fitting:,} pixels, or use more memory."
            )
