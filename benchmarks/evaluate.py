"""`yoao.evaluate` beside AutoAttack's standard version. See docs/benchmarks.md."""

from functools import partial

import torch

import peers
import yoao
import zoo
from entrants import timed

CASES = {
    "resnet4b": ("linf", 2 / 255),
    "cifar_convex_l2": ("l2", 36 / 255),
    "mnist_fast_fgsm": ("linf", 0.3),
    "mnist_trades": ("linf", 0.3),
}


def scored(attack, model, images, labels, norm, eps):
    """Robust accuracy, judged here, and the seconds that `attack` took."""
    examples, seconds = timed(attack, images.device)
    sizes = (examples - images).flatten(1).norm(p=torch.inf if norm == "linf" else 2, dim=1)
    assert (sizes <= eps * (1 + 1e-4)).all() and examples.min() >= 0 and examples.max() <= 1
    with torch.no_grad():
        return float((model(examples).argmax(1) == labels).float().mean()), seconds


def compare(name, device, count=1000):
    build, (norm, eps) = getattr(zoo, name), CASES[name]
    model = build().requires_grad_(False).to(device)
    images, labels = (values.to(device) for values in zoo.TEST_SETS[build](slice(count)))
    task = model, images, labels, norm, eps
    yield f"{name}, {count} images", "Robust accuracy", "Seconds", "Time ratio"
    evaluate = partial(yoao.evaluate, model, images, labels, norm=norm, eps=eps, progress=False)
    ours, our_time = scored(lambda: evaluate().result.adversarial, *task)
    yield "evaluate", f"{ours:.1%}", f"{our_time:.1f}", ""
    theirs, their_time = scored(lambda: peers.autoattack(*task), *task)
    yield "AutoAttack", f"{theirs:.1%}", f"{their_time:.0f}", f"{their_time / our_time:.0f}"


BENCHMARKS = {f"evaluate/{name}": partial(compare, name) for name in CASES}
