"""python stopwatch.py ARGUMENTS: runs a command, and leaves its parts' seconds in `times.json`."""

import atexit
import functools
import json
import resource
import threading
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

PARTS = {
    "yoao.core.network:Network._run": "passes",
    "yoao.core.oracle:input_gradient": "passes",
    "yoao.attacks.runner:Runner.run": "run",
    "yoao.data.imageset:ImageSet.read": "decoding",
    "yoao.runs.chunks:ChunkRun._store": "writing",
    "yoao.runs.chunks:ChunkRun._assemble": "report",
    "yoao.report.pages:page": "report",
}
seconds, running = Counter(), threading.Event()


def watch(place, part):
    module, _, name = place.partition(":")
    owner, _, name = name.rpartition(".")
    owner = getattr(import_module(module), owner) if owner else import_module(module)
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*arguments, **options):
        start = time.perf_counter()
        if part == "run":
            running.set()
        try:
            return function(*arguments, **options)
        finally:
            if part != "passes" or running.is_set():  # Those that identify the model are start-up.
                seconds[part] += time.perf_counter() - start

    setattr(owner, name, watched)


def save():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    Path("times.json").write_text(json.dumps({**seconds, "peak": peak}))


if __name__ == "__main__":
    from yoao.cli.app import main

    for place, part in PARTS.items():
        watch(place, part)
    atexit.register(save)
    main()
