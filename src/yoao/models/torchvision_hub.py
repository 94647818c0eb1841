"""torchvision's classifiers, detectors and segmenters, with their preprocessing and class names."""

from collections.abc import Collection
from typing import Any

from torch import nn

from yoao.core.errors import InputError
from yoao.core.preprocessing import Preprocessing
from yoao.models.hubs import fetching, imagenet_ids
from yoao.models.pretrained import Pretrained
from yoao.models.purpose import AS_TRAINED, Purpose
from yoao.models.weights import Weights


def from_torchvision(
    name: str, checkpoint: Weights | None, purpose: Purpose = AS_TRAINED
) -> nn.Module:
    """`name` may choose the weights, as in resnet50.IMAGENET1K_V1."""
    from torchvision import models, transforms

    purpose.refuse_classes(f"torchvision:{name}")
    if purpose.encodes:
        raise InputError(
            f"torchvision:{name} is no encoder; choose a timm: or hf: model, such as "
            "timm:resnet50.tv_in1k, which has torchvision's weights."
        )
    architecture, _, tag = name.partition(".")
    detects = architecture in models.list_models(models.detection)
    segments = architecture in models.list_models(models.segmentation)
    if not (detects or segments) and architecture not in models.list_models(models):
        raise InputError(
            f"torchvision has no classifier, detector or segmenter {architecture!r}; "
            "torchvision.models.list_models() lists the names."
        )
    choices = models.get_model_weights(architecture).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        raise InputError(
            f"{architecture} has no weights {tag!r}; choose from {', '.join(choices)}."
        )
    names = weights.meta["categories"]

    def build(count: int | None) -> nn.Module:
        nonlocal names
        names, count = None if count else names, count or len(weights.meta["categories"])
        return as_published(architecture, weights, count, checkpoint.tensors if checkpoint else {})

    with fetching(f"torchvision:{name}", None if checkpoint else "download.pytorch.org"):
        network = (
            checkpoint.fitted(build)
            if checkpoint
            else models.get_model(architecture, weights=weights)
        )
    if detects:
        network.class_names = names
        return network.eval()
    own = weights.transforms()
    (short,), (side,) = own.resize_size, own.resize_size if segments else own.crop_size
    steps = transforms.Resize(short, own.interpolation), transforms.CenterCrop(side)
    preprocessing = Preprocessing(
        (3, side, side),
        transforms.Compose([*steps, transforms.PILToTensor()]),
        f"{own.interpolation.value} resize to {short} and center crop to {side} x {side}",
    )
    model = Pretrained(
        network, (own.mean, own.std), preprocessing, names, imagenet_ids(names or ())
    )
    model.task = "segmentation" if segments else None
    return model


def as_published(architecture: str, weights: Any, count: int, names: Collection[str]) -> nn.Module:
    """torchvision builds some networks otherwise when it loads their weights, and a checkpoint
    that was fine-tuned from those needs the same. `names` are its tensors'."""
    from timm.layers import freeze_batch_norm_2d
    from torchvision import models
    from torchvision.models.detection._utils import overwrite_eps

    options: dict[str, Any] = {"num_classes": count}
    if architecture in ("googlenet", "inception_v3"):
        auxiliary = any("aux" in name.lower() for name in names)
        options |= {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
    elif architecture.startswith("vit_"):
        options["image_size"] = weights.meta["min_size"][0]
    elif architecture not in models.list_models(models):
        options["weights_backbone"] = None
    if any("aux_classifier." in name for name in names):
        options["aux_loss"] = True
    network = models.get_model(architecture, **options)
    counted = any(name.endswith("num_batches_tracked") for name in names)
    detects = architecture in models.list_models(models.detection)
    if detects and names and not counted:  # Frozen batch norm keeps no count.
        freeze_batch_norm_2d(network.backbone)
        if architecture.endswith("resnet50_fpn") and not architecture.startswith("fcos"):
            overwrite_eps(network, 0.0)
    return network
