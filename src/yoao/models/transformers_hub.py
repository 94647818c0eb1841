"""Hugging Face's classifiers and detectors, with their preprocessing and class names."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from yoao.errors import InputError
from yoao.models.detectors import HuggingFaceDetector
from yoao.models.hubs import fetching, imagenet_ids, reach_hub
from yoao.models.pretrained import Preprocessing, Pretrained
from yoao.models.weights import Renewal, Weights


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
        if detects and hasattr(config, "text_config"):
            raise InputError(
                f"hf:{name} needs a text prompt; give it one in an adapter of your own."
            )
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
            heads = [n for n in own if re.search("class|score", n)] if detects else [*own][-1:]
            # Of heads that are tied, only one is saved.
            head = next((name for name in reversed(heads) if name in checkpoint.tensors), heads[-1])
            tensors = checkpoint.under(checkpoint.prefix_of([head]))
            config.num_labels += len(tensors[head]) - len(own[head])
            network = complete(
                type(blank), None, checkpoint.path, config=config, state_dict=tensors
            )
        else:
            network = complete(kind, name, f"hf:{name}")
    if detects:
        return HuggingFaceDetector(network.float(), processor)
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
