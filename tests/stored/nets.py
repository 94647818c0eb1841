"""The models of the stored runs. Their weights come from no random generator."""

import time

import torch
from torch import nn


def classifier(phase=0.0):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, 3))
    for weight in model.parameters():
        numbers = (torch.arange(weight.numel()) ** 2 * 37 % 129 - 64 + phase) / 128
        weight.data = numbers.view_as(weight)
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    model[3].bias.data.zero_()
    return model.eval()


def other():
    return classifier(phase=2.0)


class Slow(nn.Module):
    """Dear enough to be worth caching."""

    def __init__(self):
        super().__init__()
        self.network = classifier()

    def forward(self, x):
        time.sleep(0.005)
        return self.network(x)


class Halves(nn.Module):
    """Each half of a picture holds an object of the colour whose mean there is over a half."""

    class_names = "red", "green", "blue"

    def forward(self, images):
        return [self.detect(image) for image in images]

    def detect(self, image):
        logits = 40 * (nn.functional.adaptive_avg_pool2d(image, (1, 2)).flatten(1).T - 0.5)
        boxes = torch.tensor([[0.0, 0, 4, 4], [4, 0, 8, 4]])
        rows, labels = (logits > -2.9).nonzero().T
        found = {"boxes": boxes[rows], "labels": labels, "scores": logits[rows, labels].sigmoid()}
        return found | {"candidate_boxes": boxes, "candidate_logits": logits}
