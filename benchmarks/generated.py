"""Seeded random models whose robust accuracy is known exactly, in disguises that keep it.

Each class's logit is the largest of a few linear pieces, or the network is linear. A rival wins
once any one of its pieces beats all of the label's. So the inputs take their labels from classes
with one piece, and the least margin within a budget has a closed form, with the range allowed for.
"""

import random
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import yoao

SHAPES = (3, 8, 8), (1, 12, 12), (3, 6, 10), (20,), (100,)


def in_numpy(function):
    return lambda x: torch.from_numpy(function(x.detach().cpu().numpy()).copy()).to(x)


def rescaled_gaps(z):
    return (z - z.amax(1, keepdim=True)) * torch.logspace(-1, 2, z.shape[1], device=z.device)


def numpy_softmax(z):
    return (e := np.exp(z - z.max(1, keepdims=True))) / e.sum(1, keepdims=True)


# Each keeps the order of its scores. The first of a chain is given scores of about ±3.
HEADS = {
    "tanh": torch.tanh,
    "sigmoid": lambda z: (2 * z).sigmoid(),
    "softmax": lambda z: z.softmax(1),
    "sharp softmax": lambda z: (200 * z).softmax(1),
    "log softmax": lambda z: z.log_softmax(1),
    "averaged probabilities": lambda z: (z.softmax(1) + (30 * z).softmax(1)) / 2,
    "NumPy softmax": in_numpy(numpy_softmax),
    "large": lambda z: 1000 * z,
    "small": lambda z: z / 1000,
    "cube": lambda z: z**3,
    "exponential": lambda z: (2 * z).exp(),
    "unit length": lambda z: F.normalize(z, dim=1),
    "rescaled gaps": rescaled_gaps,
    "one-hot": lambda z: F.one_hot(z.argmax(1), z.shape[1]).float(),
}
LAST_HEADS = "softmax", "log softmax", "large", "small", "rescaled gaps", "one-hot"
# Each of these takes the whole network.
WRAPPERS = {
    "no_grad": torch.no_grad(),
    "twice": lambda f: lambda x: (f(x).softmax(1) + (2 * f(x)).softmax(1)) / 2,
    "detached": lambda f: lambda x: f(x.detach()),
}


def blurred(x):
    return (x + np.roll(x, 1, -1)) / 2


def zoomed(x):
    larger = F.interpolate(torch.from_numpy(x), scale_factor=1.5, mode="bilinear")
    return larger[..., 1 : 1 + x.shape[2], 2 : 2 + x.shape[3]].numpy()


def shuffled(x):
    order = np.random.default_rng(0).permutation(x[0].size)
    return x.reshape(len(x), -1)[:, order].reshape(x.shape)


# Linear steps that are taken in NumPy. The truth is worked out through their matrices.
FRONTS = {
    "copy": lambda x: x.copy(),
    "flip": lambda x: x[..., ::-1],
    "channel order": lambda x: x[:, ::-1],
    "roll": lambda x: np.roll(x, 2, -1),
    "inversion": lambda x: 1 - x,
    "blur": blurred,
    "shuffle": shuffled,
}
IMAGE_FRONTS = {"resize and crop": zoomed, "half turn": lambda x: x[..., ::-1, ::-1]}


class Pieces(nn.Module):
    """One hidden layer, with the maximum of two pieces written as a + relu(b − a)."""

    def __init__(self, weights, biases):
        super().__init__()
        self.layer = nn.Linear(weights.shape[2], weights[..., 0].numel()).requires_grad_(False)
        self.layer.weight.copy_(weights.flatten(0, 1)), self.layer.bias.copy_(biases.flatten())
        self.pieces = len(weights)

    def forward(self, x):
        first, *others = self.layer(x.flatten(1)).chunk(self.pieces, 1)
        for other in others:
            first = first + F.relu(other - first)
        return first


@dataclass
class Case:
    name: str
    model: Callable
    x: torch.Tensor
    y: torch.Tensor
    norm: str
    eps: float
    exact: float

    def evaluate(self, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", yoao.AttackWarning)
            return yoao.evaluate(
                self.model, self.x, self.y, norm=self.norm, eps=self.eps, progress=False, **options
            )


def most_gain(w, x, norm, eps):
    """The most that w·δ can be, for δ within the budget and x + δ in [0, 1]."""
    slope, room = w.abs(), torch.where(w > 0, 1 - x, x)
    if norm == "linf":
        return (slope * room.clamp(max=eps)).sum(-1)
    if norm == "l1":  # the steepest entries first
        slope, order = slope.sort(descending=True)
        room = room.gather(-1, order)
        return (slope * (eps - room.cumsum(-1) + room).clamp(min=0).minimum(room)).sum(-1)
    t = eps / slope.norm(dim=-1, keepdim=True).clamp(min=1e-30)
    for _ in range(8):  # Entries that reach the edge leave their share to the others.
        full = t * slope >= room
        left = (eps**2 - (room * full).square().sum(-1, keepdim=True)).clamp(min=0).sqrt()
        t = t.maximum(left / (slope * ~full).norm(dim=-1, keepdim=True).clamp(min=1e-30))
    return (slope * (t * slope).minimum(room)).sum(-1)


def least_margins(weights, biases, x, y, norm, eps):
    """Over all pieces of all rivals. `weights` is (pieces, classes, entries)."""
    margins = []
    for row, label in zip(x, y, strict=True):
        w, b = weights - weights[0, label], biases - biases[0, label]
        gaps = -(w @ row + b)
        gaps[:, label] = torch.inf
        # Without the range the gain is larger, so most pieces are ruled out cheaply.
        near = gaps < eps * w.norm(p={"linf": 1, "l2": 2, "l1": torch.inf}[norm], dim=2)
        gaps[near] -= most_gain(w[near], row, norm, eps)
        margins.append(gaps.min())
    return torch.stack(margins)


def random_network(choose, entries, count, most_classes):
    """Weights, biases, and inputs near the classes that have one piece."""
    classes = min(choose.choice([2, 3, 5, 10, 10, 30, 100, 1000]), most_classes)
    pieces, common = choose.choice([1, 1, 2, 3]), max(2, min(classes * 2 // 3, entries // 2))
    weights = torch.randn(pieces, classes, entries, dtype=torch.float64)
    if choose.random() < 0.3:  # Some classes rest on a few entries.
        weights[:, 1::2] *= torch.rand_like(weights[:, 1::2]) ** 20 + 0.02
    weights = F.normalize(weights, dim=2)
    shown = torch.randint(common, (count,))
    x = (
        0.5
        + 0.5 * (0.5 + torch.rand(count, 1)) * weights[0, shown]
        + 0.05 * torch.randn(count, entries)
    )
    x = x.clamp(0, 1).float().double()
    slopes = (choose.choice([0, 0.3, 0.7]) * torch.randn(pieces, classes)).exp()
    slopes[:, :common] = slopes[:, :common] ** 0.3
    if classes > common:  # a few steep classes
        slopes[:, common + torch.randint(classes - common, (2,))] *= choose.choice([1, 5, 30])
    weights *= 4 * slopes[..., None]
    biases = -0.5 * weights.sum(2)
    # The other classes lie low, as far as they are steep.
    biases[:, common:] -= 0.15 * 4 * (slopes[:, common:] - 1).clamp(min=0)
    scores = torch.einsum("ne,pce->npc", x, weights) + biases
    if classes > common:  # and most inputs are right
        excess = scores[..., common:].amax((1, 2)) - scores[:, 0, :common].amax(1)
        biases[:, common:] -= excess.quantile(0.9).clamp(min=0)
    weights[1:, :common], biases[1:, :common] = weights[0, :common], biases[0, :common]
    return weights, biases, x, scores[:, 0, :common].argmax(1)


def generate(seed, count=200, most_classes=1000):
    choose = random.Random(seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        shape, norm = choose.choice(SHAPES), choose.choice(["linf", "l2", "l1"])
        entries = int(np.prod(shape))
        fronts = FRONTS | (IMAGE_FRONTS if len(shape) == 3 else {})
        front_names = choose.sample(sorted(fronts), choose.choice([0, 0, 1, 2]))
        weights, biases, x, y = random_network(choose, entries, count, most_classes)

    def front(u):
        for name in front_names:
            u = in_numpy(fronts[name])(u)
        return u

    network = Pieces(weights, biases)
    if front_names:
        # The truth takes the front end as a matrix. The inputs are moved to suit it.
        offset = front(torch.zeros(1, *shape).double()).flatten()
        matrix = front(torch.eye(entries).view(-1, *shape).double()).flatten(1) - offset
        x = (0.5 + (x - 0.5) @ torch.linalg.pinv(matrix, rtol=0.3)).clamp(0, 1).float().double()
        weights, biases = weights @ matrix.T, biases + weights @ offset
    wrapper = choose.choice([None] * 5 + sorted(WRAPPERS))
    head_names = [choose.choice(sorted(HEADS))] * (choose.random() < 0.7 and wrapper != "twice")
    head_names += [choose.choice(LAST_HEADS)] * (choose.random() < 0.3)

    def model(u):
        z = network(front(u))
        for name in head_names:
            z = HEADS[name](z)
        return z

    def share(eps):
        return float((least_margins(weights, biases, x, y, norm, eps) > 0).double().mean())

    eps, wanted = {"linf": 0.3, "l2": 2.0, "l1": 8.0}[norm], choose.uniform(0.2, 0.8) * share(0)
    for halving in range(7):
        eps *= 2 ** (4 / 2**halving * (1 if share(eps) > wanted else -1))
    parts = [f"{weights.shape[1]} classes", f"{len(weights)} pieces", f"{shape}", norm]
    name = ", ".join([*parts, *front_names, *filter(None, [wrapper]), *head_names])
    whole = WRAPPERS[wrapper](model) if wrapper else model
    return Case(name, whole, x.float().view(-1, *shape), y, norm, eps, share(eps))


def benchmark(device, count=200, first=None):
    """With seeds that are new on every run. A gate is set a point above the truth."""
    first = int(time.time()) if first is None else first
    yield f"Seeds from {first}", "Model", "Exact", "`evaluate`", "Reliable", "Passed"
    within = trusted = passed = doubted = 0
    for seed in range(first, first + count):
        case = generate(seed)
        report = case.evaluate(fail_under=min(case.exact + 0.0101, 1))
        close = abs(report.robust_accuracy - case.exact) <= 0.00501
        within, passed = within + close, passed + report.passed
        trusted += report.reliable and not close
        doubted += close and not report.reliable
        if not (close and report.reliable):
            figures = f"{case.exact:.1%}", f"{report.robust_accuracy:.1%}"
            yield seed, case.name, *figures, report.reliable or report.verdict, report.passed
    totals = f"{within} within 0.5 points, {doubted} of them in doubt"
    yield f"{count} models", totals, "", "", f"{trusted} of the others", passed


BENCHMARKS = {"evaluate/generated": benchmark}
