"""Whatever it is given, the command ends soon: with 0, 1 below a floor, or 2 and one sentence.

YOAO_SEEDS=1000:5000 tries other seeds, and more of them.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import hostile
from yoao.cli.app import main

SEEDS = range(*map(int, os.environ.get("YOAO_SEEDS", "0:150").split(":")))
SECONDS = 60  # A job here takes a fraction of one.
PROGRESS = re.compile(r"^Epoch \d|\d+/\d+ +\S+:\S\S:\S\S$")
JOBS = [*["attack", "evaluate", "compare", "detect", "train", "universal"] * 8, "reproduce", "demo"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("files"))
        hostile.write_files()
    return folder


@pytest.fixture
def run(files, tmp_path, monkeypatch, capsys):
    """In a copy of the files, with no connection and nothing downloaded before."""

    def refuse(*_, **__):
        raise OSError("There is no connection.")

    def give_up(*_):
        pytest.fail(f"The command still runs after {SECONDS} seconds.")

    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))

    def run(words):
        monkeypatch.setattr(sys, "argv", ["yoao", *words])
        signal.alarm(SECONDS)
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    before = signal.signal(signal.SIGALRM, give_up)
    yield run
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_command_line_on_any_files(run, seed):
    generator, lines = hostile.Generator(seed), []
    first = generator.choice(JOBS)
    for name in first, generator.choice([first, "report", "again"]):
        if name in ("report", "again") and Path("run").is_dir() and generator.random() < 0.6:
            generator.spoil(Path("run"))
        lines.append(words := lines[0] if name == "again" else generator.command_line(name))
        status, out, err = run(words)
        story = f"{[[word[:60] for word in line] for line in lines]}\n{err}"
        assert status in (0, 2) or (status == 1 and "--fail-under" in "".join(words)), story
        assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|Traceback", out + err), story
        if status == 2:
            told = [line for line in err.splitlines() if not PROGRESS.search(line)]
            assert len(told) == 1 and re.fullmatch(r"yoao: .+\.", told[0]), story


@pytest.mark.parametrize(
    "change",
    [f"--model={model}" for model in hostile.SOUND_MODELS]
    + [f"--data={data}" for data in hostile.DATA],
)
def test_the_sound_inputs_are_taken(run, change):
    """Or the test above would see nothing but refusals."""
    assert run(["attack", "--model=net.py:any_size", "--data=set.npz", "--out=run", change])[0] == 0


CRASHING = """import sys, toys
def build():
    model, passes = toys.linear(), []
    def answer(x):
        passes.append(x)
        if len(passes) > 6:
            {}
        return model(x)
    return answer
"""


@pytest.mark.parametrize("fault", ["raise KeyError('\\x1b[31m')", "raise EOFError", "sys.exit(1)"])
def test_a_crash_is_not_taken_for_a_figure_below_the_floor(run, fault):
    Path("crashing.py").write_text(CRASHING.format(fault))
    words = "evaluate --model crashing.py:build --data set.npz --eps 1/255 --fail-under 0 --out run"
    status, _, err = run(words.split())
    assert status == 3 and 'crashing.py", line 7' in err and "\x1b" not in err


def test_memory_that_runs_out_gets_one_sentence(run):
    Path("greedy.py").write_text(CRASHING.format("x.new_empty(2**50)").replace("> 6", "> 0"))
    status, _, err = run(["attack", "--model=greedy.py:build", "--data=set.npz", "--out=run"])
    assert status == 2 and re.fullmatch(r"yoao: .*[Mm]emory.*\n", err)


def test_a_reader_that_leaves_early_does_not_change_the_status(files, tmp_path):
    words = "attack", "--model=net.py:named", "--data=set.npz", "--out"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-B", "-m", "yoao", *words, tmp_path / "run"],
        cwd=files, env=environment, stdout=subprocess.PIPE,
    ) as process:  # fmt: skip
        process.stdout.close()
    assert process.returncode == 0
