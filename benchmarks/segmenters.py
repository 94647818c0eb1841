"""Two segmenters that are fitted here, with their data. Each function is also a SPEC."""

import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as T

import yoao
import zoo

PHOTO_SIDE, PATCH, SCENE_SIDE = 112, 14, 40
IGNORED, COCO_CLASSES = 255, 28  # the background, and the 27 categories that the photos hold
HARDENED_AT = 0.1


class Dino(nn.Module):
    """DINOv2-small's embedding: the class token."""

    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.standardize = zoo.Standardize(*zoo.IMAGENET_STATISTICS)
        self.network = AutoModel.from_pretrained("facebook/dinov2-small")

    def tokens(self, x):
        return self.network(self.standardize(x)).last_hidden_state

    def forward(self, x):
        return self.tokens(x)[:, 0]


class DinoSegmenter(Dino):
    """A linear head on each patch's token, enlarged to the pixels."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(384, COCO_CLASSES)

    def forward(self, x):
        logits = self.head(self.tokens(x)[:, 1:]).mT.unflatten(2, (x.shape[2] // PATCH, -1))
        return F.interpolate(logits, x.shape[2:], mode="bilinear")


def coco_photos():
    """Each photo at its own size, with its class map. They are read without yoao."""
    from pycocotools.coco import COCO

    coco = COCO(zoo.data_root() / "coco" / "annotations.json")
    used = sorted({entry["category_id"] for entry in coco.anns.values()})
    for key, record in sorted(coco.imgs.items()):
        classes = np.zeros((record["height"], record["width"]), np.uint8)
        for entry in sorted(coco.imgToAnns[key], key=lambda entry: -entry["area"]):
            label = IGNORED if entry["iscrowd"] else 1 + used.index(entry["category_id"])
            classes[coco.annToMask(entry) > 0] = label
        photo = Image.open(zoo.data_root() / "coco" / "images" / record["file_name"])
        yield T.pil_to_tensor(photo.convert("RGB")), torch.tensor(classes)[None]


def cropped(photo, classes, box):
    size, nearest = [PHOTO_SIDE] * 2, T.InterpolationMode.NEAREST_EXACT
    classes = T.resized_crop(classes, *box, size, nearest)[0].long()
    return T.resized_crop(photo, *box, size) / 255, classes


def coco(rows):
    """The photos' central squares."""
    pairs = []
    for photo, classes in list(coco_photos())[rows]:
        height, width = photo.shape[1:]
        side = min(height, width)
        pairs.append(
            cropped(photo, classes, ((height - side) // 2, (width - side) // 2, side, side))
        )
    return tuple(map(torch.stack, zip(*pairs, strict=True)))


def dino_segmenter():
    """The head is fitted to eight random crops of each of the 20 photos."""
    model = DinoSegmenter().eval()
    coco = json.loads((zoo.data_root() / "coco" / "annotations.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    used = sorted({entry["category_id"] for entry in coco["annotations"]})
    model.class_names = ["background", *(names[key] for key in used)]
    if not (file := zoo.RESULTS / "dino_head.safetensors").exists():
        torch.manual_seed(0)
        crops = [
            cropped(photo, classes, RandomResizedCrop.get_params(photo, (0.3, 1), (0.75, 1.33)))
            for photo, classes in coco_photos()
            for _ in range(8)
        ]
        images, maps = map(torch.stack, zip(*crops, strict=True))
        with torch.no_grad():
            tokens = torch.cat([model.tokens(x)[:, 1:] for x in images.split(16)]).flatten(0, 1)
        present = maps[:, None] == torch.arange(COCO_CLASSES).view(-1, 1, 1)
        shares = F.avg_pool2d(present.float(), PATCH).movedim(1, 3).flatten(0, 2)
        adam = torch.optim.AdamW(model.head.parameters(), 3e-3, weight_decay=0.1)
        for _ in range(200):
            adam.zero_grad()
            F.cross_entropy(model.head(tokens), shares).backward()
            adam.step()
        zoo.RESULTS.mkdir(exist_ok=True)
        save_file(model.head.state_dict(), file)
    model.head.load_state_dict(load_file(file))
    return model


def digit_maps(count, part="t10k", seed=0):
    """Four MNIST digits on an uneven grey ground. Ink has its digit's class, and the ground 10."""
    generator, half = torch.Generator().manual_seed(seed), SCENE_SIDE // 2
    digits, labels = zoo.mnist(slice(None), part)
    rows = torch.randint(len(digits), (4 * count,), generator=generator)
    ink = F.interpolate(digits[rows, :, 2:26, 2:26], half, mode="bilinear", antialias=True)
    classes = labels[rows].view(-1, 1, 1, 1).where(ink > 0.3, 10)

    def tiled(quarters):
        return (
            quarters.view(count, 2, 2, half, half).transpose(2, 3).reshape(count, 1, 2 * half, -1)
        )

    ground = 0.4 * torch.rand(count, 1, 5, 5, generator=generator)
    ground = F.interpolate(ground, SCENE_SIDE, mode="bilinear")
    return (255 * ground.lerp(torch.ones(()), tiled(ink))).round() / 255, tiled(classes)[:, 0]


class SmallSegmenter(nn.Module):
    """A coarse path that tells the digits apart, and a fine one that finds their edges."""

    def __init__(self):
        super().__init__()

        def layer(inputs, outputs, stride=1):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

        self.fine = layer(1, 16)
        self.coarse = nn.Sequential(
            layer(16, 16, 2), layer(16, 32, 2), layer(32, 32), layer(32, 32), nn.Conv2d(32, 11, 1)
        )
        self.head = nn.Conv2d(16, 11, 1)

    def forward(self, x):
        fine = self.fine(x)
        return self.head(fine) + F.interpolate(self.coarse(fine), x.shape[2:], mode="bilinear")


def hardened_segmenter():
    torch.manual_seed(0)
    model = SmallSegmenter()
    if not (file := zoo.RESULTS / "digit_segmenter.safetensors").exists():
        yoao.train(
            model, *digit_maps(4000, "train"), task=yoao.tasks.Segmentation(), eps=HARDENED_AT,
            epochs=4, batch_size=32, held_out=32,
        )  # fmt: skip
        zoo.RESULTS.mkdir(exist_ok=True)
        save_file(model.state_dict(), file)
    model.load_state_dict(load_file(file))
    return model.eval()
