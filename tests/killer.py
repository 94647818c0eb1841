"""python killer.py KILLS ARGUMENTS: kills a command at random moments, and starts it again.

It writes the folders `whole` and `killed-N`. Forks spare each start the imports.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

import yoao.cli.commands  # noqa: F401
from yoao.cli.app import main


def run(arguments, out, seconds=None):
    """Whether it was killed before it finished."""
    if not (child := os.fork()):
        sys.argv = ["yoao", *arguments, "--out", out]
        main()
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, random.choice([signal.SIGKILL] * 3 + [signal.SIGINT]))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL, -signal.SIGINT, 130), status
    return status != 0


def stored(out):
    return {path.name: path.stat().st_mtime_ns for path in Path(out).glob("pools/*.json")}


torch.set_num_threads(1)
random.seed(0)
left, arguments, start = int(sys.argv[1]), sys.argv[2:], time.perf_counter()
run(arguments, "whole")
seconds, number = time.perf_counter() - start, 0
while left:
    out, number = f"killed-{number}", number + 1
    for _ in range(min(left, 5)):
        before = stored(out)
        left -= run(arguments, out, random.uniform(0, 0.5 * seconds))
        assert Path(out, "summary.json").exists() or stored(out).items() >= before.items()
    run(arguments, out)
