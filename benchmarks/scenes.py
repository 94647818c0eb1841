"""Scenes made of MNIST digits, and a small detector for them, of torchvision's own classes."""

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import masks_to_boxes

SIDE = 64


def digit_scenes(digits, labels, count, seed=0):
    """Each has one to four digits of random sizes, in its quarters. Also gives the annotations."""
    generator = torch.Generator().manual_seed(seed)

    def draw(low, high):
        return int(torch.randint(low, high, (), generator=generator))

    images, annotations, half = torch.zeros(count, 1, SIDE, SIDE), [], SIDE // 2
    for image in images:
        boxes, classes = [], []
        for quarter in torch.randperm(4, generator=generator)[: draw(1, 5)].tolist():
            row, size = draw(0, len(digits)), draw(22, half + 1)
            digit = F.interpolate(digits[row, None], size, mode="bilinear")[0]
            top, left = (half * part + draw(0, half - size + 1) for part in divmod(quarter, 2))
            image[:, top : top + size, left : left + size] = digit
            corner = torch.tensor([left, top, left + 1, top + 1])
            boxes.append(masks_to_boxes(digit > 0.3)[0] + corner)
            classes.append(labels[row])
        annotations.append({"boxes": torch.stack(boxes), "labels": torch.stack(classes)})
    return (255 * images).round() / 255, annotations


def backbone(width=64):
    layers, before = [], 1
    for channels, stride in (width // 4, 2), (width // 2, 2), (width, 2), (width, 1):
        layers += [nn.Conv2d(before, channels, 3, stride, 1, bias=False), nn.BatchNorm2d(channels)]
        layers, before = [*layers, nn.ReLU()], channels
    network = nn.Sequential(*layers)
    network.out_channels = width
    return network


def small_fcos():
    return FCOS(
        backbone(), 10, SIDE, SIDE, [0.0], [1.0], AnchorGenerator(((8,),), ((1.0,),)),
        FCOSHead(64, 1, 10, num_convs=1), score_thresh=0.05,
    )  # fmt: skip
