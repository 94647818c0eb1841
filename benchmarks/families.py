"""Distances on each family of network, image by image, on images that nothing was tuned on."""

from functools import partial

import torch
from safetensors.torch import load_file, save_file

import yoao
import zoo
from entrants import Peer
from measure import ORDERS

RIVALS = {
    "l2": "adv-lib DDN-100", "linf": "adv-lib FMN-100, Linf", "l1": "adv-lib FMN-500, L1",
    "l0": "adv-lib sigma-zero-1000",
}  # fmt: skip
PHOTOS = {
    zoo.mobilenetv3: 30, zoo.convnext_atto: 30, zoo.vit_tiny: 30, zoo.resnet18: 30,
    zoo.resnet50_a1: 30, zoo.vit: 15,
}  # fmt: skip
SMALL = zoo.resnet20, zoo.resnet56, zoo.cifar_lenet, zoo.gelu_cnn, zoo.mnist_lenet


def held_out(build, device, count=500):
    """From the second half of the photos, or the last `count` test images; all rightly classed."""
    if build in PHOTOS:
        count = PHOTOS[build]
        model, images, labels = zoo.correctly_classified(build, 2 * count, start=100)
    else:
        model, images, labels = zoo.correctly_classified(build, count, start=10_000 - count)
    return model.requires_grad_(False).to(device), *(v[:count].to(device) for v in (images, labels))


def distances(model, images, labels, examples, norm):
    """Judged here. A failure is infinitely far."""
    with torch.no_grad():
        fooled = torch.cat([model(batch).argmax(1) for batch in examples.split(8)]) != labels
    return (examples - images).flatten(1).norm(p=ORDERS[norm], dim=1).where(fooled, torch.inf)


def of_peer(name, key, norm, model, images, labels):
    """No time is taken, so a peer's distances are kept for the next run."""
    if not (file := zoo.RESULTS / "peers" / f"{name}, {len(images)}, {key}.safetensors").exists():
        examples = Peer(key).run(model, images, labels, None)[0]
        # Its examples lie so near the boundary that another batch size can undo them.
        further = (images + 1.0001 * (examples - images)).clamp(0, 1)
        found = (distances(model, images, labels, e, norm) for e in (examples, further))
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file({"distances": torch.minimum(*found)}, file)
    return load_file(file)["distances"].to(images.device)


def ours(model, images, labels, norm, **options):
    result = yoao.attack(model, images, labels, norm=norm, progress=False, **options)
    examples = result.adversarial
    examples = (examples * 255).round() / 255 if result.levels else examples  # as saved
    return distances(model, images, labels, examples, norm), result.backwards.float()


def against(name, case, norm, key, levels):
    theirs = of_peer(name, key, norm, *case)
    found, gradients = ours(*case, norm, method="tight", levels=levels)
    ratio = (found / theirs)[theirs.isfinite()]
    medians = (f"{values.median():.4g}" for values in (found, theirs))
    return f"{ratio.log().mean().exp():.3f}", *medians, f"{gradients.mean():.1f}"


HEADS = "Over the peer's, geometric mean", "Median", "The peer's", "B"


def tight_in_l2(builds, device):
    yield "`tight` and DDN-100", "N", *HEADS
    for build in builds:
        case, name = held_out(build, device), build.__name__
        yield name, len(case[1]), *against(name, case, "l2", RIVALS["l2"], None)
        if build not in PHOTOS:
            on_grid = against(name, case, "l2", "adv-lib DDN-100, rounded", 256)
            yield f"{name}, on the grid", len(case[1]), *on_grid


def tight_in_other_norms(device):
    yield "`tight`", "Peer", "N", *HEADS
    for build in zoo.resnet20, zoo.gelu_cnn:
        case, name = held_out(build, device, 100), build.__name__
        for norm in "linf", "l1", "l0":
            yield name, RIVALS[norm], len(case[1]), *against(name, case, norm, RIVALS[norm], None)


def once_over_tight(builds, device):
    yield "`once` over `tight`", "N", "Saved PNG fools", "Median", "Largest", "B", "Median L2"
    for build in builds:
        case = held_out(build, device)
        (found, gradients), (least, _) = (ours(*case, "l2", method=m) for m in ("once", "tight"))
        figures = (found / least).median(), (found / least).max(), gradients.mean()
        fooled = f"{found.isfinite().float().mean():.0%}"
        figures = (f"{value:.2f}" for value in figures)
        yield build.__name__, len(found), fooled, *figures, f"{found.median():.3g}"


BENCHMARKS = {
    "families/once-photos": partial(once_over_tight, PHOTOS),
    "families/once-small": partial(once_over_tight, SMALL),
    "families/tight-photos": partial(tight_in_l2, PHOTOS),
    "families/tight-small": partial(tight_in_l2, (zoo.resnet20, zoo.gelu_cnn)),
    "families/tight-norms": tight_in_other_norms,
}
