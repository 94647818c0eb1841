"""Universal perturbations on ResNet-20 at Linf 10/255, beside ART's. See docs/benchmarks.md."""

import argparse
import random
import time

import numpy as np
import torch

import peers
import yoao
import zoo

EPS = 10 / 255


def art(model, images):
    """One pass of the 2017 construction with DeepFool, with ART's defaults otherwise."""
    from art.attacks.evasion import UniversalPerturbation
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), (3, 32, 32), 10, clip_values=(0, 1), device_type="cpu"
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

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entrants", nargs="*", default=list(ENTRANTS))
    parser.add_argument("--fit", type=int, default=5000, help="training images")
    parser.add_argument("--test", type=int, default=10_000, help="test images")
    arguments = parser.parse_args()
    peers.install()
    with np.load(zoo.data_root() / "cifar10" / "train-0.npz") as file:
        images = (
            torch.tensor(file["images"][: arguments.fit]).permute(0, 3, 1, 2).contiguous() / 255
        )
    model, (test, _) = zoo.resnet20().requires_grad_(False), zoo.cifar10(slice(arguments.test))

    def classes(v):
        return torch.cat([model((batch + v).clamp(0, 1)).argmax(1) for batch in test.split(64)])

    clean = classes(0)
    for name in arguments.entrants:
        start = time.perf_counter()
        v = ENTRANTS[name](model, images)
        seconds = time.perf_counter() - start
        assert v.abs().max() <= EPS * 1.0001
        print(
            f"| {name} | {(classes(v) != clean).float().mean():.1%} | {seconds:.1f} s |", flush=True
        )
