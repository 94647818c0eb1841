"""Experiments on the cells of the paper's Table 1 that `yoao reproduce` does not meet.

It takes the ResNet-18 from that command's cache, or trains it. See docs/reproduction.md.
"""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import peers
import zoo
from yoao.data.arrays import from_arrays
from yoao.data.encoded import Request
from yoao.data.named import downloads, read_named
from yoao.runs.reproduction import models
from yoao.runs.reproduction.experiments import PRINTED, Subject


def with_clamped_baselines(data, subject):
    """torchattacks on normalised images, which it clamps to [0, 1]; scored against the labels."""
    network, x = subject.model.network, (subject.images - subject.mean) / subject.std
    yield "Method", "Error (the paper's)", "L2 (the paper's)"
    for method in "pgd", "fgsm", "bim", "ffgsm", "apgd", "pifgsmpp":
        torch.manual_seed(0)
        examples = peers.torchattacks(peers.TABLE_1[method])(network, x, subject.labels).detach()
        error = 1 - subject.accuracy(examples * subject.std + subject.mean)
        l2, printed = (examples - x).flatten(1).norm(dim=1).mean(), PRINTED["cifar10"][method]
        yield method, f"{error:.1%} ({printed[0]:.1%})", f"{l2:.2f} ({printed[1]})"


def with_the_same_decisions(data, subject):
    """Adding one function to all logits changes no probability, but changes the released step."""
    yield "Length of the common direction", "Same classes", "Fooled", "L2"
    for share in 0, 1, 2, 4:
        model = copy.deepcopy(subject.model)
        head = model.network.fc
        # A fixed random direction, as long as a class's own weights.
        common = torch.randn(head.in_features, generator=torch.Generator().manual_seed(0))
        head.weight.data += share * head.weight.data.norm(dim=1).mean() * common / common.norm()
        twin = replace(subject, model=model)
        same = torch.equal(twin.classes(subject.images), subject.classes(subject.images))
        found = twin.measure("yoao-released", 1)
        yield share, same, f"{found['success_rate']:.1%}", f"{found['l2']:.2f}"


def with_longer_training(data, subject):
    """Narrow ResNet-18s that end about as accurate, after a short and a long training."""
    design = models.RESNET.narrow()
    short = design.schedule
    yield "Training", "Accuracy", "yoao-released: fooled, L2", "deepfool: fooled, L2"
    for count, schedule in (len(data), short), (25_000, replace(short, steps=2400)):
        part = data.subset(range(count))
        unstopped = replace(design, accuracy=1, schedule=schedule)
        model = models.trained(unstopped, part, downloads(), torch.device("cpu"), 0, None)
        twin = replace(subject, model=model)
        released, deepfool = (twin.measure(method, 1) for method in ("yoao-released", "deepfool"))
        yield (
            f"{schedule.steps} steps on {count}",
            f"{twin.accuracy(twin.images):.1%}",
            *(f"{run['success_rate']:.1%}, {run['l2']:.2f}" for run in (released, deepfool)),
        )


def on_the_papers_model(experiment, device):
    data = from_arrays(Path("cifar10"), *read_named("cifar10", True, zoo.data_root()), Request())
    model = models.trained(models.RESNET, data, downloads(), torch.device("cpu"), 0, None)
    subject = Subject("", model, *zoo.cifar10(slice(500)), model.mean, model.std, 0)
    return experiment(data, subject)


BENCHMARKS = {
    "paper/clamp": partial(on_the_papers_model, with_clamped_baselines),
    "paper/decisions": partial(on_the_papers_model, with_the_same_decisions),
    "paper/training": partial(on_the_papers_model, with_longer_training),
}
