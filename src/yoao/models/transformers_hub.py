"""Hugging Face's vision models, with their preprocessing and class names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from yoao.core.errors import InputError
from yoao.core.other_tasks import FEATURES
from yoao.models.detectors import HuggingFaceDetector
from yoao.models.hubs import fetching, imagenet_ids, reach_hub
from yoao.models.pretrained import Pretrained
from yoao.models.processors import Processing
from yoao.models.purpose import AS_TRAINED, Purpose
from yoao.models.transformers_heads import ImageEncoder, MaskClassifier, ZeroShot
from yoao.models.weights import Checkpoint, Renewal, Weights, expanded, unwrapped

Wrapper = TypeVar("Wrapper", bound=Pretrained)
# By the end of an architecture's name: the AutoModel that loads it. Any other is a backbone.
KINDS = {
    "ForObjectDetection": "ObjectDetection",
    "ForSemanticSegmentation": "SemanticSegmentation",
    "Mask2FormerForUniversalSegmentation": "UniversalSegmentation",
    "MaskFormerForInstanceSegmentation": "InstanceSegmentation",
}


def from_hugging_face(
    name: str, checkpoint: Weights | None, purpose: Purpose = AS_TRAINED
) -> nn.Module:
    """`name` is a repository, or a folder that `save_pretrained` wrote. Its code is never run."""
    import transformers
    from transformers import AutoConfig, AutoImageProcessor

    folder, spec = expanded(name), f"hf:{name}"
    source = str(folder) if folder.is_dir() else name
    with fetching(spec, None if folder.is_dir() else "huggingface.co"):
        if not folder.is_dir():
            reach_hub(name, "config.json")
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        without_hub_kernels(config, name)
        job = job_of(config, checkpoint, purpose, spec)
        kind = getattr(transformers, f"AutoModelFor{job}" if job else "AutoModel")
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        if checkpoint is None:
            network = complete(kind, source, spec, not job, config=config)
        if purpose.classes is not None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if checkpoint:
        with fetching(spec, None):
            network = (
                renewed(kind, config, checkpoint)
                if isinstance(checkpoint, Renewal)
                else fine_tuned(kind, config, checkpoint, job)
            )
    if job == "ObjectDetection":
        return HuggingFaceDetector(network.eval(), processor)
    if purpose.classes is not None:
        model = wrapped(ZeroShot, network, processor)
        model.learn(tokenizer, purpose.classes, purpose.prompts)
        return model
    if not job:
        return wrapped(ImageEncoder, network, processor)
    by_masks = job in ("UniversalSegmentation", "InstanceSegmentation")
    labelled = wrapped(MaskClassifier if by_masks else Pretrained, network, processor)
    names = [config.id2label.get(index, "N/A").split(",")[0] for index in range(config.num_labels)]
    labelled.class_names = None if names[0] == "LABEL_0" else names
    labelled.class_ids = imagenet_ids(names)
    labelled.task = "segmentation" if job.endswith("Segmentation") else None
    return labelled


def job_of(config: Any, checkpoint: Weights | None, purpose: Purpose, spec: str) -> str:
    """The end of the name of the AutoModel to load, which is empty for an encoder."""
    import transformers

    architectures, reads_text = str(config.architectures), hasattr(config, "text_config")
    job = next((job for end, job in KINDS.items() if end in architectures), None)
    if job == "ObjectDetection" and reads_text:
        raise InputError(f"{spec} needs a text prompt; give it one in an adapter of your own.")
    dual = type(config) in transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING
    classifies = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    headless = not config.num_labels or not re.search("For|None", architectures)
    if job or not dual:
        purpose.refuse_classes(spec)
    if job and purpose.encodes:
        raise InputError(f"{spec} is no encoder; choose a backbone or a classifier.")
    if job:
        return job
    if not (classifies or dual or type(config) in transformers.MODEL_FOR_IMAGE_MAPPING):
        raise InputError(
            f"{spec} is a {config.model_type} model; choose an image classifier, an encoder, a "
            "detector or a segmenter."
        )
    if purpose.encodes or purpose.classes is not None:
        return ""
    if classifies and (not headless or brings_a_head(checkpoint)):
        return "ImageClassification"
    purpose.check_backbone(spec)
    return ""


def brings_a_head(checkpoint: Weights | None) -> bool:
    if isinstance(checkpoint, Renewal) and checkpoint.classes:
        return True
    return checkpoint is not None and any("classifier" in name for name in checkpoint.tensors)


def wrapped(kind: type[Wrapper], network: Any, processor: Any) -> Wrapper:
    config = network.config
    inner = getattr(config, "vision_config", None) or getattr(config, "backbone_config", None)
    steps = Processing(processor, getattr(inner or config, "num_channels", 3))
    model = kind(network, steps.normalization, steps.preprocessing)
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

    # Under a new head, a backbone's weights have longer names.
    prefix = kind._model_mapping[type(config)]
    prefix = (prefix[0] if isinstance(prefix, tuple | list) else prefix).base_model_prefix
    inside = {f"{prefix}.{name}": value for name, value in renewal.tensors.items()}
    return replace(renewal, tensors=inside | dict(renewal.tensors)).fitted(build)


def fine_tuned(kind: Any, config: Any, checkpoint: Checkpoint, job: str) -> nn.Module:
    """Only transformers knows the older names under which it saves a model's weights."""
    blank = kind.from_config(config, trust_remote_code=False)
    own = blank.state_dict()
    if not job:
        tensors = checkpoint.tensors
        with suppress(InputError):
            tensors = checkpoint.under(checkpoint.prefix_of(list(own)))
        return complete(type(blank), None, checkpoint.path, True, config=config, state_dict=tensors)
    heads = [name for name in own if re.search("class|score|head.conv", name)]
    heads = [*own][-1:] if job == "ImageClassification" or not heads else heads
    # Of heads that are tied, only one is saved.
    head = next((name for name in reversed(heads) if name in checkpoint.tensors), heads[-1])
    tensors = checkpoint.under(checkpoint.prefix_of([head]))
    config.num_labels += len(tensors[head]) - len(own[head])
    names = {unwrapped(name): name for name in own}  # LeViT has layers that are called `module`.
    tensors = {names.get(name, name): value for name, value in tensors.items()}
    return complete(type(blank), None, checkpoint.path, False, config=config, state_dict=tensors)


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


def complete(
    kind: Any, name: str | None, title: object, encodes: bool, **options: Any
) -> nn.Module:
    """transformers would fill any missing weights with random numbers."""
    with quiet(downloads=name is not None and not expanded(name).is_dir()):
        network, loading = kind.from_pretrained(
            name, trust_remote_code=False, use_kernels=False, output_loading_info=True,
            ignore_mismatched_sizes=True, **options,
        )  # fmt: skip
    missing = [key for key in loading["missing_keys"] if "num_batches" not in key]
    if encodes and missing and all(key.startswith("pooler.dense") for key in missing):
        network.pooler, missing = None, []  # ViT's, which most checkpoints were trained without
    if missing and all(key.startswith("classifier") for key in missing):
        raise InputError(f"{title} has no trained {min(missing)}, so it {FEATURES}.")
    if missing:
        raise InputError(f"{title} has no trained {min(missing)}; choose a whole model.")
    if misfits := [key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"]]:
        raise InputError(f"{title} has a {min(misfits)} of another shape; check the architecture.")
    if name is None and not encodes and loading["unexpected_keys"]:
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
