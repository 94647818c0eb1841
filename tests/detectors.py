"""Small detectors: one whose right answers are known, and untrained ones of the real classes."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD
from torchvision.ops import MultiScaleRoIAlign, box_convert
from torchvision.transforms.functional import to_pil_image

SPEC = f"{__file__}:Quarters"
CORNERS = torch.tensor([[0, 0, 1, 1], [1, 0, 2, 1], [0, 1, 1, 2], [1, 1, 2, 2]]) / 2


class Quarters(nn.Module):
    """A quarter holds a red, green or blue object where that colour's mean is over a half."""

    class_names = "red", "green", "blue"

    def __init__(self, candidates=True):
        super().__init__()
        self.slope, self.candidates = nn.Parameter(torch.tensor(40.0)), candidates

    def forward(self, images):
        return [self.detect(image) for image in images]

    def detect(self, image):
        logits = self.slope * (F.adaptive_avg_pool2d(image, 2).flatten(1).T - 0.5)
        boxes = CORNERS * torch.tensor([image.shape[2], image.shape[1]] * 2)
        rows, labels = (logits > -2.9).nonzero().T
        found = {"boxes": boxes[rows], "labels": labels, "scores": logits[rows, labels].sigmoid()}
        return found | (
            {"candidate_boxes": boxes, "candidate_logits": logits} if self.candidates else {}
        )


def scene(objects, height=8, width=12):
    """`objects` maps a quarter to its class. It is 20 levels over a half, and the rest under."""
    levels = torch.full((3, 4), 107.0)
    for quarter, label in objects.items():
        levels[label, quarter] = 147 + quarter
    return F.interpolate(levels.view(1, 3, 2, 2), (height, width))[0] / 255


def seen(model, image, threshold=0.5):
    """The quarter and class of each detection."""
    with torch.no_grad():
        found = model([image])[0]
    shares = found["boxes"] / torch.tensor([image.shape[2], image.shape[1]] * 2)
    quarters = (2 * shares[:, 0] + 4 * shares[:, 1]).round().long()
    kept = found["scores"] > threshold
    return set(zip(quarters[kept].tolist(), found["labels"][kept].tolist(), strict=True))


def write_coco(folder, images, annotations, categories):
    """Writes folder/N.png and folder.json. `categories` has the id and name of each label."""
    Path(folder).mkdir()
    records, entries = [], []
    for number, (image, own) in enumerate(zip(images, annotations, strict=True)):
        to_pil_image((255 * image).round().byte()).save(f"{folder}/{number}.png")
        height, width = image.shape[1:]
        records.append(
            {"id": 7 * number, "file_name": f"{number}.png", "height": height, "width": width}
        )
        boxes = box_convert(own["boxes"], "xyxy", "xywh").tolist()
        for place, (box, label) in enumerate(zip(boxes, own["labels"].tolist(), strict=True)):
            entries.append({
                "id": len(entries) + 1, "image_id": 7 * number, "bbox": box,
                "area": box[2] * box[3],
                "category_id": categories[label][0], "iscrowd": int(place in own.get("crowds", ())),
            })  # fmt: skip
    listed = [{"id": key, "name": name} for key, name in categories]
    content = {"info": {}, "images": records, "annotations": entries, "categories": listed}
    Path(f"{folder}.json").write_text(json.dumps(content))


def backbone():
    network = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 4, 1),
        nn.ReLU(),
    )
    network.out_channels = 32
    return network


def of_family(name):
    torch.manual_seed(0)
    anchors, sizes = AnchorGenerator(((16,),), ((1.0,),)), {"min_size": 48, "max_size": 64}
    if name == "FasterRCNN":
        pool = MultiScaleRoIAlign(["0"], 2, 1)
        model = detection.FasterRCNN(
            backbone(), 4, rpn_anchor_generator=anchors, box_roi_pool=pool, **sizes
        )
    elif name == "SSD":
        (network := backbone()).out_channels = [32]
        model = SSD(network, DefaultBoxGenerator([[2]], scales=[0.3, 0.5]), (48, 48), 4)
    else:
        model = getattr(detection, name)(backbone(), 4, anchor_generator=anchors, **sizes)
    # Untrained heads give all candidates nearly one score.
    head = model.roi_heads.box_predictor.cls_score if name == "FasterRCNN" else None
    for layer in (head or model.head.classification_head).modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight).data *= 1.5
            nn.init.zeros_(layer.bias)
    return model.eval()


def faster_rcnn():
    return of_family("FasterRCNN")


def fcos():
    return of_family("FCOS")


def from_transformers(name, folder):
    """Saved with its processor, as a user's fine-tuned model would be."""
    import transformers as hf

    torch.manual_seed(0)
    if name == "Yolos":
        config = hf.YolosConfig(
            hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
            image_size=[48, 48], num_detection_tokens=6, num_labels=4, initializer_range=0.3,
        )  # fmt: skip
    else:
        body = hf.ResNetConfig(
            embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], out_indices=[2]
        )
        config = getattr(hf, f"{name}Config")(
            backbone_config=body, backbone=None, use_timm_backbone=False,
            use_pretrained_backbone=False,
            d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32,
            num_queries=6, num_labels=4, init_std=0.2,
        )  # fmt: skip
    getattr(hf, f"{name}ForObjectDetection")(config).save_pretrained(folder)
    size = {"shortest_edge": 48, "longest_edge": 80}
    getattr(hf, f"{name}ImageProcessor")(size=size).save_pretrained(folder)
    return f"hf:{folder}"
