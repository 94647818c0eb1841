"""Who is compared with whom, and on what. Ratios are taken against the first entrant."""

from collections.abc import Callable
from dataclasses import dataclass

import zoo
from entrants import Ours, Peer


@dataclass(frozen=True)
class Comparison:
    model: Callable
    count: int  # the first so many test images; those that the model gets wrong are left out
    entrants: list
    norm: str = "l2"
    targeted: bool = False
    repeats: int = 1


def both_ways(key):
    return [Peer(key), Peer(key, optimised=True)]


ONCE = [Ours(), Ours({"steps": 1})]
DEEPFOOL = Ours({"method": "deepfool", "levels": None})
READINGS = [Ours({"method": m, "levels": None}) for m in ("yoao", "yoao-released")]
ONE_STEP = [Ours({"steps": 1}), *READINGS, Ours(DEEPFOOL.options | {"steps": 1})]

COMPARISONS = {
    "once/resnet20": Comparison(
        zoo.resnet20, 500, [Ours(), DEEPFOOL, *both_ways("adv-lib DeepFool")], repeats=3
    ),
    "once/resnet18": Comparison(zoo.resnet18, 100, [Ours(), *both_ways("Foolbox DeepFool")]),
    "deepfool/resnet20": Comparison(
        zoo.resnet20,
        200,
        [DEEPFOOL, *(Peer(f"{peer} DeepFool") for peer in ("adv-lib", "Foolbox", "torchattacks"))],
    ),
    **{
        f"success/{model.__name__}": Comparison(model, count, ONCE)
        for model, count in [
            (zoo.resnet20, 500),
            (zoo.resnet56, 500),
            (zoo.mnist_lenet, 500),
            (zoo.resnet18, 100),
            (zoo.vgg16, 100),
        ]
    },
    **{
        f"readings/{model.__name__}": Comparison(model, 500, ONE_STEP)
        for model in (zoo.resnet20, zoo.cifar_lenet, zoo.mnist_lenet)
    },
}
