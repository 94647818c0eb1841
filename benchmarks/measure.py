"""Scores adversarial images without trusting whoever made them."""

import io
import math

import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}


def through_png(images):
    def reload(image):
        file = io.BytesIO()
        pixels = (image.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2)
        Image.fromarray(pixels.cpu().numpy()).save(file, "PNG")
        return pil_to_tensor(Image.open(file)) / 255

    return torch.stack([reload(image) for image in images]).to(images.device)


@torch.no_grad()
def score(model, images, adversarial, classes, norm, targeted=False):
    """`classes` holds the targets if `targeted`, else the labels."""

    def fooled(candidates):
        predicted = torch.cat([model(batch).argmax(1) for batch in candidates.split(16)])
        return (predicted == classes) == targeted

    success = fooled(adversarial)
    distance = (adversarial - images).flatten(1).norm(p=ORDERS[norm], dim=1)
    distance = distance.where(success, math.inf)
    return {
        "success": success.float().mean().item(),
        "saved": fooled(through_png(adversarial)).float().mean().item(),
        "distances": distance,
        "median": distance.median().item(),
    }
