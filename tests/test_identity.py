"""A changed model never passes for the old one, and an unchanged one always does."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import toys
from yoao.store import answers

STORED = Path(__file__).parent / "stored"
# Its source is the same whatever KNOB is, as with a service or a compiled library.
OPAQUE = """import os, torch, toys
net = toys.network(classes=40)
own = torch.Generator()
own.seed()
def model():
    return lambda x: (lambda k: {})(float(os.environ["KNOB"]))
"""
# No input of the data is dark, so no answer shows these changes.
BRANCHING = """import functools, torch, toys
import helper
LIMIT, TABLE = 0.1, {"gain": [1.0, 2.0]}
class Net(torch.nn.Module):
    shift = 0.0
    def __init__(self, scale=1.5):
        super().__init__()
        self.net, self.scale, self.calls = toys.network(), scale, 0
        self.clip = torch.nn.Hardtanh(-7, 7)
        self.dim = functools.partial(helper.dim, by=0.25)
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        self.calls += 1
        if x.mean() < LIMIT:
            x = self.dim(x * self.scale + self.shift) * TABLE["gain"][1] - 0.125 + helper.OFFSET
            return spare(x)
        return self.net(self.clip(x))
spare = toys.network(seed=3)
def model():
    return Net()
"""


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize(
    ("forward", "before", "after"),
    [
        ("net(x + k * torch.randn_like(x))", 0.01, 0.1),
        ("net(x + k * torch.randn(x.shape, generator=own))", 0.01, 0.1),
        ("net(x + k * torch.randn(x.shape, generator=own))", 0, 0.01),
        ("net(x + 0.01 * torch.randn_like(x) + k)", 0, 0.1),
        ("net((x - k * x.amin((1, 2, 3), True).where(x.amin() > 0.1, 0)))", 0, 1),
        ("net(x) + k * (torch.arange(40) == 39)", 0, 0.1),
        ("(net(x) + 30 * (torch.arange(40) == 0) + k * torch.arange(40)).softmax(1)", 0, 0.1),
    ],
)
def test_other_answers_are_seen(command, monkeypatch, forward, before, after):
    Path("opaque.py").write_text(OPAQUE.format(forward))
    for knob, expected in (before, 0), (before, 0), (after, 2):
        monkeypatch.setenv("KNOB", str(knob))
        status, printed = command("--method", "fgsm", model="opaque.py:model")
        assert status == expected, printed
    assert "the model gives other answers" in printed


@pytest.fixture
def branching(command):
    def run(old="", new=""):
        sys.modules.pop("helper", None)
        helper = "OFFSET = 0.5\ndef dim(x, by):\n    return x - by\n"
        assert old in BRANCHING + helper
        Path("helper.py").write_text(helper.replace(old, new))
        Path("net.py").write_text(BRANCHING.replace(old, new))
        return command("--method", "fgsm", model="net.py:model")

    assert run()[0] == 0
    yield run
    del sys.modules["helper"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.125", "0.126"), ("< LIMIT", "<= LIMIT"), ("0.1, {", "0.2, {"), ("2.0]", "3.0]"),
        ("shift = 0.0", "shift = 0.1"), ("scale=1.5", "scale=2"), ("by=0.25", "by=0.5"),
        ("x - by", "x + by"), ("OFFSET = 0.5", "OFFSET = 0"), ("-7, 7", "-8, 8"),
        ("seed=3", "seed=4"),
    ],
)  # fmt: skip
def test_other_source_is_seen_where_no_answer_shows_it(branching, old, new):
    status, printed = branching(old, new)
    assert status == 2 and "the model has other" in printed


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("class Net", "# A comment\n\n\nclass Net"),
        ("def model", "UNUSED = 3\ndef another():\n    return 1\ndef model"),
        ("scale, 0", "scale, 99"),
    ],
)
def test_an_edit_that_the_model_does_not_reach_is_no_change(branching, old, new):
    assert branching(old, new)[0] == 0


def test_another_process_in_another_place_finds_the_same_model(branching):
    Path("moved").mkdir()
    for name in "net.py", "helper.py":
        shutil.move(name, "moved")
    words = "attack --model moved/net.py:model --data set.npz --method fgsm --out run"
    paths = os.pathsep.join([str(STORED.parent), *sys.path])
    subprocess.run(
        [sys.executable, "-m", "yoao", *words.split()],
        env=os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "7"}, check=True,
    )  # fmt: skip


@pytest.mark.parametrize("change", ["boxes=one['boxes'] + k", "labels=(one['labels'] + k) % 3"])
def test_a_detectors_boxes_and_classes_count(command, monkeypatch, change):
    shutil.copytree(STORED, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("1"))
    Path("moved.py").write_text(
        "import os, nets\nclass Model(nets.Halves):\n    def detect(self, image):\n"
        "        k, one = int(os.environ['KNOB']), super().detect(image)\n"
        f"        return one | dict({change})"
    )
    for knob, expected in (0, 0), (0, 0), (1, 2):
        monkeypatch.setenv("KNOB", str(knob))
        status, printed = command(name="detect", model="moved.py:Model", data="scenes")
        assert status == expected, printed
    assert "gives other answers" in printed


@pytest.mark.parametrize("inputs", [2, 16])
def test_fresh_draws_of_one_random_model_agree(inputs):
    net, batches = toys.network(), [toys.images(inputs)]

    def recorded(noise):
        with torch.no_grad():
            return answers.record(
                lambda x: net(x + noise * torch.randn_like(x)), batches, torch.device("cpu")
            )

    first = recorded(0.05)
    assert all(answers.agree(first, recorded(0.05)) for _ in range(30))
    assert not answers.agree(first, recorded(0.5))


@pytest.mark.parametrize("out", ["train", "train-stopped"])
def test_trainings_batch_size_is_not_free(command, out):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    name, *words = json.loads(Path("commands.json").read_text())["train"].split()
    status, printed = command(*words, "--batch-size", "8", name=name, out=f"1/{out}")
    assert status == 2 and "batch_size was 16 and is now 8" in printed


@pytest.mark.parametrize(("forward", "expected"), [("x", 0), ("x - x.mean(0) + 0.5", 2)])
def test_an_attacks_batch_size_is_free_unless_the_answers_depend_on_it(command, forward, expected):
    Path("net.py").write_text(
        f"import toys\nnet = toys.network()\ndef model():\n    return lambda x: net({forward})"
    )
    assert command("--method", "fgsm", model="net.py:model")[0] == 0
    status, printed = command("--method", "fgsm", "--batch-size", "1", model="net.py:model")
    assert status == expected and ("batch_size was None" in printed) == bool(expected)
