"""Models without gradients: transfer beside BSR, labels beside HopSkipJump, scores beside Square.

Defaults were chosen on the first 60 CIFAR-10 test images and on the first half of the photos.
"""

import math
import time
from functools import cache, partial

import torch

import yoao
import zoo
from measure import score

VICTIMS = {
    "ResNet-50": zoo.resnet50, "ConvNeXt-atto": zoo.convnext_atto, "ViT-tiny": zoo.vit_tiny,
    "ViT-B": zoo.vit,
}  # fmt: skip
FIRST_IMAGE, FIRST_PHOTO = 1000, 100


@cache
def victims(device):
    return [build().to(device) for build in VICTIMS.values()]


def substitute(weights, device):
    return zoo.imagenet_model(f"resnet18.{weights}_in1k").to(device)


@cache
def photos(device):
    """The first 50 of the second half that all the models get right."""
    images, labels = (part.to(device) for part in zoo.imagenet(slice(FIRST_PHOTO, None)))
    if not (file := zoo.RESULTS / "transfer-photos.pt").exists():
        rows = torch.arange(len(images), device=device)
        for model in substitute("tv", device), substitute("a1", device), *victims(device):
            with torch.no_grad():
                said = torch.cat([model(batch).argmax(1) for batch in images[rows].split(8)])
            rows = rows[said == labels[rows]]
        zoo.RESULTS.mkdir(exist_ok=True)
        torch.save(rows[:50].cpu(), file)
    rows = torch.load(file)
    return images[rows], labels[rows]


def bsr(model, images, labels, eps, half=False):
    from torchattack import BSR

    attack = BSR(model.requires_grad_(False), None, images.device, eps)
    torch.manual_seed(0)
    with torch.autocast(images.device.type, torch.bfloat16, enabled=half):
        return torch.cat(
            [attack(x[None], y[None]).detach() for x, y in zip(images, labels, strict=True)]
        )


def ours(model, images, labels, eps, method="transfer", **options):
    """With the substitute as the model too, so that no victim's time is in the figure."""
    return yoao.attack(model, images, labels, method=method, eps=eps, **options).adversarial


def transfer(weights, count, entrants, device):
    model, (images, labels) = substitute(weights, device), (p[:count] for p in photos(device))
    yield f"From resnet18.{weights}_in1k, {len(images)} photos", *VICTIMS, "Mean", "Seconds each"
    for name, (attack, levels, targeted) in entrants.items():
        targets = (labels + 500) % 1000
        start = time.perf_counter()
        found = attack(
            model, images, labels, levels / 255, **{"targets": targets} if targeted else {}
        )
        seconds = (time.perf_counter() - start) / len(images)
        assert (found - images).abs().max() < (levels + 0.01) / 255
        classes = targets if targeted else labels
        with torch.no_grad():
            said = [torch.cat([v(b).argmax(1) for b in found.split(8)]) for v in victims(device)]
        rates = [float(((answers == classes) == targeted).float().mean()) for answers in said]
        yield name, *(f"{r:.0%}" for r in rates), f"{sum(rates) / 4:.1%}", f"{seconds:.2f}"


class Counter:
    """The model as an outsider has it, in ONNX Runtime."""

    def __init__(self, model, images, labels_only):
        zoo.RESULTS.mkdir(exist_ok=True)
        path, axes = zoo.RESULTS / "victim.onnx", {"x": {0: "batch"}}
        example = (images[:2].cpu(),)
        torch.onnx.export(
            model.cpu(), example, path, input_names=["x"], dynamic_axes=axes, dynamo=False
        )
        self.model, self.labels_only, self.asked = yoao.load_model(path), labels_only, 0

    def __call__(self, images):
        self.asked += len(images)
        return self.model(images).argmax(1) if self.labels_only else self.model(images)


def counted(model, images, labels, labels_only, **options):
    service = Counter(model, images, labels_only)
    result = yoao.attack(service, images, labels, batch_size=32, **options)
    assert service.asked == result.forwards.sum() and result.forwards.max() <= options["queries"]
    return result, score(model, images, result.adversarial, labels, result.norm)


def foolbox_hopskipjump(model, images, labels, queries):
    """Foolbox has no cap, so this keeps each input's nearest example among its first queries."""
    import foolbox

    service, nearest = Counter(model, images, False), torch.full((len(images),), math.inf)

    class Watched(torch.nn.Module):
        def forward(self, x):
            if service.asked >= queries * len(images):
                raise StopIteration
            logits = torch.tensor(service(x))
            assert len(x) == len(images)
            fooled, distances = logits.argmax(1) != labels, (x - images).flatten(1).norm(dim=1)
            nearest.copy_(nearest.minimum(distances.where(fooled, math.inf)))
            return logits

    # Its own start from noise asks about some inputs only, so it is given another class's input.
    with torch.no_grad():
        said = model(images).argmax(1)
    starts = torch.stack([images[said != label][0] for label in labels])
    torch.manual_seed(0)
    wrapped = foolbox.PyTorchModel(Watched().eval(), bounds=(0, 1), device="cpu")
    try:
        foolbox.attacks.HopSkipJumpAttack().run(wrapped, images, labels, starting_points=starts)
    except StopIteration:
        return nearest
    raise AssertionError("It stopped before the cap.")


def by_labels(build, count, start, entrants, peer, _device):
    model, images, labels = zoo.correctly_classified(build, count, start)
    tight = yoao.attack(model, images, labels, method="tight").distance.median()
    yield f"{build.__name__}, {len(images)} inputs", "Queries", "Median L2", "Against `tight`"
    yield "`tight`, white box", "", f"{tight:.3f}", ""
    for name, (method, helper, queries) in entrants.items():
        options = {"method": method, "substitute": helper and helper(), "queries": queries}
        median = counted(model, images, labels, True, **options)[1]["median"]
        yield name, f"{queries:,}", f"{median:.3f}", f"{median / tight:.2f}"
    if peer:
        median = foolbox_hopskipjump(model, images, labels, 1000).median()
        yield "Foolbox's HopSkipJump, on floats", "1,000", f"{median:.3f}", f"{median / tight:.2f}"


def by_scores(_device):
    model, images, labels = zoo.correctly_classified(zoo.resnet56, 100, FIRST_IMAGE)
    yield f"Linf 8/255, {len(images)} inputs, 1,000 queries at most", "Fooled", "Mean queries"
    for name, (method, helper) in {
        "`square`": ("square", None), "`score`": ("score", None),
        "`score`, with LeNet": ("score", zoo.cifar_lenet()),
        "`score`, with ResNet-20": ("score", zoo.resnet20()),
    }.items():  # fmt: skip
        options = {"method": method, "substitute": helper, "eps": 8 / 255, "queries": 1000}
        result, found = counted(model, images, labels, False, **options)
        yield name, f"{found['saved']:.1%}", f"{result.forwards.float().mean():.1f}"


USUAL, LONG = (ours, 16, False), (partial(ours, steps=200), 16, False)
TI = partial(ours, method="tifgsm")
BENCHMARKS = {
    "black-box/transfer/tv": partial(
        transfer, "tv", 30, {"`transfer`": USUAL, "torchattack's BSR": (bsr, 16, False)}
    ),
    "black-box/transfer/a1": partial(transfer, "a1", 15, {
        "`transfer`": USUAL, "torchattack's BSR, in bfloat16": (partial(bsr, half=True), 16, False),
    }),
    "black-box/transfer/long": partial(transfer, "tv", 15, {"`transfer`, 200 steps": LONG}),
    "black-box/transfer/others": partial(transfer, "tv", 10, {
        "`tifgsm`": (TI, 16, False), "`transfer`, 4/255": (ours, 4, False),
        "`tifgsm`, 4/255": (TI, 4, False),
        "`transfer`, targeted, 100 steps": (partial(ours, steps=100), 16, True),
    }),
    "black-box/labels/cifar": partial(by_labels, zoo.resnet56, 32, FIRST_IMAGE, {
        "`decision`, with ResNet-20": ("decision", zoo.resnet20, 100),
        "`decision`, with LeNet": ("decision", zoo.cifar_lenet, 1000),
        "`decision`": ("decision", None, 1000), "`hopskipjump`": ("hopskipjump", None, 1000),
    }, True),
    "black-box/labels/few-queries": partial(by_labels, zoo.resnet56, 100, FIRST_IMAGE, {
        "`decision`, with ResNet-20": ("decision", zoo.resnet20, 100),
    }, False),
    "black-box/labels/imagenet": partial(by_labels, zoo.resnet18, 5, FIRST_PHOTO, {
        "`decision`": ("decision", None, 1000),
    }, False),
    "black-box/scores": by_scores,
}  # fmt: skip
