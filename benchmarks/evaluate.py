"""`yoao.evaluate` beside AutoAttack's standard version. See docs/benchmarks.md."""

import argparse
import time

import torch

import peers
import yoao
import zoo

CASES = {
    "resnet4b": ("linf", 2 / 255),
    "cifar_convex_l2": ("l2", 36 / 255),
    "mnist_fast_fgsm": ("linf", 0.3),
    "mnist_trades": ("linf", 0.3),
}


def scored(attack, model, images, labels, norm, eps):
    """Robust accuracy, judged here, and the seconds that `attack` took."""
    start = time.perf_counter()
    examples = attack()
    seconds = time.perf_counter() - start
    sizes = (examples - images).flatten(1).norm(p=torch.inf if norm == "linf" else 2, dim=1)
    assert (sizes <= eps * (1 + 1e-4)).all() and examples.min() >= 0 and examples.max() <= 1
    with torch.no_grad():
        return float((model(examples).argmax(1) == labels).float().mean()), seconds


def compare(name, count, efforts, device):
    build, (norm, eps) = getattr(zoo, name), CASES[name]
    model = build().requires_grad_(False).to(device)
    images, labels = (values.to(device) for values in zoo.TEST_SETS[build](slice(count)))
    task = model, images, labels, norm, eps
    theirs, their_time = scored(lambda: peers.autoattack(*task), *task)
    print(f"| {name}, {count} images | AutoAttack | {theirs:.1%} | {their_time:.0f} s | |")
    for effort in efforts:

        def attack(effort=effort):
            options = {"norm": norm, "eps": eps, "effort": effort, "progress": False}
            return yoao.evaluate(model, images, labels, **options).result.adversarial

        ours, seconds = scored(attack, *task)
        ratio = their_time / seconds
        print(f"| | effort {effort:g} | {ours:.1%} | {seconds:.1f} s | {ratio:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--efforts", type=float, nargs="+", default=[1, 8])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    peers.install()
    for name in arguments.models:
        compare(name, arguments.count, arguments.efforts, arguments.device)
