"""How fast `yoao` chooses among ImageNet's classes by sketching, and how well it chooses."""

from unittest import mock

import torch

import zoo
from entrants import Ours
from yoao.attacks import yoao as module


def chosen_sizes(model, images, labels, exhaustive):
    """‖g_k − g_c‖ of each image's chosen class, and the seconds per image."""
    sizes, choose = [], module.largest_difference

    def watched(*arguments):
        f, w = choose(*arguments)
        sizes.append(w.norm(dim=1))
        return f, w

    with mock.patch.object(module, "largest_difference", watched):
        entrant = Ours({"method": "yoao", "exhaustive": exhaustive})
        seconds = entrant.run(model, images, labels, None)[1]
    return torch.cat(sizes), seconds / len(images)


def beside_all_gradients(device):
    model, images, labels = (part.to(device) for part in zoo.correctly_classified(zoo.resnet18, 6))
    (sketched, fast), (largest, slow) = (
        chosen_sizes(model, images, labels, exhaustive) for exhaustive in (False, True)
    )
    yield f"yoao, {len(images)} images", "Seconds per image", "Share of the largest difference"
    yield "sketched", f"{fast:.2f}", f"{(sketched / largest).mean():.2%}"
    yield "all 1,000 gradients", f"{slow:.1f}", ""


BENCHMARKS = {"sketch": beside_all_gradients}
