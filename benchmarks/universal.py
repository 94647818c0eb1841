"""Universal perturbations and patches, beside ART's. See docs/benchmarks.md."""

import random
from functools import partial

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import yoao
import zoo
from entrants import timed

EPS = 10 / 255
SHARE, DEGREES, ART_BATCH = 0.1, 20, 4
TOASTER, RETRIEVER = 859, 207  # the target of Brown et al. 2017, and one that no tuning has seen
SIDES = (0.85 * SHARE) ** 0.5, (1.15 * SHARE) ** 0.5  # of a patch, as shares of the image's


def art(model, images):
    """One pass of the 2017 construction with DeepFool, with ART's defaults otherwise."""
    from art.attacks.evasion import UniversalPerturbation
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        model,
        torch.nn.CrossEntropyLoss(),
        (3, 32, 32),
        10,
        clip_values=(0, 1),
        device_type="gpu" if next(model.parameters()).is_cuda else "cpu",
    )
    attack = UniversalPerturbation(
        classifier, "deepfool", {"verbose": False}, max_iter=1, eps=EPS, verbose=False
    )
    random.seed(0)
    attack.generate(images.numpy())
    return torch.from_numpy(attack.noise[0])


def ours(**options):
    def fit(model, images):
        return yoao.universal(model, images, eps=EPS, test=images[:1], **options).perturbation

    return fit


ENTRANTS = {
    "default": ours(),
    "one-epoch": ours(epochs=1),
    "deepfool": ours(method="deepfool"),
    "once": ours(method="once"),
    "art": art,
}


def compare(names, fitted_to, tested_on, device):
    with np.load(zoo.data_root() / "cifar10" / "train-0.npz") as file:
        images = torch.tensor(file["images"][:fitted_to]).permute(0, 3, 1, 2).contiguous() / 255
    model, test = zoo.resnet20().requires_grad_(False).to(device), zoo.cifar10(slice(tested_on))[0]

    def classes(v):
        return torch.cat([model((x + v).clamp(0, 1).to(device)).argmax(1) for x in test.split(64)])

    clean = classes(0)
    yield f"Fitted to {fitted_to}, tested on {tested_on}", "Changed", "Seconds"
    for name in names:
        v, seconds = timed(partial(ENTRANTS[name], model, images), device)
        assert v.abs().max() <= EPS * 1.0001
        yield name, f"{(classes(v) != clean).float().mean():.1%}", f"{seconds:.1f}"


def art_patch(model, images, target, epochs, rate):
    """Square, and turned and scaled as yoao's is. ART's default rate of 5 is for 0 to 255."""
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), (3, 224, 224), 1000, clip_values=(0, 1),
        device_type="gpu" if next(model.parameters()).is_cuda else "cpu",
    )  # fmt: skip
    attack = AdversarialPatchPyTorch(
        classifier, DEGREES, *SIDES, learning_rate=rate, max_iter=epochs, batch_size=ART_BATCH,
        patch_shape=(3, 71, 71), patch_type="square", verbose=False,
    )  # fmt: skip
    torch.manual_seed(0)
    np.random.seed(0)
    targets = np.eye(1000, dtype=np.float32)[[target] * len(images)]
    return torch.tensor(attack.generate(images.numpy(), targets)[0]).float()


def our_patch(model, images, target, epochs):
    options = {"patch": SHARE, "targets": target, "epochs": epochs, "test": images[:1]}
    return yoao.universal(model, images[1:], **options).perturbation


@torch.no_grad()
def targeted_rate(model, images, patch, target, device):
    """The patch is put on by Pillow, which neither entrant was fitted through."""
    draw, hits = random.Random(0), 0
    picture = to_pil_image((255 * patch.clamp(0, 1)).round().byte()).convert("RGBA")
    for image in images:
        side = round(224 * draw.uniform(*SIDES))
        seen = picture.resize((side, side), Image.Resampling.BILINEAR)
        seen = seen.rotate(draw.uniform(-DEGREES, DEGREES), Image.Resampling.BILINEAR, expand=True)
        photo = to_pil_image((255 * image).round().byte())
        photo.paste(seen, [draw.randint(0, 224 - extent) for extent in seen.size], seen)
        hits += int(model(pil_to_tensor(photo)[None].to(device) / 255).argmax()) == target
    return hits / len(images)


def patches(target, entrants, device):
    model = zoo.resnet18().requires_grad_(False).to(device)
    images, test = zoo.imagenet(slice(100))[0], zoo.imagenet(slice(100, 200))[0]
    yield f"To class {target}; fitted to 100, tested on 100", "Reach it", "Seconds"
    for name, fit in entrants.items():
        patch, seconds = timed(partial(fit, model, images, target), device)
        yield name, f"{targeted_rate(model, test, patch, target, device):.0%}", f"{seconds:.1f}"
    noise = torch.rand(3, 71, 71, generator=torch.Generator().manual_seed(0))
    yield "noise", f"{targeted_rate(model, test, noise, target, device):.0%}", ""


def hiding(device, epochs=8):
    """DETR sees the photos at a short side of 320, where its own 800 takes six times as long."""
    detector = yoao.load_model("hf:facebook/detr-resnet-50").to(device)
    detector.processor.size = type(detector.processor.size)(shortest_edge=320, longest_edge=533)
    files = sorted((zoo.data_root() / "coco" / "images").iterdir())
    photos = [pil_to_tensor(Image.open(file).convert("RGB")).to(device) / 255 for file in files]
    options = {"patch": 0.2, "epochs": epochs, "test": photos[12:]}
    fitted = yoao.universal(detector, photos[:12], **options)
    yield "Fitted to 12, tested on 8", "Objects", "Vanish", "Under noise"
    rates = f"{fitted.fooling_rate:.0%}", f"{fitted.noise_rate:.0%}"
    yield "a fifth of each box", fitted.count, *rates


def beside_art(target, our_epochs, art_epochs):
    entrants = {f"yoao, epochs={n}": partial(our_patch, epochs=n) for n in our_epochs}
    entrants[f"ART, {art_epochs} epochs"] = partial(art_patch, epochs=art_epochs, rate=0.4)
    return partial(patches, target, entrants)


BENCHMARKS = {
    "universal/patch": beside_art(TOASTER, (2, None), 20),
    "universal/patch-dog": beside_art(RETRIEVER, (4, None), 20),
    "universal/patch-detector": hiding,
    "universal/default": partial(compare, ["default"], 5000, 10_000),
    "universal/art": partial(compare, ["one-epoch", "deepfool", "once", "art"], 300, 2000),
}
