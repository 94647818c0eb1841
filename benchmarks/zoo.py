"""Published models and test sets for benchmarks and tests, read from the folder in YOAO_DATA.

Each model function is also a SPEC: `--model benchmarks/zoo.py:resnet20`.
docs/benchmarks.md lists the files and their makers.
"""

import csv
import gzip
import os
from collections import OrderedDict
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RESULTS = Path(__file__).parent / "results"


def data_root():
    return Path(os.environ["YOAO_DATA"])


class Standardize(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, x):
        return (x - self.mean) / self.std


class PaddedBlock(nn.Module):
    """He et al. 2016, option A: a shortcut that changes shape has no weights."""

    def __init__(self, inputs, outputs, centred=True):
        super().__init__()
        self.added = outputs - inputs
        self.in_front = self.added // 2 if centred else 0
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.added:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.in_front, self.added - self.in_front))
        return F.relu(out + x)


class PlainBlock(nn.Module):
    def __init__(self, inputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, 32, 3, stride, 1)
        self.conv2 = nn.Conv2d(32, 32, 3, 1, 1)
        self.shortcut = nn.Sequential(*([nn.Conv2d(inputs, 32, 1, stride)] if stride > 1 else []))

    def forward(self, x):
        return F.relu(self.conv2(F.relu(self.conv1(x))) + self.shortcut(x))


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def trained(network, name, statistics=None):
    weights = load_file(data_root() / "models" / f"{name}.safetensors")
    network.load_state_dict(weights)
    return (nn.Sequential(Standardize(*statistics), network) if statistics else network).eval()


def cifar_resnet(blocks, centred=True):
    def stage(inputs, outputs):
        return nn.Sequential(
            *(PaddedBlock(outputs if i else inputs, outputs, centred) for i in range(blocks))
        )

    return chain(
        conv1=nn.Conv2d(3, 16, 3, 1, 1, bias=False), bn1=nn.BatchNorm2d(16), relu=nn.ReLU(),
        layer1=stage(16, 16), layer2=stage(16, 32), layer3=stage(32, 64),
        pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), linear=nn.Linear(64, 10),
    )  # fmt: skip


def resnet20():
    return trained(cifar_resnet(3), "cifar10_resnet20", IMAGENET_STATISTICS)


def resnet56():
    return trained(cifar_resnet(9), "cifar10_resnet56", IMAGENET_STATISTICS)


def resnet20_pgd():
    return trained(cifar_resnet(3, centred=False), "cifar10_resnet20_pgd")


class NoisyWeights:
    """Parametric noise injection (He, Rakin and Fan 2019), as a forward pass for one layer."""

    def __init__(self, layer):
        self.layer, layer.alpha_w = layer, nn.Parameter(torch.zeros(1))

    def __call__(self, x):
        layer, weight = self.layer, self.layer.weight
        weight = weight + layer.alpha_w * weight.std() * torch.randn_like(weight)
        if isinstance(layer, nn.Linear):
            return F.linear(x, weight, layer.bias)
        return F.conv2d(x, weight, layer.bias, layer.stride, layer.padding)


def resnet20_pni():
    network = cifar_resnet(3, centred=False)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.forward = NoisyWeights(layer)
    return trained(network, "cifar10_resnet20_pni")


def resnet4b():
    network = chain(
        conv1=nn.Conv2d(3, 16, 3, 2, 1), relu1=nn.ReLU(),
        layer1=nn.Sequential(PlainBlock(16, 2), PlainBlock(32, 1)),
        layer2=nn.Sequential(PlainBlock(32, 2), PlainBlock(32, 1)),
        flatten=nn.Flatten(), linear1=nn.Linear(512, 100), relu2=nn.ReLU(),
        linear2=nn.Linear(100, 10),
    )  # fmt: skip
    statistics = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
    return trained(network, "cifar10_resnet4b", statistics)


def cifar_lenet():
    network = chain(
        conv1=nn.Conv2d(3, 6, 5), relu1=nn.ReLU(), pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(6, 16, 5), relu2=nn.ReLU(), pool2=nn.MaxPool2d(2), flatten=nn.Flatten(),
        fc1=nn.Linear(400, 120), relu3=nn.ReLU(), fc2=nn.Linear(120, 84), relu4=nn.ReLU(),
        fc3=nn.Linear(84, 10),
    )  # fmt: skip
    mean, std = (125.307, 122.95, 113.865), (62.9932, 62.0887, 66.7048)
    return trained(network, "cifar10_lenet", ([m / 255 for m in mean], [s / 255 for s in std]))


def mnist_lenet():
    network = chain(
        conv1=nn.Conv2d(1, 32, 3, 1, 1), relu1=nn.ReLU(), pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(32, 64, 3, 1, 1), relu2=nn.ReLU(), pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(), linear1=nn.Linear(3136, 200), relu3=nn.ReLU(),
        linear2=nn.Linear(200, 10),
    )  # fmt: skip
    return trained(network, "mnist_lenet")


def mnist_trades():
    features = chain(
        conv1=nn.Conv2d(1, 32, 3), relu1=nn.ReLU(),
        conv2=nn.Conv2d(32, 32, 3), relu2=nn.ReLU(), pool1=nn.MaxPool2d(2),
        conv3=nn.Conv2d(32, 64, 3), relu3=nn.ReLU(),
        conv4=nn.Conv2d(64, 64, 3), relu4=nn.ReLU(), pool2=nn.MaxPool2d(2),
    )  # fmt: skip
    classifier = chain(
        fc1=nn.Linear(1024, 200), relu1=nn.ReLU(), fc2=nn.Linear(200, 200), relu2=nn.ReLU(),
        fc3=nn.Linear(200, 10),
    )  # fmt: skip
    network = chain(feature_extractor=features, flatten=nn.Flatten(), classifier=classifier)
    return trained(network, "mnist_trades")


def two_convolutions(channels, features):
    return nn.Sequential(
        nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(),
        nn.Flatten(), nn.Linear(features, 100), nn.ReLU(), nn.Linear(100, 10),
    )  # fmt: skip


def mnist_fast_fgsm():
    return trained(two_convolutions(1, 1568), "mnist_fast_fgsm")


def cifar_convex_l2():
    statistics = IMAGENET_STATISTICS[0], (0.225,) * 3
    return trained(two_convolutions(3, 2048), "cifar10_convex_l2", statistics)


class PreActBlock(nn.Module):
    """He et al. 2016, "Identity Mappings in Deep Residual Networks"."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.rest = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False),
            nn.BatchNorm2d(outputs), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )  # fmt: skip
        self.shortcut = nn.Conv2d(inputs, outputs, 1, 2, bias=False) if outputs > inputs else None

    def forward(self, x):
        out = self.first(x)
        return self.rest(out) + (self.shortcut(out) if self.shortcut else x)


def preact_resnet18():
    """Untrained, for CIFAR-10."""
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    return nn.Sequential(
        Standardize(*IMAGENET_STATISTICS), nn.Conv2d(3, 64, 3, 1, 1, bias=False),
        *(PreActBlock(*pair) for pair in pairwise(widths)),
        nn.BatchNorm2d(512), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10),
    )  # fmt: skip


def imagenet_model(name, statistics=IMAGENET_STATISTICS):
    import timm  # Here, so that the small models start quickly.

    network = timm.create_model(name, pretrained=True)
    return nn.Sequential(Standardize(*statistics), network).eval()


def resnet18():
    return imagenet_model("resnet18.tv_in1k")


def vgg16():
    return imagenet_model("vgg16.tv_in1k")


def vit_tiny():
    return imagenet_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", ((0.5,) * 3, (0.5,) * 3))


def convnext_atto():
    return imagenet_model("convnext_atto.d2_in1k")


def mobilenetv3():
    return imagenet_model("mobilenetv3_small_100.lamb_in1k")


def resnet50_a1():
    return imagenet_model("resnet50.a1_in1k")


class Logits(nn.Module):
    def __init__(self, name):
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        super().__init__()
        processor = AutoImageProcessor.from_pretrained(name)
        self.standardize = Standardize(processor.image_mean, processor.image_std)
        self.network = AutoModelForImageClassification.from_pretrained(name)

    def forward(self, x):
        return self.network(self.standardize(x)).logits


def resnet50():
    return Logits("microsoft/resnet-50").eval()


def vit():
    return Logits("google/vit-base-patch16-224").eval()


def trained_here(model, name, data, passes):
    """Kept with the results, as it is trained only once."""
    if not (file := RESULTS / f"{name}.safetensors").exists():
        (images, labels), adam = data(), torch.optim.Adam(model.parameters())
        for rows in passes * torch.randperm(len(images)).split(100):
            adam.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            adam.step()
        RESULTS.mkdir(exist_ok=True)
        save_file(model.state_dict(), file)
    model.load_state_dict(load_file(file))
    return model.eval()


def mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    return trained_here(model, "mlp", lambda: mnist(slice(None), "train"), 2)


def three_layers(name, activation):
    torch.manual_seed(0)
    layers = [Standardize(*IMAGENET_STATISTICS)]
    for inputs, outputs in pairwise((3, 16, 32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), *activation(outputs)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))
    return trained_here(model, name, cifar10_training, 5)


def small_cnn():
    return three_layers("small_cnn", lambda channels: [nn.ReLU()])


def gelu_cnn():
    return three_layers("gelu_cnn", lambda channels: [nn.GroupNorm(4, channels), nn.GELU()])


# The test sets are read without yoao, so that a fault in its loaders cannot flatter it.


def cifar10(rows, name="test.npz"):
    with np.load(data_root() / "cifar10" / name) as file:
        images, labels = torch.tensor(file["images"][rows]), torch.tensor(file["labels"][rows])
    return images.permute(0, 3, 1, 2).contiguous() / 255, labels


def cifar10_training():
    files = sorted((data_root() / "cifar10").glob("train-*.npz"))
    return map(torch.cat, zip(*(cifar10(slice(None), file.name) for file in files), strict=True))


def mnist(rows, part="t10k"):
    def read(name, header):
        content = gzip.decompress((data_root() / "mnist" / name).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    labels = read(f"{part}-labels-idx1-ubyte.gz", 8)
    return torch.tensor(images[rows]) / 255, torch.tensor(labels[rows]).long()


def imagenet(rows):
    from torchvision import transforms as T

    with (data_root() / "imagenet_classes.csv").open() as file:
        index = {row["wnid"]: int(row["index"]) for row in csv.DictReader(file)}
    files = sorted((data_root() / "imagenet").glob("*/*.JPEG"))[rows]
    prepare = T.Compose([T.Resize(256), T.CenterCrop(224), T.ToTensor()])
    images = torch.stack([prepare(Image.open(file).convert("RGB")) for file in files])
    return images, torch.tensor([index[file.parent.name] for file in files])


TEST_SETS = {
    resnet20: cifar10, resnet56: cifar10, resnet4b: cifar10, cifar_lenet: cifar10,
    mnist_lenet: mnist, mnist_trades: mnist, mnist_fast_fgsm: mnist, cifar_convex_l2: cifar10,
    resnet18: imagenet, vgg16: imagenet, resnet50: imagenet, vit: imagenet, mlp: mnist,
    resnet20_pgd: cifar10, resnet20_pni: cifar10, vit_tiny: imagenet, convnext_atto: imagenet,
    mobilenetv3: imagenet, resnet50_a1: imagenet, small_cnn: cifar10, gelu_cnn: cifar10,
}  # fmt: skip


def correctly_classified(build, count, start=0):
    """A model, and those of `count` test images that it gets right, with their labels."""
    model = build()
    images, labels = TEST_SETS[build](slice(start, start + count))
    with torch.no_grad():
        right = torch.cat([model(batch).argmax(1) for batch in images.split(16)]) == labels
    return model, images[right], labels[right]
