"""Segmentation and embeddings, beside their peers. See docs/benchmarks.md."""

import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor

import segmenters
import yoao
import zoo
from entrants import timed
from segmenters import IGNORED
from yoao.tasks import Embedding, Segmentation

# The model, its data, the budget, and each peer's step size. The sizes are the best of those tried.
SUBJECTS = {
    "dino": (
        segmenters.dino_segmenter, partial(segmenters.coco, slice(10, 18, 2)), 0.5 / 255,
        {"step": 0.25, "alma": {}},
    ),
    "hardened": (
        segmenters.hardened_segmenter, partial(segmenters.digit_maps, 32), 0.15,
        {"step": 0.5, "alma": {"lr_init": 0.1, "ρ_init": 1.0}},
    ),
}  # fmt: skip


def subject(name, device):
    build, data, eps, tuned = SUBJECTS[name]
    images, maps = (part.to(device) for part in data())
    return build().requires_grad_(False).to(device), images, maps, eps, tuned


def scores(model, images, maps):
    """Pixel accuracy and mIoU, by scikit-learn."""
    from sklearn.metrics import jaccard_score

    true, found = (part[maps != IGNORED].cpu() for part in (maps, model(images).argmax(1)))
    miou = jaccard_score(true, found, labels=true.unique(), average="macro")
    return f"{(true == found).float().mean():.2%}", f"{miou:.2%}"


def by_cospgd(kind, model, images, maps, eps, step, steps=300):
    """The package's own start, weights and step, in the loop that its manual gives."""
    from cospgd import functions

    torch.manual_seed(0)
    u = functions.init_linf(images, eps)
    for number in range(steps):
        logits = model(u.requires_grad_())
        loss = F.cross_entropy(logits, maps, ignore_index=IGNORED, reduction="none")
        if kind == "SegPGD":
            loss = functions.segpgd_scale(logits, maps, loss, number, steps)
        elif kind == "CosPGD":
            loss = functions.cospgd_scale(logits, maps, loss, logits.shape[1])
        (gradient,) = torch.autograd.grad(loss.mean(), u)
        u = functions.step_inf(u, eps, gradient, images, step * eps, targeted=False)
    return u


def within_budget(name, device):
    model, images, maps, eps, tuned = subject(name, device)

    def ours():
        found = yoao.evaluate(model, images, maps, task=Segmentation(), eps=eps)
        return found.result.adversarial

    entrants = {"`evaluate`": ours} | {
        f"{kind}-300": partial(by_cospgd, kind, model, images, maps, eps, tuned["step"])
        for kind in ("PGD", "SegPGD", "CosPGD")
    }
    yoao.evaluate(model, images[:1], maps[:1], eps=eps, effort=0.1)  # for the imports
    by_cospgd("CosPGD", model, images, maps, eps, 1, steps=2)
    yield f"{len(images)} images, Linf {255 * eps:g}/255", "Pixel accuracy", "mIoU", "Seconds"
    yield "Clean", *scores(model, images, maps), ""
    for title, run in entrants.items():
        examples, seconds = timed(run, device)
        assert (examples - images).abs().max() <= eps * 1.001
        yield title, *scores(model, examples, maps), f"{seconds:.2f}"


def least_norm(name, device):
    sys.modules.setdefault("visdom", types.SimpleNamespace(Visdom=object))
    from adv_lib.attacks.segmentation import alma_prox

    model, images, maps, _, tuned = subject(name, device)

    def ours(steps=None):
        options = {"method": "tight", "norm": "linf", "levels": None, "steps": steps}
        return yoao.attack(model, images, maps, task=Segmentation(0.99), **options).adversarial

    def theirs(steps=500, **options):
        # It fails on a batch whose images differ in their number of pixels that count.
        counts, examples = (maps != IGNORED).sum((1, 2)), images.clone()
        for rows in (counts == count for count in counts.unique()):
            examples[rows] = alma_prox(model, images[rows], maps[rows], num_steps=steps, **options)
        return examples

    entrants = {"`tight`": ours, "ALMA prox": theirs}
    if options := tuned["alma"]:
        entrants[f"ALMA prox, {options}"] = partial(theirs, **options)
    ours(2), theirs(3)  # Its proximal step is compiled at the first call.
    ratio = "`tight`'s over it, where it reaches: least, geometric mean, most"
    yield f"{len(images)} images", "Reach 99%", "Median Linf, in 255ths", ratio, "Seconds"
    own = None
    for title, run in entrants.items():
        examples, seconds = timed(run, device)
        wrong = (model(examples).argmax(1) != maps) & (maps != IGNORED)
        reached = wrong.sum((1, 2)) / (maps != IGNORED).sum((1, 2)) >= 0.99
        sizes = 255 * (examples - images).flatten(1).abs().amax(1).where(reached, torch.inf)
        median = sizes.sort().values[[(len(sizes) - 1) // 2, len(sizes) // 2]].mean()
        own, ratios = sizes if own is None else own, ""
        if own is not sizes and len(logs := (own / sizes)[reached].log()):
            ratios = ", ".join(f"{v.exp():.3f}" for v in (logs.min(), logs.mean(), logs.max()))
        yield title, int(reached.sum()), f"{median:.3g}", ratios, f"{seconds:.2f}"


def pairs(device, count=30, eps=4 / 255, cosine=0.9):
    """Each photo towards the embedding of another. PGD's steps of one level keep it on the grid."""
    model = segmenters.Dino().eval().requires_grad_(False).to(device)
    photos = zoo.imagenet(slice(100, 100 + 3 * count))[0].to(device)
    images, targets = photos[:count], torch.cat(list(map(model, photos[-count:].split(6))))

    def ours():
        with tempfile.TemporaryDirectory() as folder:
            result = yoao.attack(
                model, images, targets=targets, task=Embedding(cosine), eps=eps, out=f"{folder}/run"
            )
            files = [Path(folder, "run", name) for name in result.to_pandas().image]
            saved = torch.stack([pil_to_tensor(Image.open(file)) for file in files])
        return saved.to(device) / 255, result.backwards

    def pgd():
        """An image leaves as soon as it has arrived, which can only raise PGD's count."""
        torch.manual_seed(0)
        u = (images + torch.randint_like(images, -4, 5) / 255).clamp(0, 1)
        gradients = torch.zeros(count, dtype=torch.long, device=device)
        for rows in torch.arange(count, device=device).split(3):
            for _ in range(100):
                point = u[rows].requires_grad_()
                cosines = F.cosine_similarity(model(point), targets[rows])
                if not (left := cosines <= cosine).any():
                    break
                step = torch.autograd.grad(cosines.sum(), point)[0].sign()[left] / 255
                x = images[rows := rows[left]]
                u[rows] = (u[rows] + step).clamp(x - eps, x + eps).clamp(0, 1)
                gradients[rows] += 1
        return (255 * u).round() / 255, gradients

    yield f"{count} pairs", f"Reach {cosine}", "Mean gradients", "Most gradients"
    for title, run in {"`attack`": ours, "PGD-100": pgd}.items():
        saved, gradients = run()
        assert (saved - images).abs().max() <= eps * 1.001
        reached = F.cosine_similarity(torch.cat(list(map(model, saved.split(6)))), targets) > cosine
        spent = f"{gradients.float().mean():.1f}", int(gradients.max())
        yield title, int(reached.sum()), *spent


BENCHMARKS = {
    f"segmentation/{kind}/{name}": partial(run, name)
    for kind, run in {"budget": within_budget, "least": least_norm}.items()
    for name in SUBJECTS
} | {"embeddings/pairs": pairs}
