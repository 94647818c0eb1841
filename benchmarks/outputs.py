"""Tags, values, a margin of one's own and features, beside exact answers and beside PGD."""

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch.nn import functional as F

import yoao
import zoo
from yoao.tasks import Custom, Multilabel, Regression

DUALS = {"l2": 2, "linf": 1, "l1": torch.inf}
ROWS, PGD_STEPS = 100, 100


def excess(found, exact):
    ratio = found / exact - 1
    return f"{ratio.median():.1%}, {ratio.max():.1%}"


def closed_forms(device):
    """Ten outputs whose slopes differ by up to 7 times, on 192 entries without bounds."""
    torch.manual_seed(0)
    weight = torch.randn(10, 192) * (2 * torch.rand(10, 1)).exp()
    weight, x = weight.to(device), torch.randn(ROWS, 192).to(device)
    z = x @ weight.T
    y = z + 8 * (2 * torch.rand_like(z) - 1)
    cases = {
        "Tags": (Multilabel(), None, z.abs()),
        "Values": (Regression(10), y, 10 - (z - y).abs()),
        "Own margin": (Custom(lambda output, floors: output - floors), y - 10, z - y + 10),
    }
    yield "`tight` over the optimum: median, most", *DUALS
    for name, (task, truth, gaps) in cases.items():
        cells = []
        for norm, dual in DUALS.items():
            settings = {"task": task, "method": "tight", "norm": norm, "bounds": None}
            found = yoao.attack(lambda u: u @ weight.T, x, truth, **settings).distance
            cells.append(excess(found, (gaps / weight.norm(p=dual, dim=1)).amin(1)))
        yield name, *cells


def optimum(slopes, room, widths, whole, gain, norm):
    """By mixed-integer programming, in the features' own units. The last unknown is the norm."""
    shares = np.diag(1 / widths) if norm == "linf" else 1 / widths[None]
    constraints = [
        LinearConstraint(np.append(slopes, 0)[None], gain, np.inf),
        LinearConstraint(np.hstack([shares, -np.ones((len(shares), 1))]), -np.inf, 0),
    ]
    found = milp(
        np.eye(len(room) + 1)[-1], constraints=constraints, integrality=np.append(whole, 0),
        bounds=Bounds(0, np.append(room, np.inf)),
    )  # fmt: skip
    return found.fun


def features(device):
    """A linear classifier of twelve features, whose ranges run from 0.001 to 8,900."""
    torch.manual_seed(0)
    lows = torch.tensor([0, 0, 0, 0, 0, 1, 18, -5, 100, 0, 0, 0.0])
    highs = torch.tensor([1, 1, 1, 4, 10, 20, 90, 5, 9000, 1, 50, 1e-3])
    weight, widths = torch.randn(12), highs - lows

    def model(u):
        return F.pad((((u - lows) / widths - 0.5) @ weight)[:, None], (1, 0))

    yield "`tight` over the optimum: median, most", "linf", "l1"
    for count in 0, 7:
        whole, x, cells = torch.arange(12) < count, lows + widths * torch.rand(ROWS, 12), []
        z = model(x := x.round().where(whole, x))[:, 1]
        rooms = (highs - x).where(z[:, None] * weight < 0, x - lows).double().numpy()
        slopes = (weight / widths).abs().double().numpy()
        for norm in "linf", "l1":
            exact = [
                optimum(slopes, room, widths.double().numpy(), whole.numpy(), gain, norm)
                for room, gain in zip(rooms, z.abs().tolist(), strict=True)
            ]
            settings = {"method": "tight", "norm": norm, "bounds": (lows, highs), "whole": whole}
            cells.append(excess(yoao.attack(model, x, **settings).distance, torch.tensor(exact)))
        yield f"{count} whole features", *cells


def pgd(model, x, loss, eps):
    u = x + eps * (2 * torch.rand_like(x) - 1)
    for step in range(PGD_STEPS):
        u = u.clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(loss(model(u)).sum(), u)
        size = eps * (0.02 + 0.5 * (1 - step / PGD_STEPS))
        u = (u.detach() + size * gradient.sign()).clamp(x - eps, x + eps)
    return model(u.clamp(0, 1)).detach()


def worst_cases(device):
    """The ten logits of a CIFAR-10 LeNet, less 2, read as tags and as values."""
    torch.manual_seed(0)
    network, x = zoo.cifar_lenet().to(device), zoo.cifar10(slice(100, 150))[0].to(device)

    def model(u):
        return network(u) - 2

    clean = model(x).detach()
    tags = (clean > 0).float()
    tag_losses = {
        "cross-entropy": lambda z: F.binary_cross_entropy_with_logits(z, tags, reduction="none"),
        "soft count": lambda z: (z * (1 - 2 * tags)).sigmoid(),
    }
    yield "Linf", "`evaluate`", "Its gradients", f"PGD, {PGD_STEPS} gradients"
    for levels in 1, 4:
        ours = yoao.evaluate(model, x, tags, task=Multilabel(), eps=(eps := levels / 255))
        theirs = (
            f"{((pgd(model, x, loss, eps) > 0) == tags).float().mean():.1%} on the {name}"
            for name, loss in tag_losses.items()
        )
        left, cost = ours.metrics["tag_accuracy"], ours.result.backwards.float().mean()
        yield f"Tag accuracy at {levels}/255", f"{left:.1%}", f"{cost:.0f}", ", ".join(theirs)
        ours = yoao.evaluate(model, x, clean, task=Regression(1), eps=eps)
        errors = pgd(model, x, lambda z: (z - clean).square(), eps) - clean
        error, cost = ours.metrics["rmse"], ours.result.backwards.float().mean()
        rival = errors.square().mean().sqrt()
        yield f"RMSE at {levels}/255", f"{error:.2f}", f"{cost:.0f}", f"{rival:.2f}"


BENCHMARKS = {
    "outputs/closed-forms": closed_forms,
    "outputs/features": features,
    "outputs/worst-cases": worst_cases,
}
