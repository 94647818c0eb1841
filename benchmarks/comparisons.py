"""Who is compared with whom, and on what. Ratios are taken against the first entrant."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

import zoo
from entrants import Ours, Peer
from measure import score
from peers import TABLE_1
from plot import plot_curve


@dataclass(frozen=True)
class Comparison:
    model: Callable
    count: int  # test images, from `start`; those that the model gets wrong are left out
    entrants: list
    norm: str = "l2"
    targeted: bool = False
    repeats: int = 1
    start: int = 0
    plot: str | None = None

    def __call__(self, device):
        model, images, labels = zoo.correctly_classified(self.model, self.count, self.start)
        model, images, labels = model.to(device), images.to(device), labels.to(device)
        model.requires_grad_(False)
        shifts = torch.randint(1, 10, labels.shape, generator=torch.Generator().manual_seed(0))
        targets = (labels + shifts.to(device)) % 10 if self.targeted else None
        for entrant in self.entrants:  # warm-up
            entrant.run(model, images[:2], labels[:2], None if targets is None else targets[:2])
        # Interleaved, so that a slow spell of the machine meets every entrant.
        rounds = [
            [entrant.run(model, images, labels, targets) for entrant in self.entrants]
            for _ in range(self.repeats)
        ]
        title, rows = f"{self.norm}, {len(images)} images", {}
        yield title, "Fooled", "As PNG", "Median", "Mean", "F", "B", "ms per image", "Time ratio"
        for entrant, runs in zip(self.entrants, zip(*rounds, strict=True), strict=True):
            adversarial, _, forwards, backwards = runs[0]
            classes = targets if self.targeted else labels
            row = rows[entrant.name] = score(
                model, images, adversarial, classes, self.norm, self.targeted
            )
            row["ms"] = 1000 * statistics.median(run[1] for run in runs) / len(images)
            shares = (f"{row[key]:.1%}" for key in ("success", "saved"))
            sizes = f"{row['median']:.4g}", f"{row['distances'].mean():.3g}"
            passes = f"{forwards / len(images):.1f}", f"{backwards / len(images):.2f}"
            times = f"{row['ms']:.2f}", f"{row['ms'] / rows[self.entrants[0].name]['ms']:.1f}"
            yield entrant.name, *shares, *sizes, *passes, *times
        if self.plot:
            plot_curve(rows, zoo.RESULTS / self.plot)


def both_ways(key):
    return [Peer(key), Peer(key, optimised=True)]


def continuous(method, **options):
    return Ours({"method": method, "levels": None, **options})


def adv_lib(*names):
    return [Peer(f"adv-lib {name}") for name in names]


def tight_comparisons(model):
    count = 50 if model is zoo.resnet18 else 200
    # adv-lib's SuperDeepFool differentiates all 1,000 classes at every step.
    l2 = adv_lib("DDN-100", "FMN-100", *([] if model is zoo.resnet18 else ["SuperDeepFool"]))
    lines = {
        "l2": ("l2", continuous("tight"), *l2),
        "grid": ("l2", Ours({"method": "tight"}), *adv_lib("DDN-100, rounded")),
        "linf": ("linf", continuous("tight", norm="linf", steps=20), *adv_lib("FMN-100, Linf")),
        "l1": (
            "l1",
            continuous("tight", norm="l1", steps=50),
            *adv_lib("FMN-500, L1", "PDPGD-500, L1"),
        ),
        "l0": ("l0", continuous("tight", norm="l0", steps=100), *adv_lib("sigma-zero-1000")),
    }
    return {
        f"tight-{line}/{model.__name__}": Comparison(model, count, entrants, norm)
        for line, (norm, *entrants) in lines.items()
    }


DEEPFOOL = continuous("deepfool")
ONE_STEP = [continuous(method, steps=1) for method in ("deepfool", "yoao", "yoao-released")]

BENCHMARKS = {
    "once/resnet20": Comparison(
        zoo.resnet20, 500, [Ours(), Peer("adv-lib DeepFool")], repeats=3, start=9500
    ),
    "once/resnet18": Comparison(zoo.resnet18, 50, [Ours(), Peer("Foolbox DeepFool")], start=100),
    **{
        f"tight-speed/{model.__name__}": Comparison(
            model, count, [continuous("tight"), *adv_lib("DDN-100")], start=start
        )
        for model, count, start in ((zoo.resnet20, 300, 9700), (zoo.resnet18, 30, 100))
    },
    "deepfool/resnet20": Comparison(
        zoo.resnet20,
        200,
        [DEEPFOOL, *(Peer(f"{peer} DeepFool") for peer in ("adv-lib", "Foolbox", "torchattacks"))],
    ),
    "curve/resnet20": Comparison(
        zoo.resnet20,
        200,
        [
            continuous("tight"),
            *(continuous("tight", steps=steps) for steps in (2, 3, 4, 5, 20, 50)),
            *(continuous(method) for method in ("once", "deepfool", "superdeepfool")),
            *adv_lib(
                "DeepFool", "SuperDeepFool", "DDN-10", "DDN-30", "FMN-10", "FMN-30", "FMN-100"
            ),
            *both_ways("adv-lib DDN-100"),
        ],
        plot="curve.png",
    ),
    "tight-targeted/resnet20": Comparison(
        zoo.resnet20,
        200,
        [continuous("tight", steps=30), *adv_lib("DDN-100, targeted")],
        targeted=True,
    ),
    "tight-long/mnist_lenet": Comparison(
        zoo.mnist_lenet, 10_000, [Ours({"method": "tight", "steps": 100})]
    ),
}
for model in (
    zoo.resnet20,
    zoo.resnet56,
    zoo.mnist_lenet,
    zoo.resnet18,
    zoo.vgg16,
    zoo.resnet50,
    zoo.vit,
):
    count = {zoo.resnet18: 100, zoo.vgg16: 100, zoo.resnet50: 50, zoo.vit: 30}.get(model, 500)
    entrants = [Ours(), Ours({"steps": 1})]
    BENCHMARKS[f"success/{model.__name__}"] = Comparison(model, count, entrants)
for model in zoo.resnet20, zoo.cifar_lenet, zoo.mnist_lenet:
    entrants = [Ours({"steps": 1}), *ONE_STEP]
    BENCHMARKS[f"readings/{model.__name__}"] = Comparison(model, 500, entrants)
for model in zoo.resnet20, zoo.resnet4b:
    entrants = [continuous("tight", steps=100), *adv_lib("DDN-1000")]
    BENCHMARKS[f"tight-long/{model.__name__}"] = Comparison(model, 200, entrants)
for model in (
    zoo.resnet20,
    zoo.resnet56,
    zoo.resnet4b,
    zoo.mnist_lenet,
    zoo.mnist_trades,
    zoo.resnet18,
):
    BENCHMARKS |= tight_comparisons(model)
for method, name in TABLE_1.items():
    entrants = [continuous(method), Peer(f"torchattacks {name}")]
    entrants += [Peer("adv-lib PGD"), Peer("Foolbox PGD")] if method == "pgd" else []
    sparse = method in ("sparsefool", "onepixel", "pixle")
    count = 32 if sparse or method == "square" else 200
    BENCHMARKS[f"baseline/{method}"] = Comparison(
        zoo.resnet20, count, entrants, "l0" if sparse else "linf"
    )
