"""Adapters that give detectors one calling convention, which docs/detectors.md describes.

It is torchvision's, with two more outputs: the candidates before any threshold or suppression.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoao.core.bypass import with_gradient_of
from yoao.core.errors import InputError, brief
from yoao.models.pretrained import Pretrained

Targets = Sequence[dict[str, Tensor]]


def log_odds_of_softmax(logits: Tensor) -> Tensor:
    """log(p / (1 − p)) for each class, exact even where p rounds to 1."""
    top = logits.argmax(-1, keepdim=True)
    log_p = logits.log_softmax(-1)
    rest = log_p.scatter(-1, top, -1e4)
    return log_p - (-rest.exp()).log1p().scatter(-1, top, rest.logsumexp(-1, keepdim=True))


def without_background(log_odds: Tensor) -> Tensor:
    return F.pad(log_odds[..., 1:], (1, 0), value=-math.inf)


def channels_last(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """The same values in the memory order in which convolutions are fastest."""
    return inputs[0].contiguous(memory_format=torch.channels_last)


def family_of(model: object) -> str | None:
    """Which of torchvision's kinds of detector this is, if any."""
    if detection := sys.modules.get("torchvision.models.detection"):
        for name in "FasterRCNN", "RetinaNet", "FCOS", "SSD":
            if isinstance(model, getattr(detection.ssd if name == "SSD" else detection, name)):
                return name
    return None


class TorchvisionDetector(nn.Module):
    """The detections are the network's own; hooks read the candidates off the same pass."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.family = network, family_of(network)
        self.training = network.training
        self.class_names = getattr(network, "class_names", None)

    def forward(self, images: list[Tensor], targets: Targets | None = None) -> Any:
        two_stages = self.family == "FasterRCNN"
        if targets is not None:
            if two_stages and (
                (heads := self.network.roi_heads).has_mask() or heads.has_keypoint()
            ):
                raise InputError(
                    "Training on boxes alone would spoil this model's masks or keypoints; "
                    "train a detector that has neither."
                )
            return self.network(images, targets)
        parts = ("roi_heads", "roi_heads.box_predictor") if two_stages else ("head",)
        calls: dict[str, Any] = {}

        def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            calls[name] = inputs if name == "roi_heads" else output

        with ExitStack() as hooks:
            for name in "transform", *parts, *(() if two_stages else ("anchor_generator",)):
                part = self.network.get_submodule(name)
                hooks.enter_context(part.register_forward_hook(partial(keep, name)))
            hooks.enter_context(self.network.backbone.register_forward_pre_hook(channels_last))
            found = self.network(images)
        candidates = self._second_stage(calls) if two_stages else self._one_stage(calls)
        sizes = calls["transform"][0].image_sizes
        for image, size, one, (boxes, logits) in zip(images, sizes, found, candidates, strict=True):
            seen, whole = (boxes.new_tensor([w, h, w, h]) for h, w in (size, image.shape[1:]))
            one["candidate_boxes"] = boxes.clamp(0 * seen, seen) * (whole / seen)
            one["candidate_logits"] = logits
        return found

    def _one_stage(self, calls: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
        head, coder = calls["head"], self.network.box_coder
        logits = head["cls_logits"]
        if self.family == "SSD":
            logits = without_background(log_odds_of_softmax(logits))
        elif self.family == "FCOS":  # The score is the geometric mean of class and centredness.
            log_p = ((F.logsigmoid(logits) + F.logsigmoid(head["bbox_ctrness"])) / 2) - 1e-12
            logits = log_p - (-log_p.expm1()).log()
        decode = coder.decode if self.family == "FCOS" else coder.decode_single
        boxes = map(decode, head["bbox_regression"], calls["anchor_generator"])
        return list(zip(boxes, logits, strict=True))

    def _second_stage(self, calls: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
        proposals, (logits, offsets) = calls["roi_heads"][1], calls["roi_heads.box_predictor"]
        logits = without_background(log_odds_of_softmax(logits))
        # Each class has its own box. The likeliest one's stands for all.
        offsets = offsets.unflatten(1, (-1, 4))[torch.arange(len(logits)), logits.argmax(1)]
        boxes = self.network.roi_heads.box_coder.decode_single(offsets, torch.cat(proposals))
        counts = [len(own) for own in proposals]
        return list(zip(boxes.split(counts), logits.split(counts), strict=True))


class HuggingFaceDetector(nn.Module):
    """Each image goes as 8-bit pixels through the real processor, just as its saved file would."""

    takes_exact_pixels = True  # It rounds them to the network's dtype for itself.

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__()
        self.network, self.processor, config = network, processor, network.config
        self.training = network.training
        names = [config.id2label.get(index, "N/A") for index in range(config.num_labels)]
        self.class_names = None if names[0] == "LABEL_0" else names

    def forward(self, images: list[Tensor], targets: Targets | None = None) -> Any:
        # Never padded to a common size, which would change the answers.
        prepared = [self._prepared(image) for image in images]
        if targets is None:
            return [self._detect(*one) for one in prepared]
        alike = defaultdict(list)  # They go together, for the sake of any batch norm.
        for (inputs, canvas), target in zip(prepared, targets, strict=True):
            alike[inputs["pixel_values"].shape].append((inputs, canvas, target))
        return {
            "loss": sum(len(group) * self._loss(group) for group in alike.values()) / len(images)
        }

    def _detect(self, inputs: dict[str, Tensor], canvas: Tensor) -> dict[str, Tensor]:
        from torchvision.ops import box_convert

        output = self.network(**inputs)
        (found,) = self.processor.post_process_object_detection(output, 0.0, canvas[None, 1:3])
        logits, boxes = output.logits[0].float(), output.pred_boxes[0].float()
        if logits.shape[1] > self.network.config.num_labels:  # The last class is "no object".
            logits = log_odds_of_softmax(logits)[:, :-1]
        boxes = box_convert(boxes, "cxcywh", "xyxy") * canvas
        found["scores"] = found["scores"].float()
        return found | {"candidate_boxes": boxes, "candidate_logits": logits}

    def _loss(self, group: list[tuple[dict[str, Tensor], Tensor, dict[str, Tensor]]]) -> Tensor:
        from torchvision.ops import box_convert

        labels = [
            {
                "class_labels": own["labels"],
                "boxes": box_convert(own["boxes"] / canvas, "xyxy", "cxcywh"),
            }
            for _, canvas, own in group
        ]
        batch = {name: torch.cat([inputs[name] for inputs, _, _ in group]) for name in group[0][0]}
        return self.network(**batch, labels=labels).loss

    def _prepared(self, image: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The network's inputs, and their width and height, twice, in the image's own pixels.

        Boxes are shares of that canvas, which includes any padding.
        """
        processor = self.processor
        pixels = (255 * image.detach().float()).round().byte().cpu()
        inputs = processor(pixels, return_tensors="pt", input_data_format="channels_first")
        inputs = {name: values.to(image.device) for name, values in inputs.items()}
        values = inputs["pixel_values"].to(self.network.dtype)
        height, width = size = values.shape[2:]
        if (filled := inputs.get("pixel_mask")) is not None:
            size = int(filled[0, :, 0].sum()), int(filled[0, 0].sum())
        if image.requires_grad:
            resized = F.interpolate(image[None], size, mode="bilinear", antialias=True)
            if processor.do_normalize:
                resized = resized / image.new_tensor(processor.image_std).view(-1, 1, 1)
            padded = F.pad(resized, (0, width - size[1], 0, height - size[0]))
            values = with_gradient_of(values, padded.to(values.dtype))
        layout = torch.contiguous_format if self.training else torch.channels_last
        canvas = [image.shape[2] * width / size[1], image.shape[1] * height / size[0]] * 2
        inputs["pixel_values"] = values.contiguous(memory_format=layout)
        return inputs, torch.tensor(canvas, device=image.device)


def is_detector(model: object) -> bool:
    """Whether it is of a kind that yoao knows. A user's own adapter cannot be told."""
    model = uncompiled(model)
    known = isinstance(model, TorchvisionDetector | HuggingFaceDetector) or family_of(model)
    return bool(known) or is_from_transformers(model)


def adapted(model: Any) -> Any:
    """The model in the common convention. A user's own adapter has it already."""
    if family_of(model := uncompiled(model)):
        return TorchvisionDetector(model)
    if is_from_transformers(model):
        from transformers import AutoImageProcessor

        try:
            processor = AutoImageProcessor.from_pretrained(
                model.name_or_path, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"This detector's image processor cannot be found ({brief(error)}); save both into "
                "one folder with save_pretrained, and load that as hf:FOLDER."
            ) from error
        return HuggingFaceDetector(model, processor)
    if isinstance(model, Pretrained):
        raise InputError("This model is a classifier; use attack, or name a detector.")
    if not callable(model):
        raise InputError(f"The detector is a {type(model).__name__}; pass a module or a function.")
    return model


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def is_from_transformers(model: object) -> bool:
    names = (kind.__name__ for kind in type(model).__mro__)
    return hasattr(model, "config") and any(name.endswith("ForObjectDetection") for name in names)
