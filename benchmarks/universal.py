"""Universal perturbations on ResNet-20 at Linf 10/255, beside ART's. See docs/benchmarks.md."""

import random
from functools import partial

import numpy as np
import torch

import yoao
import zoo
from entrants import timed

EPS = 10 / 255


def art(model, images):
    """One pass of the 2017 construction with DeepFool, with ART's defaults otherwise."""
    from art.attacks.evasion import UniversalPerturbation
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        model,
        torch.nn.CrossEntropyLoss(),
        (3, 32, 32),
        10,
        clip_values=(0, 1),
        device_type="gpu" if next(model.parameters()).is_cuda else "cpu",
    )
    attack = UniversalPerturbation(
        classifier, "deepfool", {"verbose": False}, max_iter=1, eps=EPS, verbose=False
    )
    random.seed(0)
    attack.generate(images.numpy())
    return torch.from_numpy(attack.noise[0])


def ours(**options):
    def fit(model, images):
        return yoao.universal(model, images, eps=EPS, test=images[:1], **options).perturbation

    return fit


ENTRANTS = {
    "default": ours(),
    "one-epoch": ours(epochs=1),
    "deepfool": ours(method="deepfool"),
    "once": ours(method="once"),
    "art": art,
}


def compare(names, fitted_to, tested_on, device):
    with np.load(zoo.data_root() / "cifar10" / "train-0.npz") as file:
        images = torch.tensor(file["images"][:fitted_to]).permute(0, 3, 1, 2).contiguous() / 255
    model, test = zoo.resnet20().requires_grad_(False).to(device), zoo.cifar10(slice(tested_on))[0]

    def classes(v):
        return torch.cat([model((x + v).clamp(0, 1).to(device)).argmax(1) for x in test.split(64)])

    clean = classes(0)
    yield f"Fitted to {fitted_to}, tested on {tested_on}", "Changed", "Seconds"
    for name in names:
        v, seconds = timed(partial(ENTRANTS[name], model, images), device)
        assert v.abs().max() <= EPS * 1.0001
        yield name, f"{(classes(v) != clean).float().mean():.1%}", f"{seconds:.1f}"


BENCHMARKS = {
    "universal/default": partial(compare, ["default"], 5000, 10_000),
    "universal/art": partial(compare, ["one-epoch", "deepfool", "once", "art"], 300, 2000),
}
