"""From a SPEC to a model."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from yoao.core.errors import InputError, brief
from yoao.core.network import Model
from yoao.core.seeds import own_random_numbers
from yoao.models.exported import Exported, from_export
from yoao.models.onnx_file import OnnxModel
from yoao.models.purpose import PROMPT, Purpose
from yoao.models.timm_hub import from_timm
from yoao.models.torchvision_hub import from_torchvision
from yoao.models.transformers_hub import from_hugging_face
from yoao.models.weights import Checkpoint, Renewal, expanded

HUBS = {"timm": from_timm, "hf": from_hugging_face, "torchvision": from_torchvision}


def load_model(
    spec: str,
    weights: str | os.PathLike[str] | None = None,
    *,
    task: Any = None,
    classes: Sequence[str] | None = None,
    prompt: str | Sequence[str] = PROMPT,
) -> Model:
    """The model that `spec` names, with the `weights` in a file if that is given.

    "timm:NAME", "hf:OWNER/NAME" and "torchvision:NAME" take pixels in [0, 1], and carry their
    preprocessing and class names. In "FILE.py:FUNCTION" and "MODULE:FUNCTION", the function is
    called without arguments, and returns a module or a function. "FILE.pt2" is an exported program,
    and "FILE.onnx" runs in ONNX Runtime.

    Args:
        task: "embedding" takes a timm or Hugging Face classifier without its head.
        classes: Names, which make a zero-shot classifier of a CLIP-like Hugging Face model.
        prompt: The text for each of those, with {} for its name; or several, which are averaged.
    """
    title = task if task is None or isinstance(task, str) else task.title
    purpose = Purpose(title, classes, [prompt] if isinstance(prompt, str) else prompt)
    spec, checkpoint = os.fspath(spec), None if weights is None else Checkpoint(Path(weights))
    hub, _, name = spec.partition(":")
    # Layers draw their first weights, which must not move the caller's random stream.
    with own_random_numbers(0, torch.device("cpu")), torch.inference_mode(False):
        if hub in HUBS and name:
            return HUBS[hub](name, checkpoint, purpose)
        purpose.refuse_classes(spec)
        if spec.lower().endswith(".onnx"):
            if checkpoint:
                raise InputError("An ONNX file holds its own weights; leave the weights out.")
            return OnnxModel(expanded(spec))
        model = from_export(expanded(spec)) if spec.endswith(".pt2") else from_code(spec)
    if checkpoint:
        checkpoint.load_into(model)
    return model


def from_code(spec: str) -> Model:
    place, _, function = spec.rpartition(":")
    if place.endswith(".py") and function:
        if not (path := expanded(place)).is_file():
            raise InputError(f"There is no file {path}; check the path before the colon.")
        return built(partial(run_file, path), path.resolve().parent, place, function)
    if function and all(part.isidentifier() for part in place.split(".")):
        return built(partial(import_module, place), Path.cwd(), place, function)
    if Path(spec).suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".bin"):
        raise InputError(
            f"{spec} holds weights, not a model's code; name the model as FILE.py:FUNCTION or "
            "timm:NAME, and give this file as --weights."
        )
    raise InputError(
        f"{spec!r} names no model; write timm:NAME, such as timm:resnet18.tv_in1k, hf:OWNER/NAME, "
        "torchvision:NAME, FILE.py:FUNCTION, MODULE:FUNCTION, FILE.pt2 or FILE.onnx."
    )


def run_file(path: Path) -> ModuleType:
    found = importlib.util.spec_from_file_location(f"yoao_user_{path.stem}", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def built(module: Callable[[], ModuleType], folder: Path, place: str, function: str) -> Model:
    # As when Python runs a script or a module, the code can import its neighbours.
    sys.path.insert(0, str(folder))
    try:
        build: Any = module()
        for name in function.split("."):
            build = getattr(build, name, None)
        model = build() if callable(build) and not isinstance(build, nn.Module) else build
    except (Exception, SystemExit) as error:  # A script may parse the arguments, and exit.
        raise InputError(f"{place}:{function} failed ({brief(error)}); fix that code.") from error
    finally:
        sys.path.remove(str(folder))
    if not callable(model):
        raise InputError(
            f"{place} has no function {function!r} that returns a model; "
            "name one that takes no arguments and returns a torch.nn.Module."
        )
    return model


def on_device(model: Model, device: torch.device) -> Model:
    if isinstance(model, Exported):
        return model.on(device)
    return model.to(device) if isinstance(model, nn.Module) else model


def renew(model: Model, spec: str, classes: int | None, from_scratch: bool, seed: int) -> Model:
    """For training: the model with a head for other classes, or with no trained weight."""
    hub, _, name = spec.partition(":")
    if classes is not None and (classes < 2 or hub not in HUBS):
        raise InputError("--classes gives a hub model a new head, of at least 2 classes.")
    with own_random_numbers(seed, torch.device("cpu")):
        if hub in HUBS:
            network: Any = getattr(model, "network", model)
            return HUBS[hub](name, Renewal(classes, {} if from_scratch else network.state_dict()))
        for module in model.cpu().modules() if isinstance(model, nn.Module) else ():
            if reset := getattr(
                module, "reset_parameters", getattr(module, "_reset_parameters", None)
            ):
                reset()
    return model
