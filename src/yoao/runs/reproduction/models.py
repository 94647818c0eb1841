"""The paper's models, trained here and kept for the next run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoao.core.heap import reusing_freed_memory
from yoao.core.progress import progress_bar
from yoao.core.seeds import derived_seed, own_random_numbers
from yoao.data.imageset import ImageSet
from yoao.models.pretrained import Pretrained
from yoao.store.tensors import read_tensors, write_tensors
from yoao.training.loop import Loop, Schedule, memory_order

IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The authors normalise CIFAR-10 as ImageNet. Their MNIST norms fit plain pixels.
STATISTICS = {"cifar10": IMAGENET_STATISTICS, "mnist": ((0.0,), (1.0,))}
HELD_OUT = 1000  # the last training images, which say when to stop
CHECKS = 16  # of the held-out accuracy, spread evenly over a training


def resnet18(width: int) -> nn.Module:
    """With ImageNet's stem, as in the authors' checkpoint."""
    import timm

    channels = width, 2 * width, 4 * width, 8 * width
    return timm.create_model("resnet18", num_classes=10, channels=channels)


def vgg16(width: int) -> nn.Module:
    """CIFAR's usual form: batch norm, and one linear layer on the 1 x 1 map."""
    from torchvision.models.vgg import cfgs, make_layers

    features = make_layers([c if c == "M" else c * width // 64 for c in cfgs["D"]], True)
    for layer in features[1:]:
        # Layers that start as the identity let so deep a network learn within a part of an epoch.
        if isinstance(layer, nn.Conv2d):
            nn.init.dirac_(layer.weight[: layer.in_channels])
    return nn.Sequential(features, nn.Flatten(), nn.Linear(8 * width, 10))


def lenet(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, width, 5), nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.ReLU(),
        nn.Conv2d(width, 2 * width, 5), nn.MaxPool2d(2), nn.BatchNorm2d(2 * width), nn.ReLU(),
        nn.Flatten(), nn.Linear(32 * width, 128), nn.ReLU(), nn.Linear(128, 10),
    )  # fmt: skip


@dataclass(frozen=True)
class Architecture:
    title: str
    data: str
    build: Callable[[int], nn.Module]
    width: int
    accuracy: float  # at which training stops
    schedule: Schedule

    def narrow(self) -> "Architecture":
        """A quarter of the width, and so a sixteenth of the work."""
        longer = replace(self.schedule, steps=self.schedule.steps * 3 // 2)
        title = f"{self.title} at a quarter width"
        return replace(self, title=title, width=self.width // 4, schedule=longer)


RESNET = Architecture("ResNet-18", "cifar10", resnet18, 64, 0.6, Schedule(400, 128, 2e-3))
VGG = Architecture("VGG16", "cifar10", vgg16, 64, 0.6, Schedule(224, 64, 1e-3))
LENET = Architecture("LeNet", "mnist", lenet, 16, 0.995, Schedule(1600, 64, 4e-3))


def trained(
    architecture: Architecture,
    data: ImageSet,
    cache: Path,
    device: torch.device,
    seed: int,
    show: bool | None,
) -> Pretrained:
    """From `cache` if this architecture was trained on these images before."""
    schedule = replace(architecture.schedule, seed=seed)
    key = derived_seed(architecture.width, architecture.accuracy, schedule, data.digest())
    file = cache / f"{architecture.build.__name__}-{key:08x}.safetensors"
    with own_random_numbers(seed, device):
        model = Pretrained(
            architecture.build(architecture.width), STATISTICS[architecture.data]
        ).to(device)
        if not file.exists():
            with progress_bar(f"Training {architecture.title}", schedule.steps, show) as advance:
                train_until(model, data, architecture.accuracy, schedule, advance)
            write_tensors(file, model.state_dict())
    model.load_state_dict(read_tensors(file)[0])
    return model.eval()


def train_until(
    model: Pretrained,
    data: ImageSet,
    accuracy: float,
    schedule: Schedule,
    advance: Callable[[int], None],
) -> None:
    def answers(rows: list[int] | slice) -> tuple[Tensor, Tensor]:
        samples, device = data.read(rows), model.mean.device
        assert samples.labels is not None
        images = samples.inputs.to(device)
        images = images.contiguous(memory_format=memory_order(model, images))
        return model(images), samples.labels.to(device)

    held_out = min(HELD_OUT, len(data) // 5)
    loop = Loop(model, len(data) - held_out, schedule)
    with torch.no_grad(), reusing_freed_memory():
        for check in range(1, CHECKS + 1):
            model.train()
            before = loop.done
            loop.advance(lambda r: F.cross_entropy(*answers(r)), schedule.steps * check // CHECKS)
            advance(loop.done - before)
            model.eval()
            if check > CHECKS // 2:
                logits, labels = answers(slice(-held_out, None))
                if (logits.argmax(1) == labels).float().mean() >= accuracy:
                    return
