"""`yoao.evaluate` beside AutoAttack, and its gate on ordinary models. See docs/benchmarks.md."""

from functools import partial
from importlib import import_module

import torch

import peers
import yoao
import zoo
from entrants import timed
from measure import ORDERS

# The model, norm, budget and number of images, and the rival.
CASES = {
    "resnet20_pgd": (zoo.resnet20_pgd, "linf", 8 / 255, 300, peers.autoattack),
    "resnet4b": (zoo.resnet4b, "linf", 2 / 255, 500, peers.autoattack),
    "cifar_convex_l2": (zoo.cifar_convex_l2, "l2", 36 / 255, 500, peers.autoattack),
    "mnist_fast_fgsm": (zoo.mnist_fast_fgsm, "linf", 0.3, 1000, peers.autoattack),
    "mnist_trades": (zoo.mnist_trades, "linf", 0.3, 100, peers.autoattack),
    "resnet4b_l1": (zoo.resnet4b, "l1", 6, 100, peers.autoattack),
    "vit_tiny": (zoo.vit_tiny, "linf", 0.2 / 255, 30, peers.autoattack_apgd_pair),
    "resnet20_pni": (zoo.resnet20_pni, "linf", 8 / 255, 100, peers.autoattack_randomised),
}
DRAWS = 101  # of a randomised model, the same for both sides
ORDINARY = {
    zoo.resnet20: ("linf", 0.5 / 255), zoo.resnet56: ("linf", 0.5 / 255),
    zoo.cifar_lenet: ("linf", 1 / 255), zoo.mnist_lenet: ("linf", 0.1),
    **{build: (norm, eps) for name, (build, norm, eps, *_) in CASES.items()
       if name not in ("resnet4b_l1", "vit_tiny")},
}  # fmt: skip


def scored(attack, model, images, labels, norm, eps):
    """Robust accuracy, judged here, and the seconds that `attack` took."""
    examples, seconds = timed(attack, images.device)
    sizes = (examples - images).flatten(1).norm(p=ORDERS[norm], dim=1)
    assert (sizes <= eps * (1 + 1e-4) + 1e-7).all() and examples.min() >= 0 and examples.max() <= 1
    with torch.no_grad():
        torch.manual_seed(1)
        draws = 1 if model(examples[:2]).equal(model(examples[:2])) else DRAWS
        right = torch.stack([model(examples).argmax(1) == labels for _ in range(draws)]).float()
    majority = f" (by majority {(right.mean(0) > 0.5).float().mean():.1%})" * (draws > 1)
    return f"{right.mean():.1%}{majority}", seconds


def compare(name, device):
    build, norm, eps, count, rival = CASES[name]
    model = build().requires_grad_(False).to(device)
    images, labels = (values.to(device) for values in zoo.TEST_SETS[build](slice(count)))
    task = model, images, labels, norm, eps
    # A first call imports its libraries.
    yoao.attack(model, images[:2], labels[:2], method="pgd", progress=False)
    import_module("pyautoattack")
    yield f"{name}, {count} images", "Robust accuracy", "Seconds", "Time ratio"
    evaluate = partial(yoao.evaluate, model, images, labels, norm=norm, eps=eps, progress=False)
    ours, our_time = scored(lambda: evaluate().result.adversarial, *task)
    yield "evaluate", ours, f"{our_time:.1f}", ""
    theirs, their_time = scored(lambda: rival(*task), *task)
    yield "AutoAttack", theirs, f"{their_time:.0f}", f"{their_time / our_time:.1f}"


def gates(device, count=100):
    """Under a floor of 0, only a false alarm can shut the gate."""
    starts = 0, 4000, 8000
    yield "Model", *(f"From image {start}" for start in starts)
    for build, (norm, eps) in ORDINARY.items():
        model, cells = build().requires_grad_(False).to(device), []
        for start in starts:
            data = zoo.TEST_SETS[build](slice(start, start + count))
            report = yoao.evaluate(model, *data, norm=norm, eps=eps, fail_under=0, progress=False)
            cells.append(
                f"passed, {report.robust_accuracy:.0%}" if report.passed else report.verdict
            )
        yield build.__name__, *cells


BENCHMARKS = {f"evaluate/{name}": partial(compare, name) for name in CASES}
BENCHMARKS["evaluate/gates"] = gates
