"""Hugging Face's classifiers and detectors, with their preprocessing and class names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from yoao.core.errors import InputError
from yoao.core.other_tasks import FEATURES
from yoao.models.detectors import HuggingFaceDetector
from yoao.models.hubs import fetching, imagenet_ids, reach_hub
from yoao.models.pretrained import Pretrained
from yoao.models.processors import Processing
from yoao.models.weights import Checkpoint, Renewal, Weights, expanded, unwrapped


def from_hugging_face(name: str, checkpoint: Weights | None) -> nn.Module:
    """`name` is a repository, or a folder that `save_pretrained` wrote. Its code is never run."""
    import transformers
    from transformers import AutoConfig, AutoImageProcessor

    folder = expanded(name)
    source = str(folder) if folder.is_dir() else name
    with fetching(f"hf:{name}", None if folder.is_dir() else "huggingface.co"):
        if not folder.is_dir():
            reach_hub(name, "config.json")
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        without_hub_kernels(config, name)
        detects = "ForObjectDetection" in str(config.architectures)
        if detects and hasattr(config, "text_config"):
            raise InputError(
                f"hf:{name} needs a text prompt; give it one in an adapter of your own."
            )
        kind = getattr(
            transformers, f"AutoModelFor{'ObjectDetection' if detects else 'ImageClassification'}"
        )
        if not detects and type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise InputError(
                f"hf:{name} is a {config.model_type} model; choose an image classifier or a "
                "detector."
            )
        if not (config.num_labels or checkpoint):
            raise InputError(f"hf:{name} {FEATURES}.")
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        if checkpoint is None:
            network = complete(kind, source, f"hf:{name}", config=config)
    if checkpoint:
        with fetching(f"hf:{name}", None):
            network = (
                renewed(kind, config, checkpoint)
                if isinstance(checkpoint, Renewal)
                else fine_tuned(kind, config, checkpoint, detects)
            )
    return (HuggingFaceDetector if detects else classifier)(network.eval(), processor)


def classifier(network: Any, processor: Any) -> Pretrained:
    config = network.config
    names = [config.id2label.get(index, "N/A").split(",")[0] for index in range(config.num_labels)]
    channels = getattr(getattr(config, "vision_config", config), "num_channels", 3)
    steps = Processing(processor, channels)
    model = Pretrained(
        network, steps.normalization, steps.preprocessing,
        None if names[0] == "LABEL_0" else names, imagenet_ids(names),
    )  # fmt: skip
    model.processor, model.reversed_channels = processor, steps.reversed_channels
    return model


def without_hub_kernels(config: Any, name: str) -> None:
    """A config can name repositories of kernels, which transformers would fetch and run."""
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"hf:{name} is quantised, for which transformers may fetch and run code; load it in "
            "a function of your own, and name that as FILE.py:FUNCTION."
        )
    # Each of these setters also reaches the parts of a composite config.
    config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
    config._experts_implementation = None


def renewed(kind: Any, config: Any, renewal: Renewal) -> nn.Module:
    def build(count: int | None) -> nn.Module:
        if count and count != config.num_labels:
            config.num_labels, config.problem_type = count, None
        return kind.from_config(config, trust_remote_code=False)

    return renewal.fitted(build)


def fine_tuned(kind: Any, config: Any, checkpoint: Checkpoint, detects: bool) -> nn.Module:
    """Only transformers knows the older names under which it saves a model's weights."""
    blank = kind.from_config(config, trust_remote_code=False)
    own = blank.state_dict()
    heads = [name for name in own if re.search("class|score", name)] if detects else [*own][-1:]
    # Of heads that are tied, only one is saved.
    head = next((name for name in reversed(heads) if name in checkpoint.tensors), heads[-1])
    tensors = checkpoint.under(checkpoint.prefix_of([head]))
    config.num_labels += len(tensors[head]) - len(own[head])
    names = {unwrapped(name): name for name in own}  # LeViT has layers that are called `module`.
    tensors = {names.get(name, name): value for name, value in tensors.items()}
    return complete(type(blank), None, checkpoint.path, config=config, state_dict=tensors)


@contextmanager
def quiet(downloads: bool) -> Iterator[None]:
    """Without transformers' report on the weights, and without a bar unless it may download."""
    from transformers.utils import logging

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not downloads:
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def complete(kind: Any, name: str | None, title: object, **options: Any) -> nn.Module:
    """transformers would fill any missing weights with random numbers."""
    with quiet(downloads=name is not None and not expanded(name).is_dir()):
        network, loading = kind.from_pretrained(
            name, trust_remote_code=False, use_kernels=False, output_loading_info=True,
            ignore_mismatched_sizes=True, **options,
        )  # fmt: skip
    missing = [key for key in loading["missing_keys"] if "num_batches" not in key]
    if missing and all(key.startswith("classifier") for key in missing):
        raise InputError(f"{title} has no trained {min(missing)}, so it {FEATURES}.")
    if missing:
        raise InputError(
            f"{title} has no trained {min(missing)}; choose a whole classifier or detector."
        )
    if misfits := [key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"]]:
        raise InputError(f"{title} has a {min(misfits)} of another shape; check the architecture.")
    if name is None and loading["unexpected_keys"]:
        raise InputError(
            f"{title} has a {min(loading['unexpected_keys'])}, which the model lacks; "
            "check the architecture."
        )
    return network


def has_settings_files(model: Any) -> bool:
    network = model.network if isinstance(model, Pretrained | HuggingFaceDetector) else model
    return hasattr(network, "save_pretrained") and hasattr(network, "base_model_prefix")


def settings_files(model: Any, dtype: torch.dtype, class_names: Sequence[str]) -> dict[str, str]:
    """The files that `from_pretrained` needs beside the weights. None for any other model."""
    if not has_settings_files(model):
        return {}
    ours = isinstance(model, Pretrained | HuggingFaceDetector)
    network = model.network if ours else model
    config = deepcopy(network.config)
    config.architectures, config.dtype = [type(network).__name__], dtype
    if len(class_names) == config.num_labels and config.id2label.get(0) == "LABEL_0":
        config.id2label = dict(enumerate(class_names))
        config.label2id = {name: index for index, name in config.id2label.items()}
    processor = {"preprocessor_config.json": model.processor.to_json_string()} if ours else {}
    return {"config.json": config.to_json_string(), **processor}
