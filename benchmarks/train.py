"""Trains a published architecture afresh, for AutoAttack to judge. See docs/benchmarks.md."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import peers
import yoao
import zoo
from evaluate import CASES
from yoao.data.arrays import from_arrays
from yoao.data.encoded import Request
from yoao.data.named import read_named
from yoao.losses import RECIPES

RESULTS = Path(__file__).parent / "results" / "train"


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


def trained(name, recipe, epochs, seed):
    """Kept in benchmarks/results, so that judging can be a run of its own."""
    model, file = untrained(name, seed), RESULTS / f"{name}-{recipe}-{epochs}-{seed}.safetensors"
    if not file.exists():
        options = {"recipe": recipe, "eps": CASES[name][1], "epochs": epochs, "seed": seed}
        done = yoao.train(model, training_set(name), **options)
        print(
            file.stem, "held out:", done.history[-1], done.best_epoch, done.evaluation, flush=True
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(model.state_dict(), file)
    model.load_state_dict(load_file(file))
    return model.requires_grad_(False)


def judge(model, name, by):
    (norm, eps), (images, labels) = CASES[name], zoo.TEST_SETS[getattr(zoo, name)](slice(1000))
    if by == "autoattack":
        examples = peers.autoattack(model, images, labels, norm, eps)
    else:
        examples = yoao.evaluate(model, images, labels, norm=norm, eps=eps).result.adversarial
    return [float((model(x).argmax(1) == labels).float().mean()) for x in (images, examples)]


def milliseconds(name, recipe):
    """For an image, by the trainer's own clock, over two short epochs."""
    data = training_set(name).subset(range(20 * 128 + 8))
    options = {"recipe": recipe, "eps": CASES[name][1], "epochs": 2, "held_out": 8}
    first, second = yoao.train(untrained(name, 0), data, **options).history
    return 1000 * (second["seconds"] - first["seconds"]) / (20 * 128)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["mnist_fast_fgsm", "resnet4b"])
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--judge", choices=["autoattack", "yoao", "none"], default="autoattack")
    parser.add_argument("--speed", action="store_true", help="only time the recipes")
    arguments = parser.parse_args()
    peers.install()
    for recipe in arguments.recipes:
        if arguments.speed:
            print(f"| {recipe} | {milliseconds(arguments.model, recipe):.3f} ms |")
            continue
        for seed in arguments.seeds:
            model = trained(arguments.model, recipe, arguments.epochs, seed)
            if arguments.judge != "none":
                clean, robust = judge(model, arguments.model, arguments.judge)
                print(f"| {recipe}, seed {seed} | {clean:.1%} | {robust:.1%} |", flush=True)
