"""Published classifiers and detectors, each with its own preprocessing and class names."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from yoao.errors import InputError, brief
from yoao.models.detectors import HuggingFaceDetector
from yoao.models.pretrained import Preprocessing, Pretrained
from yoao.models.weights import Renewal, Weights


@contextmanager
def fetching(spec: str, host: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The weights of {spec} could not be fetched ({brief(error)}); "
            f"check the name and the connection to {host}."
        ) from error


def reach_hub(repository: str, *files: str | None) -> None:
    """Fails at once without a connection, where a download would retry for a minute."""
    import huggingface_hub as hub

    files = (*files, "model.safetensors", "pytorch_model.bin")
    if not any(file and hub.try_to_load_from_cache(repository, file) for file in files):
        hub.file_exists(repository, "model.safetensors")


def imagenet_ids(names: Sequence[str]) -> list[str] | None:
    """WordNet ids, if these are ImageNet's classes, with or without a background in front."""
    from timm.data import ImageNetInfo

    if len(names) not in (1000, 1001) or (names[-1000], names[-999]) != ("tench", "goldfish"):
        return None
    return [*names[:-1000], *ImageNetInfo("imagenet-1k").label_names()]


def from_timm(name: str, checkpoint: Weights | None) -> Pretrained:
    import timm
    from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config

    tagged = "." in name
    if ":" not in name and name not in timm.list_models(pretrained=tagged, include_tags=tagged):
        raise InputError(
            f"timm has no model {name!r}; timm.list_models(pretrained=True) lists the names."
        )
    network: Any
    with fetching(f"timm:{name}", "huggingface.co"):
        if checkpoint:
            network = checkpoint.fitted(lambda count: timm.create_model(name, num_classes=count))
        else:
            source = None if ":" in name else timm.models.get_pretrained_cfg(name)
            if source and source.hf_hub_id:
                reach_hub(source.hf_hub_id, source.hf_hub_filename)
            network = timm.create_model(name, pretrained=True)
    if not network.num_classes:
        raise InputError(f"timm:{name} gives features, not classes; choose a classifier.")
    config = resolve_data_config(model=network)
    _, height, width = config["input_size"]
    preprocessing = Preprocessing(
        config["input_size"],
        create_transform(**config, normalize=False),
        f"{config['interpolation']} resize and {config['crop_mode']} crop "
        f"({config['crop_pct']:.1%}) to {height} x {width}",
    )
    names, ids = network.pretrained_cfg.get("label_names"), None
    if not names and (subset := infer_imagenet_subset(network)):
        info = ImageNetInfo(subset)
        ids = info.label_names()
        names = [info.label_name_to_description(wordnet_id).split(",")[0] for wordnet_id in ids]
    names = names if names and len(names) == network.num_classes else None
    return Pretrained(network, (config["mean"], config["std"]), preprocessing, names, ids)


def from_torchvision(name: str, checkpoint: Weights | None) -> nn.Module:
    """`name` may choose the weights, as in resnet50.IMAGENET1K_V1."""
    from torchvision import models, transforms

    architecture, _, tag = name.partition(".")
    detects = architecture in models.list_models(models.detection)
    if not detects and architecture not in models.list_models(models):
        raise InputError(
            f"torchvision has no classifier or detector {architecture!r}; "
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
        unfetched = {"weights_backbone": None} if detects else {}
        return models.get_model(architecture, num_classes=count, **unfetched)

    with fetching(f"torchvision:{name}", "download.pytorch.org"):
        network = (
            checkpoint.fitted(build)
            if checkpoint
            else models.get_model(architecture, weights=weights)
        )
    if detects:
        network.class_names = names
        return network.eval()
    own = weights.transforms()
    (short,), (side,) = own.resize_size, own.crop_size
    steps = transforms.Resize(short, own.interpolation), transforms.CenterCrop(side)
    preprocessing = Preprocessing(
        (3, side, side),
        transforms.Compose([*steps, transforms.PILToTensor()]),
        f"{own.interpolation.value} resize to {short} and center crop to {side} x {side}",
    )
    return Pretrained(network, (own.mean, own.std), preprocessing, names, imagenet_ids(names or ()))


def from_hugging_face(name: str, checkpoint: Weights | None) -> nn.Module:
    """`name` is a repository, or a folder that `save_pretrained` wrote. Its code is never run."""
    import transformers
    from transformers import AutoConfig, AutoImageProcessor

    with fetching(f"hf:{name}", "huggingface.co"):
        if not Path(name).is_dir():
            reach_hub(name, "config.json")
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        detects = any(name.endswith("ForObjectDetection") for name in config.architectures or ())
        kind = getattr(
            transformers, f"AutoModelFor{'ObjectDetection' if detects else 'ImageClassification'}"
        )

        def build(count: int | None) -> nn.Module:
            config.num_labels = count or config.num_labels
            return kind.from_config(config, trust_remote_code=False)

        if isinstance(checkpoint, Renewal):
            network = checkpoint.fitted(build)
        elif checkpoint:
            # Only transformers knows the older names under which it saves a model's weights.
            blank = build(None)
            own = blank.state_dict()
            head = [name for name in own if not detects or re.search("class|score", name)][-1]
            tensors = checkpoint.under(checkpoint.prefix_of([head]))
            config.num_labels += len(tensors[head]) - len(own[head])
            network = complete(
                type(blank), None, checkpoint.path, config=config, state_dict=tensors
            )
        else:
            network = complete(kind, name, f"hf:{name}")
    if detects:
        return HuggingFaceDetector(network, processor)
    names = [config.id2label[index].split(",")[0] for index in range(config.num_labels)]
    unnamed = names[0] == "LABEL_0"
    statistics, reversed_channels, resize = taken_apart(processor)
    shape = resize(Image.new("RGB", (64, 48))).shape
    text = f"the resize and crop of {type(processor).__name__}, to {shape[1]} x {shape[2]}"
    model = Pretrained(
        network, statistics, Preprocessing((3, shape[1], shape[2]), resize, text),
        None if unnamed else names, imagenet_ids(names),
    )  # fmt: skip
    model.reversed_channels = reversed_channels
    return model


def complete(kind: Any, name: str | None, title: object, **options: Any) -> nn.Module:
    """transformers would fill any missing weights with random numbers."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Its own report on the weights is checked below.
    try:
        network, loading = kind.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **options
        )
    finally:
        logging.set_verbosity(verbosity)
    if missing := [key for key in loading["missing_keys"] if "num_batches" not in key]:
        raise InputError(
            f"{title} has no trained {min(missing)}; choose a whole classifier or detector."
        )
    if name is None and loading["unexpected_keys"]:
        raise InputError(
            f"{title} has a {min(loading['unexpected_keys'])}, which the model lacks; "
            "check the architecture."
        )
    return network


def taken_apart(
    processor: Any,
) -> tuple[tuple[list[float], list[float]], bool, Callable[[Image.Image], Tensor]]:
    """The mean and deviation, whether colours are reversed, and the resize alone.

    Processors name these steps in many ways, so they are read off plain colours.
    """

    def process(picture: Image.Image) -> Tensor:
        return processor(picture, return_tensors="pt")["pixel_values"][0].double()

    def centre(colour: str) -> Tensor:
        values = process(Image.new("RGB", (64, 64), colour))
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    black, white, red = map(centre, ("black", "white", "red"))
    reverse = bool(red[0] < (black[0] + white[0]) / 2)

    def resize(picture: Image.Image) -> Tensor:
        shares = (process(picture) - black[:, None, None]) / (white - black)[:, None, None]
        pixels = (255 * shares).round().clamp(0, 255).byte()
        return pixels.flip(0) if reverse else pixels

    std = 1 / (white - black)
    mean, deviation = ([round(v, 6) for v in values.tolist()] for values in (-black * std, std))
    return (mean, deviation), reverse, resize
