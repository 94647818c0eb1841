"""Trains a published architecture afresh, for AutoAttack to judge. See docs/benchmarks.md."""

from functools import partial
from itertools import product
from pathlib import Path

import torch

import peers
import yoao
import zoo
from evaluate import CASES
from yoao.data.arrays import from_arrays
from yoao.data.encoded import Request
from yoao.data.named import read_named
from yoao.losses import RECIPES


def untrained(name, seed):
    model = getattr(zoo, name)()
    torch.manual_seed(seed)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model


def training_set(name):
    source = zoo.TEST_SETS[getattr(zoo, name)].__name__
    return from_arrays(Path(source), *read_named(source, True, zoo.data_root()), Request())


def trained(name, recipe, epochs, seed, device):
    model = untrained(name, seed).to(device)
    yoao.train(
        model, training_set(name), recipe=recipe, eps=CASES[name][1], epochs=epochs, seed=seed
    )
    return model.requires_grad_(False)


def judge(model, name, by, device):
    (norm, eps), test_set = CASES[name], zoo.TEST_SETS[getattr(zoo, name)](slice(1000))
    images, labels = (values.to(device) for values in test_set)
    if by == "AutoAttack":
        examples = peers.autoattack(model, images, labels, norm, eps)
    else:
        examples = yoao.evaluate(model, images, labels, norm=norm, eps=eps).result.adversarial
    return [float((model(x).argmax(1) == labels).float().mean()) for x in (images, examples)]


def milliseconds(name, recipe, device):
    """For an image, by the trainer's own clock, over two short epochs."""
    data = training_set(name).subset(range(20 * 128 + 8))
    options = {"recipe": recipe, "eps": CASES[name][1], "epochs": 2, "held_out": 8}
    first, second = yoao.train(untrained(name, 0).to(device), data, **options).history
    return 1000 * (second["seconds"] - first["seconds"]) / (20 * 128)


def speeds(name, recipes, device):
    yield name, "ms an image and epoch"
    for recipe in recipes:
        yield recipe, f"{milliseconds(name, recipe, device):.2f}"


def accuracies(name, runs, by, device):
    yield f"{name}, judged by {by}", "Epochs", "Seed", "Clean", "Robust"
    for recipe, epochs, seed in runs:
        shares = judge(trained(name, recipe, epochs, seed, device), name, by, device)
        yield recipe, epochs, seed, *(f"{share:.1%}" for share in shares)


MNIST, CIFAR = "mnist_fast_fgsm", "resnet4b"
BENCHMARKS = {
    "train-speed/mnist": partial(speeds, MNIST, RECIPES),
    "train-speed/cifar10": partial(speeds, CIFAR, ["once", "pgd"]),
    "train/mnist": partial(accuracies, MNIST, [(recipe, 5, 0) for recipe in RECIPES], "evaluate"),
    "train/seeds": partial(
        accuracies, MNIST, list(product(["once"], (5, 10), range(3))), "AutoAttack"
    ),
    "train/cifar10": partial(
        accuracies, CIFAR, [("once", 36, 0), ("once", 3, 0), ("pgd", 3, 0)], "evaluate"
    ),
}
