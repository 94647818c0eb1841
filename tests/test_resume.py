"""Runs that are stopped, changed, started twice, or shared among workers."""

import errno
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import toys
from runs import results, rows, summary
from yoao.store.run_folder import RunFolder

TESTS = Path(__file__).parent
RANDOM = {
    "attack": ["--method", "pgd", "--eps", "1/255"],
    "evaluate": ["--eps", "0.5/255", "--effort", "0.02"],
    "compare": ["--methods", "once,pgd", "--norm", "linf", "--eps", "1/255"],
}
# The second worker dies in the middle of its work, once.
MORTAL = """import os, pathlib, toys
net, passes = toys.network(), []
def model():
    def forward(x):
        passes.append(1)
        if os.environ.get("RANK") == "1" and len(passes) == 8 and not os.path.exists("died"):
            pathlib.Path("died").touch()
            os.kill(os.getpid(), 9)
        return net(x)
    return forward
"""


@pytest.fixture
def chunks(command, monkeypatch):
    """set.npz becomes several chunks."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    x = toys.images(2200, grid=True)
    np.savez("set.npz", images=(x * 255).round().byte(), labels=toys.classes(toys.network(), x))


def arguments(name, model=toys.SPEC):
    return [name, "--model", model, "--data", "set.npz", *RANDOM[name]]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("name", "kills"), [("evaluate", 20), ("compare", 5)])
def test_kills_at_random_moments_change_nothing(chunks, name, kills):
    subprocess.run([sys.executable, TESTS / "killer.py", str(kills), *arguments(name)], check=True)
    for folder in Path().glob("killed-*"):
        assert results(folder) == results("whole")
        assert summary(folder).get("checks") == summary("whole").get("checks")
        assert (folder / "report.html").exists()


@pytest.fixture
def stopped(chunks, command, monkeypatch):
    """`run` holds two chunks of an attack, after which the disk was full."""
    save = RunFolder.store_piece

    def until_full(folder, name, content):
        if name >= 1024:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(folder, name, content)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "store_piece", until_full)
        status, printed = command(*RANDOM["attack"])
    assert status == 2 and "No space left" in printed and not Path("run/summary.json").exists()


@pytest.mark.parametrize("extra", [[], ["--overwrite"]])
def test_a_full_disk_loses_no_stored_pool(stopped, command, extra):
    first = next(Path("run/images").rglob("?.png"))
    written = first.stat().st_mtime_ns
    assert "not finished" in command("run", name="report")[1]
    assert command(*RANDOM["attack"], *extra)[0] == command(*RANDOM["attack"], out="whole")[0] == 0
    assert results("run") == results("whole") and first.stat().st_mtime_ns == written


def test_a_change_is_refused_by_name_but_a_move_is_none(stopped, command):
    Path("weights.py").write_text(
        "import toys\nmodel = toys.network()\nmodel[0].weight.data[0] += 1e-6"
    )
    Path("code.py").write_text("import toys\nmodel = toys.network()\nmodel[2] = toys.nn.Tanh()")
    arrays = dict(np.load("set.npz"))
    arrays["images"][-1, 0, 0, 0] ^= 1
    np.savez("pixel.npz", **arrays)
    before = sorted(Path("run").rglob("*"))
    for extra, paths, cause in [
        (["--seed", "1"], {}, "seed was 0 and is now 1"),
        (["--steps", "3"], {}, "steps was 10 and is now 3"),
        (["--limit", "600"], {}, "limit was None and is now 600"),
        ([], {"model": "weights.py:model"}, "the model has other weights"),
        ([], {"model": "code.py:model"}, "the model gives other answers"),
        ([], {"data": "pixel.npz"}, "the data is not the same"),
    ]:
        status, printed = command(*RANDOM["attack"], *extra, **paths)
        assert status == 2 and cause in printed
    assert sorted(Path("run").rglob("*")) == before
    shutil.copy("set.npz", "moved.npz")
    assert command(*RANDOM["attack"], "--batch-size", "900", data="moved.npz")[0] == 0
    assert [row["id"] for row in rows()] == [str(place) for place in range(2200)]


def test_two_runs_cannot_share_a_folder(command):
    with RunFolder(Path("run")).locked():
        status, printed = command("--overwrite")
    assert status == 2 and "Another run is writing" in printed
    assert command()[0] == 0


def yoao(*words):
    return subprocess.run([sys.executable, "-m", "yoao", *words], capture_output=True, text=True)


def verdicts(folder):
    return [(row["id"], row["status"], row["predicted"]) for row in rows(folder)]


@pytest.mark.parametrize("name", RANDOM)
def test_two_workers_give_the_verdicts_of_one_although_one_is_killed(chunks, command, name):
    Path("mortal.py").write_text(MORTAL)
    shared = yoao(*arguments(name, "mortal.py:model"), "--out", "shared", "--workers", "2")
    assert shared.returncode == 0 and shared.stdout.count("Report:") == 1, shared.stderr
    command(*RANDOM[name], name=name, model="mortal.py:model")
    assert Path("died").exists() and verdicts("shared") == verdicts("run")


def test_bad_input_that_one_worker_meets_ends_the_run_with_one_sentence(chunks):
    arrays = dict(np.load("set.npz"))
    arrays["labels"][-1] = 7
    np.savez("set.npz", **arrays)
    run = yoao(*arguments("attack"), "--out", "run", "--workers", "2")
    assert run.returncode == 2 and run.stderr.count("There is a label 7") == 1


def test_under_nohup_the_workers_outlive_the_terminal(chunks):
    Path("hangup.py").write_text(
        "import os, signal, toys\n"
        "def model():\n    os.kill(os.getppid(), signal.SIGHUP)\n    return toys.network()"
    )
    words = *arguments("attack", "hangup.py:model"), "--out", "run", "--workers", "2"
    assert not subprocess.run(["nohup", sys.executable, "-m", "yoao", *words]).returncode


def test_two_nodes_give_the_verdicts_of_one_although_one_is_killed(chunks, command):
    Path("mortal.py").write_text(MORTAL)
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    torchrun = [
        sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--max-restarts", "2",
        "--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--rdzv-id", "test",
        "--local-addr", "127.0.0.1", "-m", "yoao", *arguments("evaluate", "mortal.py:model"),
        "--out", "shared",
    ]  # fmt: skip
    nodes = [subprocess.Popen(torchrun) for _ in range(2)]
    try:
        assert [node.wait(timeout=200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    command(*RANDOM["evaluate"], name="evaluate", model="mortal.py:model")
    assert Path("died").exists() and verdicts("shared") == verdicts("run")
