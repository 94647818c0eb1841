import os
import sqlite3
import time
from contextlib import closing

import pytest
import torch
from torch import nn

import toys
import yoao

X = toys.images(20, grid=True)


class Slow(nn.Module):
    """Dear enough to be worth caching."""

    def __init__(self):
        super().__init__()
        self.network, self.gain = toys.network(), 1.0

    def forward(self, x):
        time.sleep(0.005)
        return self.network(x * self.gain)


@pytest.mark.parametrize("method", ["once", "yoao", "yoao-released", "deepfool"])
def test_a_warm_run_takes_no_first_gradient_and_gives_the_same_images(tmp_path, method):
    plain = yoao.attack(Slow(), X, method=method, steps=1)
    cold, warm = (yoao.attack(Slow(), X, method=method, steps=1, cache=tmp_path) for _ in range(2))
    assert torch.equal(cold.backwards, plain.backwards) and not warm.backwards.any()
    assert torch.equal(cold.adversarial, plain.adversarial)
    assert torch.equal(warm.adversarial, plain.adversarial)


def test_other_budgets_norms_and_methods_reuse_it(tmp_path):
    yoao.attack(Slow(), X[:15], cache=tmp_path)
    other = yoao.attack(Slow(), X, norm="linf", eps="4/255", steps=1, cache=tmp_path)
    assert other.backwards.tolist() == [0] * 15 + [1] * 5
    assert (yoao.attack(Slow(), X, method="tight", steps=5, cache=tmp_path).backwards == 4).all()


def nudge_weight(model):
    model.network[4].weight.data[0, 0, 0, 0] += 1e-7


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (nudge_weight, {}),
        (lambda model: model.network[1].running_var.mul_(1.0001), {}),
        (lambda model: setattr(model, "gain", 0.99), {}),
        (id, {"normalize": (0.01, 1)}),
        (id, {"images": X.flip(3)}),
        (id, {"targets": (toys.classes(toys.network(), X) + 1) % 5}),
        (id, {"confidence": 0.3}),
    ],
)
def test_a_stale_entry_is_never_used(tmp_path, change, options):
    model = Slow()
    yoao.attack(model, X, cache=tmp_path)
    change(model)
    assert yoao.attack(model, **{"images": X} | options, steps=1, cache=tmp_path).backwards.all()


def test_a_change_that_only_dark_inputs_meet_is_seen_in_the_source(tmp_path, monkeypatch):
    def inverting(self, x, forward=Slow.forward):
        return forward(self, torch.where(x.mean((1, 2, 3), True) < 0.35, 1 - x, x))

    x = torch.cat([X[:-1], X[-1:] - 0.2])
    yoao.attack(Slow(), x, cache=tmp_path)
    monkeypatch.setattr(Slow, "forward", inverting)
    cached = yoao.attack(Slow(), x, cache=tmp_path)
    assert torch.equal(cached.adversarial, yoao.attack(Slow(), x).adversarial)


def test_a_change_outside_the_source_is_seen_on_the_stored_inputs(tmp_path, monkeypatch):
    class Stretching(Slow):
        def forward(self, x):
            low = x.amin((1, 2, 3), True) * ("STRETCH" in os.environ)
            return super().forward(x - low.where(low > 0.1, 0))

    yoao.attack(Stretching(), X, cache=tmp_path)
    assert not yoao.attack(Stretching(), X[10:], steps=1, cache=tmp_path).backwards.any()
    monkeypatch.setenv("STRETCH", "1")
    assert yoao.attack(Stretching(), X[10:], steps=1, cache=tmp_path).backwards.all()


def test_a_model_that_counts_its_calls_keeps_its_entries(tmp_path):
    class Counting(Slow):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return super().forward(x)

    yoao.attack(Counting(), X, cache=tmp_path)
    assert not yoao.attack(Counting(), X, steps=1, cache=tmp_path).backwards.any()


def test_the_size_is_bounded_and_a_larger_data_set_still_gains(tmp_path):
    options = {"cache": tmp_path, "cache_gb": 1e-4, "steps": 1}
    for seed in range(4):
        x = toys.images(150, seed=seed)
        yoao.attack(Slow(), x, **options, batch_size=8)
    assert (tmp_path / "gradients.sqlite").stat().st_size < 1.5e5
    hits = yoao.attack(Slow(), x, **options).backwards == 0
    assert 90 < hits.sum() < 150


def test_what_is_cheaper_to_compute_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr("yoao.store.cache.SECONDS_PER_ENTRY", 10)
    yoao.attack(Slow(), X, cache=tmp_path)
    assert yoao.attack(Slow(), X, cache=tmp_path).backwards.all()


def test_a_cache_that_cannot_be_trusted_is_refused(tmp_path):
    with pytest.raises(yoao.InputError, match="function's weights"):
        yoao.attack(lambda x: x.flatten(1), X, cache=tmp_path)
    with closing(sqlite3.connect(tmp_path / "gradients.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(yoao.InputError, match="newer yoao"):
        yoao.attack(Slow(), X, cache=tmp_path)
    (tmp_path / "gradients.sqlite").write_text("not a database" * 100)
    with pytest.raises(yoao.InputError, match="delete it"):
        yoao.attack(Slow(), X, cache=tmp_path)
