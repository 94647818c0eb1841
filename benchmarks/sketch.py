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


if __name__ == "__main__":
    problem = zoo.correctly_classified(zoo.resnet18, int(sys.argv[1]) if sys.argv[1:] else 8)
    (sketched, fast), (largest, slow) = (chosen_sizes(*problem, full) for full in (False, True))
    print(
        f"{len(largest)} images: {fast:.2f} s against {slow:.1f} s, {slow / fast:.0f} times faster"
    )
    print(f"share of the largest gradient difference: {(sketched / largest).mean():.2%}")
