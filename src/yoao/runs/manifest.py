"""What run.json says of a job: its settings, and what identifies its model and data."""

import hashlib
import json
import math
import os
import platform
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.build import all_targets
from yoao.attacks.config import AttackConfig
from yoao.attacks.custom import run_custom
from yoao.attacks.runner import Runner
from yoao.core.network import Network
from yoao.core.objects import Objects
from yoao.core.rows import where
from yoao.core.samples import as_tensor
from yoao.data.imageset import ImageSet
from yoao.runs.job import Files, Job
from yoao.runs.queried import queried_identity
from yoao.runs.survival import identity_of
from yoao.store.answers import row_of_detections
from yoao.store.identity import layers_digest, model_identity, task_digest, tensor_digest
from yoao.store.source import source_of
from yoao.tasks.detection.detector import Detector

AS_GIVEN = "eps", "options", "confidence", "bounds", "normalize", "precision", "batch_size", "seed"
LONGEST_LIST = 64  # of numbers in a setting, such as a mean for each channel
NAMED = 12  # of the whole or the fixed features, in words
Identity = Callable[[], dict[str, Any]]


def manifest(
    job: Job, classifier: Network, settings: dict[str, Any], identity: Identity,
    queried: Callable[[], dict[str, Any] | None] = lambda: None,
) -> dict[str, Any]:  # fmt: skip
    """The identity, to which `identity` adds, costs passes, and only a folder has a use for it."""
    files, data = job.config.files or Files(), job.data
    statistics = plain(classifier.normalize) or classifier.own_normalization
    described: dict[str, Any] = {
        "command": job.config.command,
        "model": job.model_title,
        "weights": files.weights and str(files.weights),
        "data": data.titled(job.data_title) if isinstance(data, ImageSet) else job.data_title,
        "limit": files.limit,
        "preprocessing": data.preprocessing if isinstance(data, ImageSet) else "none",
        "normalization": "mean {}, deviation {}".format(*statistics)
        if statistics
        else "none declared: the model is given the inputs as they are",
        **({"zero-shot": [files.class_names, files.prompt]} if files.class_names else {}),
        "settings": plain(settings),
        **environment(classifier.device, files.arguments),
    }
    if job.config.detects:
        source = job.label_source if isinstance(job.label_source, str | os.PathLike) else None
        described["annotations"] = str(source or "from Python") if job.annotations else None
    if not job.folder:
        return described
    own: dict[str, Any] = {"model": queried() or identify(job, classifier)}
    own["data"] = job.data_digest
    if job.config.detects:
        own["annotation file"] = annotation_digest(job)
    return described | input_format(data.read([0]).inputs) | {"identity": own | identity()}


def manifest_of(
    job: Job, runner: Runner, identity: Identity = dict, **more_settings: Any
) -> dict[str, Any]:
    settings, files = runner.settings, job.config.files
    mask = files.mask if files else None if settings.mask is None else "from Python"
    task, targets = runner.task, all_targets(settings)
    each, own_task = (
        targets is not None and len(targets) > 1,
        not (task.classifies or job.config.detects),
    )
    described = {
        "method": settings.name,
        "norm": settings.norm.name,
        "mask": mask and str(mask),
        "targets": "one for each input" if each else None if targets is None else targets[0],
        "levels": settings.levels,
        **{name: getattr(settings, name) for name in AS_GIVEN},
        "bounds": settings.own_bounds,
    }
    words: dict[str, Any] = {}
    if own_task:
        described["task"] = {"name": task.title, **task.settings()}
        words["goal"] = task.describe(targets is not None)
    if settings.features:
        shape = runner.oracle.shape if runner.oracle else job.data.shape
        described["features"], words = of_features(settings, shape, words)
    if settings.extras:
        described["extras"] = list(settings.extras)
    if runner.outsider.cap:
        described["queries"] = runner.outsider.cap
    if settings.survive:
        described["survive"] = str(settings.survive)
    if settings.levels == "auto":  # Some inputs are off the grid, and so are their examples.
        described |= {"levels": None, "grid where possible": True}

    def parts() -> dict[str, Any]:
        own: dict[str, Any] = {}
        if settings.mask is not None:
            own["mask"] = tensor_digest(as_tensor(settings.mask, "mask's entries"))
        if targets is not None and (each or own_task):
            own["list of targets"] = tensor_digest(targets)
        if own_task:
            own["task"] = task_digest(task)
        for name, values in runner.feed.extras.items():
            own[f"extra {name}"] = content_digest(values)
        if runner.substitute:
            own["substitute"] = identify(job, runner.substitute)
        if getattr(settings.method.run, "func", None) is run_custom:
            own["attack function"] = function_digest(settings)
        return own | identity_of(settings.survive) | identity()

    queried = partial(queried_identity, job, runner)
    whole = manifest(job, runner.network, described | more_settings, parts, queried) | words
    # Only the model's first answer may show that it is queried, and so kept on the inputs' grid.
    return whole | ({"queried": True} if runner.outsider.active and runner.thorough else {})


def of_features(
    settings: AttackConfig, shape: Sequence[int], words: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What binds the run, and the `words` with those that tell of it."""
    features = settings.features
    assert features
    ends, bounds = features.ends(shape), settings.bounds
    chosen = {kind: features.chosen(kind, shape) for kind in ("whole", "fixed")}
    chosen["fixed"] |= ends[0] == ends[1] if ends else False
    said = ["in shares of each feature's range" if ends else f"range {bounds and list(bounds)}"]
    binding: dict[str, Any] = {"ranges": ends and [briefly(end) for end in ends]}
    for kind, mask in chosen.items():
        binding[kind] = briefly(places := where(mask))
        names = ", ".join(map(features.name, places[:NAMED].tolist()))
        more = f" and {len(places) - NAMED} more" * (len(places) > NAMED)
        said += [f"{kind}: {names}{more}"] * bool(names)
    own = {"features": "; ".join(said), "ranged": bool(ends), "feature_names": list(features.names)}
    return binding, words | own


def briefly(values: Tensor) -> Any:
    return values.tolist() if len(values) <= LONGEST_LIST else tensor_digest(values)[:16]


def content_digest(values: Tensor | list[Any]) -> str:
    if isinstance(values, Tensor):
        return tensor_digest(values)
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def input_format(inputs: Tensor) -> dict[str, Any]:
    return {"shape": list(inputs.shape[1:]), "dtype": str(inputs.dtype).removeprefix("torch.")}


def identify(job: Job, classifier: Network) -> dict[str, Any]:
    """For a detector, this also settles the annotations' labels, for which it has to be asked."""
    if not job.config.detects:
        return model_identity(classifier, job.data)
    detector = Detector(job.model, None, classifier.device)

    def detections(image: Tensor) -> Objects:
        return detector(image[None]).images[0].found.to("cpu")

    def answer(images: Tensor) -> Tensor:
        return torch.cat([row_of_detections(detections(x), x.shape[1:]) for x in images])

    def scores(images: Tensor) -> Tensor:
        return detections(images[0]).scores.sort(descending=True).values[None]

    identity = model_identity(classifier, job.data, answer, scores)
    job.annotations = job.annotations and job.annotations.labelled_for(*detector.classes)
    return identity


def annotation_digest(job: Job) -> str | None:
    if isinstance(job.label_source, str | os.PathLike):
        return hashlib.sha256(Path(job.label_source).expanduser().read_bytes()).hexdigest()
    if not job.annotations:
        return None
    images = [(image.objects.as_lists(), image.crowd.tolist()) for image in job.annotations.images]
    return hashlib.sha256(json.dumps(images).encode()).hexdigest()


def function_digest(settings: AttackConfig) -> str:
    """Of the caller's own attack: its code, its options, and any weights that they hold."""
    run: Any = settings.method.run
    source = source_of(function := partial(*run.args, **settings.options))
    return source.digest() + layers_digest(function, source).hex()


def plain(value: Any) -> Any:
    """As JSON holds it. A caller may give NumPy numbers and tensors, or anything as an option."""

    def simple(thing: Any) -> Any:
        short = hasattr(thing, "tolist") and math.prod(thing.shape) <= LONGEST_LIST
        return thing.tolist() if short else type(thing).__name__

    return json.loads(json.dumps(value, default=simple, skipkeys=True), parse_constant=str)


def environment(device: torch.device, arguments: Sequence[str]) -> dict[str, Any]:
    return {
        "arguments": arguments,
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type}, {torch.get_num_threads()} threads",
        "versions": versions(),
    }


@cache
def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("yoao", "torch", "timm", "pillow")}
    return packages | {"python": platform.python_version()}
