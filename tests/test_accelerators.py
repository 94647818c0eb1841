"""What a GPU needs, checked on a CPU by counting or by imitation."""

import platform
import random
import subprocess
import sys
import threading
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.backends import cudnn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import toys
import yoao
from yoao.core import backends, fitting
from yoao.core.seeds import draws_by_row
from yoao.core.threads import background
from yoao.runs.distributed import backend_for
from yoao.runs.workers import start_method

WAITING = {
    "__bool__", "__int__", "__float__", "__index__", "item", "tolist", "nonzero", "equal", "unique",
    "allclose", "masked_select", "bincount", "cpu",
}  # fmt: skip


class Waits(TorchFunctionMode):
    """Counts, by their place in the source, the calls at which the host would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.places = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else ()
        if name in WAITING or any(getattr(i, "dtype", None) == torch.bool for i in indices):
            frames = [f for f in traceback.extract_stack(limit=8) if "/yoao/" in f.filename]
            frames = [f for f in frames if f.name not in ("where", "__torch_function__")]
            self.places.update(f"{Path(f.filename).name}:{f.lineno}" for f in frames[-1:])
        return func(*args, **(kwargs or {}))


def waits_and_calls(job, **options):
    """In one batch, as on a GPU, where nothing can hide among the calls for other batches."""
    model, x, calls = toys.network(), toys.images(100, grid=True), []
    labels = toys.classes(model, x)
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with Waits() as waits:
        job(model, x, labels, batch_size=512, **options)
    return waits.places, len(calls)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize(
    ("job", "options"),
    [
        (yoao.attack, {"method": "once"}),
        (yoao.attack, {"method": "tight"}),
        (yoao.attack, {"method": "tight", "norm": "linf"}),
        (yoao.attack, {"method": "tight", "norm": "l1"}),
        (yoao.evaluate, {"eps": 0.004}),
        (yoao.evaluate, {"norm": "l2", "eps": 0.05}),
    ],
)
def test_the_host_waits_at_most_twice_for_each_call_of_the_model(monkeypatch, job, options, tuned):
    if tuned:
        monkeypatch.setattr(fitting, "WORTH_TUNING_BYTES", 0)
        monkeypatch.setattr(fitting, "has_fast_bfloat16", lambda device: True)
    # Any call checks its inputs, tests the model and reads out its results, whatever it searches.
    idle, idle_calls = waits_and_calls(yoao.attack, method="fgsm")
    places, calls = waits_and_calls(job, **options)
    assert idle.total() <= 60, idle.most_common()
    assert places.total() - idle.total() <= 2 * calls, (calls, (places - idle).most_common())
    assert calls > idle_calls


class WithTf32(nn.Module):
    """Rounds as if to a few bits, unless that is turned off."""

    def __init__(self, error):
        super().__init__()
        self.linear, self.error = toys.linear(), error

    def forward(self, x):
        z = self.linear(x)
        return z if cudnn.conv.fp32_precision == "ieee" else z + self.error * z.roll(1, 1)


@pytest.mark.parametrize("error", [0, 0.006])
def test_the_guard_follows_the_measured_error_of_tf32(monkeypatch, error):
    monkeypatch.setattr(backends, "has_tf32", lambda device: True)
    model, x, before = WithTf32(error), toys.images(200), cudnn.conv.fp32_precision
    result = yoao.attack(model, x, method="tight")
    assert result.success.all() and cudnn.conv.fp32_precision == before
    assert (toys.classes(model.linear, result.adversarial) != result.label).all()
    ratio = (result.distance / toys.exact_distance(model.linear, x, "l2")).median()
    assert error or ratio < 1.012


def test_kernels_are_repeatable_during_a_call_and_as_they_were_after_it(monkeypatch):
    monkeypatch.setattr(cudnn, "benchmark", True)
    model, seen = toys.linear(), set()
    model.register_forward_pre_hook(lambda *_: seen.add((cudnn.deterministic, cudnn.benchmark)))
    yoao.attack(model, toys.images())
    assert seen == {(True, False)} and cudnn.benchmark and not cudnn.deterministic


@pytest.mark.parametrize("as_function", [False, True])
def test_a_recurrent_layer_takes_its_gradients_without_cudnn(as_function):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(8, 4, batch_first=True)

        def forward(self, x):
            seen.add((x.requires_grad, cudnn.enabled))
            return self.rnn(x.flatten(1, 2))[0].sum(1)

    model, seen = Reader(), set()
    yoao.attack(partial(model) if as_function else model, toys.images(), method="fgsm")
    assert seen == {(False, True), (True, False)} and cudnn.enabled


def test_noise_costs_no_more_than_one_input_and_is_the_same_whichever_rows_are_left():
    sizes = []

    def draws(rows):
        torch.manual_seed(0)
        return draws_by_row(lambda n: sizes.append(n) or torch.randn(n), rows, 4000, (3, 50_000))

    few, one = draws(torch.tensor([0, 1, 3999])), draws(torch.tensor([1]))
    assert max(sizes) < 3 * 150_000 and torch.equal(few[1], one[0])
    assert (few.flatten(1).corrcoef() - torch.eye(3)).abs().max() < 0.02


@pytest.mark.filterwarnings("ignore::yoao.AttackWarning")
@pytest.mark.parametrize("own_draws", [False, True])
def test_another_threads_draws_are_not_the_models(own_draws):
    linear, stop = toys.linear(), threading.Event()

    def model(x):
        (other := threading.Thread(target=random.random)).start()
        other.join()
        return linear(x) * (1 + 1e-6 * random.random() if own_draws else 1)

    (bystander := threading.Thread(target=stop.wait)).start()
    try:
        result = yoao.attack(model, toys.images(), method="fgsm")
    finally:
        stop.set()
        bystander.join()
    assert (result.forwards[-1] > 30) == own_draws


def test_workers_do_not_fork_or_share_nccl_on_a_machine_with_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert start_method() == "spawn"
    for workers, backend in (2, "nccl"), (3, "gloo"):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(workers))
        assert backend_for(torch.device("cuda")) == backend
    assert backend_for(torch.device("cpu")) == "gloo"


def test_background_threads_are_serial_and_leave_the_others_as_they_were():
    before, later = torch.get_num_threads(), []
    torch.set_num_threads(3)
    try:
        with background(2) as threads:
            assert set(threads.map(lambda _: torch.get_num_threads(), range(8))) == {1}
            assert torch.get_num_threads() == 3
        (thread := threading.Thread(target=lambda: later.append(torch.get_num_threads()))).start()
        thread.join()
    finally:
        torch.set_num_threads(before)
    assert later == [3]


REUSE = """
import ctypes, resource, runpy, sys
heap = runpy.run_path(sys.argv[1])
libc, size = heap["LIBC"], 200 << 20

def faults():
    before, block = resource.getrusage(0).ru_minflt, libc.malloc(size)
    ctypes.memset(block, 1, size)
    libc.free(block)
    return resource.getrusage(0).ru_minflt - before

with heap["reusing_freed_memory"]():
    inside = faults(), faults()
print(inside[1], faults(), faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_during_a_call_and_returned_after_it():
    line = sys.executable, "-c", REUSE, Path(fitting.__file__).with_name("heap.py")
    again, _, afterwards = map(int, subprocess.check_output(line).split())
    assert again < 10 and afterwards > 50
