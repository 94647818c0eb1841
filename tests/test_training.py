"""The recipes, `yoao.train` and `yoao train`."""

import copy
import os
import subprocess
import sys
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import toys
import yoao
from runs import rows, summary
from yoao.data.indexed import Indexed
from yoao.losses import RECIPES
from yoao.training import augment, trainer
from yoao.training.config import TrainingConfig

ATTACKING = [name for name in RECIPES if name not in ("standard", "igr")]


def batch(model, count=16):
    x = toys.images(count)
    return x, toys.classes(model, x)


@pytest.mark.parametrize("recipe", ["once", "pgd"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_worst_case_of_a_linear_model(recipe, norm):
    model, eps = toys.linear(classes=2), {"linf": 0.02, "l2": 0.2}[norm]
    x, y = batch(model)
    weight, logits = model[-1].weight, model(x)
    gap = (logits[:, 0] - logits[:, 1]).abs() - eps * (weight[0] - weight[1]).norm(toys.DUALS[norm])
    loss = RECIPES[recipe](model, x, y, eps=eps, norm=norm)
    torch.testing.assert_close(loss, F.softplus(-gap).mean(), rtol=0.02 * (norm == "l2"), atol=1e-5)


def test_the_regularisers_on_a_linear_model():
    model = toys.linear()
    x, y = batch(model)
    plain = F.cross_entropy(model(x), y)
    gradients = (model(x).softmax(1) - F.one_hot(y, 5)) @ model[-1].weight
    expected = plain + 3 * gradients.square().sum(1).mean()
    loss = yoao.losses.igr(model, x, y, eps=0.1, weight=3)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, model[-1].weight) for v in (loss, expected))
    )
    # Over a short way the loss is linear, so only the slope's term is left.
    slope = (yoao.losses.llr(model, x, y, eps=1e-3, slope=0) - plain) / 1e-3
    assert 0 <= slope < 0.01 < (yoao.losses.llr(model, x, y, eps=1e-3) - plain) / 1e-3
    torch.testing.assert_close(yoao.losses.trades(model, x, y, eps=0), plain)
    assert yoao.losses.trades(model, x, y, eps=0.1) > 1.01 * plain


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_loss_takes_the_labels_that_train_takes(recipe):
    x, y = batch(model := toys.linear())

    def loss(labels):
        torch.manual_seed(0)
        return RECIPES[recipe](model, x, labels, eps=0.02)

    for labels in y.float(), y.int(), y.byte(), y[:, None], y.tolist(), y.numpy():
        assert loss(labels) == loss(y)
    wrong = {"label 7": y * 0 + 7, "whole": y + 0.5, "15 labels": y[1:], "needs labels": None}
    for message, labels in (wrong | {"one-hot": F.one_hot(y)}).items():
        with pytest.raises(yoao.InputError, match=message):
            loss(labels)


Outputs = namedtuple("Outputs", ["logits", "aux_logits"])
PACKINGS = {
    "tuple": lambda main, aux: (main, aux),
    "nested": lambda main, aux: [main, [aux], main.detach()[:, :3]],
    "named": Outputs,
    "dictionary": lambda main, aux: {"aux": aux, "out": main},
    "probabilities": lambda main, aux: (main.softmax(1), aux.softmax(1)),
}


class TwoHeads(nn.Module):
    def __init__(self, packing):
        super().__init__()
        self.main, self.aux, self.packing = toys.linear(), toys.linear(seed=1), packing

    def forward(self, x):
        if self.training:
            return PACKINGS[self.packing](self.main(x), self.aux(x))
        return self.main(x).softmax(1) if self.packing == "probabilities" else self.main(x)


@pytest.mark.parametrize("packing", PACKINGS)
def test_an_auxiliary_head_adds_its_loss(packing):
    x, y = batch((model := TwoHeads(packing)).main)
    expected = F.cross_entropy(model.main(x), y) + 0.3 * F.cross_entropy(model.aux(x), y)
    for recipe in RECIPES.values():
        torch.testing.assert_close(recipe(model, x, y, eps=1e-7), expected, atol=1e-4, rtol=0)


def test_googlenets_auxiliary_heads_are_trained():
    model = torchvision.models.GoogLeNet(num_classes=3, init_weights=False)
    before = [head.fc2.weight.clone() for head in (model.aux1, model.aux2)]
    data = Indexed.of(toys.images(5, (3, 32, 32)), [0, 1, 2, 0, 1])
    course = TrainingConfig.resolve(
        "once", "linf", 0.01, {}, {"precision": "full"}, False, epochs=1, batch_size=4,
        learning_rate=None, weight_decay=0, augment="none", held_out=1,
    )  # fmt: skip
    trainer.Trainer(model, data, replace(course, new_head=True)).run(lambda _: None)
    assert not any(map(torch.equal, before, (model.aux1.fc2.weight, model.aux2.fc2.weight)))


def test_a_train_method_that_starts_a_job_is_never_called():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = toys.network()

        def forward(self, x):
            return self.model(x)

        def train(self, trainer=None):
            raise AssertionError("A job was started.")

    (model := Wrapper()).training = False
    x, y = batch(model, 40)
    yoao.losses.once(model, x, y, eps=0.01)
    yoao.train(model, x, y, eps=0.001, epochs=1, batch_size=12)
    assert model.model[1].num_batches_tracked == 43
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("recipe", ATTACKING)
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_examples_keep_to_the_budget_and_leave_the_weights_alone(recipe, norm):
    network = toys.network().train()
    model, (x, y), eps = toys.Recording(network), batch(toys.network()), 0.05
    loss = RECIPES[recipe](model, x, y, eps=eps, norm=norm)
    examples = torch.stack(model.seen[-16:])
    assert (
        eps / 50 < toys.size(examples - x, norm).max() <= eps * (3 if recipe == "n-fgsm" else 1.001)
    )
    assert all(p.grad is None for p in model.parameters()) and network[1].training
    assert network[1].num_batches_tracked == 40 + (2 if recipe in ("trades", "llr") else 1)
    assert recipe != "once" or model.backwards == 16
    loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_loss_under_autocast_trains_every_weight_and_works_in_validation(recipe):
    model = toys.network()
    with torch.autocast("cpu"):
        RECIPES[recipe](model, *batch(model), eps=0.03).backward()
    assert all(p.grad.any() for p in model.parameters())
    with torch.inference_mode():
        assert RECIPES[recipe](model, *batch(model), eps=0.03).isfinite()


def task(count=1200):
    """One feature is robust and right nine times in ten; forty weak ones are together perfect."""
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(2, (count,), generator=generator)
    x = 0.5 + 0.06 * (2 * y[:, None] - 1) + 0.02 * torch.randn(count, 41, generator=generator)
    x[:, 0] = 0.2 + 0.6 * (y ^ (torch.rand(count, generator=generator) < 0.1)).float()
    return x, y


@pytest.mark.parametrize("recipe", ["standard", "once", "fgsm-rs", "n-fgsm", "pgd"])
def test_training_finds_the_robust_feature(recipe):
    model, (x, y) = toys.linear(classes=2, shape=(41,)), task()
    x, state = x - 0.5, torch.get_rng_state()
    done = yoao.train(
        model, x, y, recipe=recipe, eps=0.1, bounds=None, learning_rate=0.1, batch_size=32, epochs=4
    )
    weight, logits = model[-1].weight, model(x)
    margin = (logits[:, 1] - logits[:, 0]) * (2 * y - 1)
    exact = float((margin > 0.1 * (weight[0] - weight[1]).abs().sum()).float().mean())
    assert exact < 0.3 if recipe == "standard" else exact > 0.85
    assert done.evaluation.robust_accuracy == pytest.approx(exact, abs=0.1)
    assert len(done.history) == 4 and len(done.evaluation.result) == 120
    assert torch.equal(torch.get_rng_state(), state) and not model.training


def test_a_collapse_is_named_and_the_best_weights_are_kept(monkeypatch):
    model, seen, scores = toys.linear(classes=2, shape=(41,)), [], iter([0, 0.5, 0.8, 0.1, 0.2])

    def measure(self, attack):
        self.classes = 2
        seen.append(copy.deepcopy(model.state_dict()))
        return 0.9, next(scores)

    monkeypatch.setattr(trainer.Trainer, "measure", measure)
    with pytest.warns(yoao.AttackWarning, match="collapsed to 10.0% in epoch 3.*epoch 2 were kept"):
        yoao.train(model, *task(400), eps=0.1, epochs=4, learning_rate=0.1, batch_size=16)
    torch.testing.assert_close(model.state_dict(), seen[2], rtol=0, atol=0)
    assert not torch.equal(seen[2]["1.weight"], seen[4]["1.weight"])


def test_an_input_that_is_not_finite_is_left_out_and_counted():
    model, (x, y) = toys.linear(classes=2, shape=(41,)), task(200)
    x[::10, 3] = torch.nan
    with pytest.warns(yoao.AttackWarning) as notes:
        yoao.train(model, x, y, eps=0.1, epochs=3, batch_size=20, learning_rate=0.1)
    assert "20 inputs could not be read" in str(notes[0].message)
    assert model[-1].weight.isfinite().all()


def test_augmentation_suits_the_data():
    kinds = [augment.choose("auto", shape) for shape in [(3, 32, 32), (1, 28, 28), (41,)]]
    assert kinds == ["shift-flip", "none", "none"]
    images = torch.zeros(200, 3, 32, 48)
    images[:, :, 10, 12] = 1
    places = augment.augmented(images, "shift-flip")[:, 0].nonzero()
    assert set(places[:, 1].tolist()) == set(range(8, 13))
    assert set(places[:, 2].tolist()) == {*range(10, 15), *range(33, 38)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": "best"}, "choose from standard"),
        ({"eps": None}, "needs a budget"),
        ({"eps": 8}, "8/255"),
        ({"norm": "l1"}, "no norm 'l1'"),
        ({"beta": 3}, "no option 'beta'"),
        ({"epochs": 0}, "epochs must be"),
        ({"labels": None}, "needs labels"),
        ({"labels": [0] * 39 + [7]}, "label 7"),
        ({"images": task(40)[0] * 9}, "normalize="),
        ({"held_out": 40}, "must be left"),
        ({"augment": "shift"}, "cannot be shifted"),
        ({"model": toys.linear(2, (41,)).requires_grad_(False)}, "require gradients"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    x, y = task(40)
    usual = {"model": toys.linear(2, (41,)), "images": x, "labels": y, "eps": 0.1}
    with pytest.raises(yoao.InputError, match=message):
        yoao.train(**usual | changes)


TRAIN = "--eps", "1/255", "--epochs", "3", "--batch-size", "16"


@pytest.fixture
def train(command):
    x = toys.images(400, grid=True)
    np.savez("train.npz", images=(x * 255).round().byte(), labels=toys.classes(toys.network(), x))
    return lambda *extra, **paths: command(*TRAIN, *extra, name="train", data="train.npz", **paths)


@pytest.mark.real
def test_a_very_short_run_does_not_learn_one_answer():
    import zoo

    torch.manual_seed(0)
    model = zoo.two_convolutions(1, 1568)
    assert (
        yoao.train(model, *zoo.mnist(slice(1500)), eps=0.3, epochs=4).evaluation.clean_accuracy
        > 0.4
    )


def test_the_command_ends_with_the_evaluation_of_its_weights(train, command):
    with np.load("set.npz") as seen:
        np.savez("other.npz", images=255 - seen["images"], labels=seen["labels"])
    assert train("--test", "other.npz")[0] == 0
    weights = "--weights", "run/model.safetensors"
    command("--eps", "1/255", *weights, name="evaluate", data="other.npz", out="again")
    assert rows("run/evaluation") == rows("again") and len(summary()["history"]) == 3
    assert summary()["robust_accuracy"] == summary("again")["robust_accuracy"]
    assert command("run", name="report")[0] == 0
    status, printed = train("--weights", "run/model.safetensors", "--overwrite")
    assert status == 2 and "is part of the run" in printed


@pytest.mark.parametrize("stop_after", [30, 50])
def test_a_resumed_run_gives_the_same_weights(train, monkeypatch, stop_after):
    loss_of = trainer.Trainer._loss_of

    def interrupted(self, batch):
        if self.loop.done == stop_after:
            raise KeyboardInterrupt
        return loss_of(self, batch)

    train("--from-scratch", out="whole")
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "_loss_of", interrupted)
        assert train("--from-scratch")[0] == 130
    assert yoao.load_model(toys.SPEC, "run/checkpoint.safetensors")[1].num_batches_tracked % 22 == 0
    assert "epochs was 3 and is now 4" in train("--from-scratch", "--epochs", "4")[1]
    assert train("--from-scratch")[0] == 0
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("run", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_two_workers_take_the_steps_of_one(train, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    exact = "--precision", "full"  # bfloat16 rounds half a batch in another way.
    for recipe in "igr", "once":
        words = ["--model", "toys:linear", "--data", "train.npz", *TRAIN, "--recipe", recipe]
        shared = ["--out", recipe, "--workers", "2", *exact]
        subprocess.run([sys.executable, "-m", "yoao", "train", *words, *shared], check=True)
    train("--recipe", "igr", *exact, model="toys:linear")
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("run", "igr"))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-5)
    assert summary("once")["history"][-1]["loss"] < summary("once")["history"][0]["loss"]


def test_a_hub_model_gets_a_new_head_on_its_own_body():
    from yoao.models.load import renew
    from yoao.models.timm_hub import from_timm
    from yoao.models.weights import Renewal

    model = from_timm("resnet10t", Renewal(None, {}))
    tuned, fresh = (renew(model, "timm:resnet10t", 3, scratch, 0) for scratch in (False, True))
    first = [m.network.conv1[0].weight for m in (model, tuned, fresh)]
    assert torch.equal(first[0], first[1]) and not torch.equal(first[0], first[2])
    assert isinstance(tuned.network.fc, nn.Linear) and tuned.network.fc.out_features == 3
