"""Tells whether stored work belongs to this model, data and settings."""

import hashlib
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yoao.core.heap import reusing_freed_memory
from yoao.core.network import Network
from yoao.core.task import Task
from yoao.data.imageset import ImageSet
from yoao.store import answers
from yoao.store.answers import Answer
from yoao.store.source import Source, source_around, source_of
from yoao.store.tensors import raw

# Options that an earlier release did not have, each with the value that it behaved as.
IMPLIED_OPTIONS = {"early_stop": True}
# The first release did not record these, so its runs cannot be held to them.
LATER_PARTS = {"test annotation file"}


def tensor_digest(tensor: Tensor) -> str:
    return hashlib.sha256(raw(tensor)).hexdigest()


def weights_digest(modules: Iterable[nn.Module], start: bytes = b"") -> bytes:
    digest = hashlib.sha256(start)
    for module in modules:
        plain = [value for value in vars(module).values() if isinstance(value, Tensor)]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False), *plain):
            if not nn.parameter.is_lazy(tensor):
                digest.update(f"{tensor.dtype}{tensor.shape}".encode())
                digest.update(raw(tensor))
    return digest.digest()


def modules_of(model: object) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


def layers_digest(model: object, source: Source) -> bytes:
    """The settings of torch's own layers, and the weights of those that a function holds."""
    layers = [
        (type(module).__name__, module.extra_repr())
        for module in source.modules
        if type(module).__module__.startswith("torch.nn.")
    ]
    own = set(map(id, modules_of(model)))
    return weights_digest((m for m in source.modules if id(m) not in own), repr(layers).encode())


def task_digest(task: Task) -> str:
    """Of its settings, and of any code of the caller's that it is or holds."""

    def content(value: Any) -> str:
        if isinstance(value, Tensor | np.ndarray):
            return tensor_digest(torch.as_tensor(value))
        return repr(value) if isinstance(value, Number | str | list | tuple | None) else ""

    settings = task.settings()
    source = source_of((type(task), list(settings.values())))
    values = repr((task.title, {name: content(value) for name, value in settings.items()}))
    found = values.encode() + source.digest().encode() + layers_digest(None, source)
    return hashlib.sha256(found).hexdigest()


def fixed_input(entries: int, bounds: tuple[float, float] | None) -> Tensor:
    low, high = bounds or (0, 1)
    return low + (high - low) * torch.rand(1, entries, generator=torch.Generator().manual_seed(0))


def fingerprint(model: nn.Module, *others: object) -> bytes:
    """Changes with any weight or buffer, with the layers, and with any of the `others`."""
    return weights_digest(model.modules(), repr((model, others)).encode())


def model_identity(
    classifier: Network,
    data: ImageSet,
    answer: Answer | None = None,
    short_answer: Answer | None = None,
) -> dict[str, Any]:
    """Its weights, its source, and its answers to some of the `data`.

    `answer` stands in for the model's scores. `short_answer` does so on one input of noise, which
    is all that the runs of the first release can be compared by.
    """
    model, device, sample = classifier.model, classifier.device, answers.sample_of(data)
    noise = fixed_input(torch.Size(data.shape).numel(), data.bounds).view(1, *data.shape).to(device)
    with classifier.borrowed(seed=0), reusing_freed_memory():
        first, second = (
            (short_answer or classifier)(noise)[0, :32].nan_to_num(0, 0, 0) for _ in range(2)
        )
        weights = weights_digest(modules_of(model))
        answer = answer or partial(answers.scores_of, classifier)
        source, kept = source_around(model, lambda: answers.record(answer, sample, device))
    steady = first.shape == second.shape and first.allclose(second)
    return {
        "weights": weights.hex(),
        "layers": layers_digest(model, source).hex(),
        "source": source.digest(),
        "python": sys.implementation.cache_tag,
        "answers": kept,
        "answer": first.tolist() * steady,
    }


def model_change(old: Mapping[str, Any], new: Mapping[str, Any], same_inputs: bool) -> str | None:
    if old["weights"] != new["weights"]:
        return "has other weights"
    if "answers" not in old:
        return change_since_first_release(old, new)
    if same_inputs and not answers.agree(old["answers"], new["answers"]):
        return "gives other answers"
    if old["layers"] != new["layers"]:
        return "has other layers or weights"
    # Another Python compiles the same source to other instructions.
    if old["python"] == new["python"] and old["source"] != new["source"]:
        return "has other code, or other values in its code"
    return None


def change_since_first_release(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    if "deviation" in new["answers"]:
        return "is random, and that run does not record how much"
    a, b = torch.tensor(old["answer"]), torch.tensor(new["answer"])
    # Another device rounds in another way.
    if a.shape != b.shape or (len(a) and (a - b).abs().max() > 2e-3 * (a.max() - a.min())):
        return "gives other answers"
    return None


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """How the run in the manifest `old` differs from that in `new`, in words."""
    if old["command"] != new["command"]:
        yield f"it is a run of yoao {old['command']}"
        return
    before, now = old["identity"], new["identity"]
    # An attack's batch size is what one changes after a crash, and is free unless the answers
    # depend on the batch. Training's lies a level deeper in the settings, and is never free.
    coupled = now.get("model", {}).get("answers", {}).get("coupled")
    free = () if coupled else ("batch_size",)
    yield from changed_settings(old["settings"], new["settings"], free)
    keys = "limit", "preprocessing", "methods", "zero-shot"
    yield from changed_values(*({key: run.get(key) for key in keys} for run in (old, new)))
    for name, settings in list(new.get("method_settings", {}).items())[1:]:
        yield from changed_settings(old["method_settings"].get(name, settings), settings, free)
    same_inputs = all(old.get(key) == new.get(key) for key in keys) and (
        before["data"] == now["data"]
    )
    for part in before | now:
        ours, theirs = before.get(part), now.get(part)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            if change := model_change(ours, theirs, same_inputs):
                yield f"the {part} {change}"
        elif part in LATER_PARTS - before.keys():
            continue
        elif ours != theirs and not (part == "data" and old.get("limit") != new.get("limit")):
            yield f"the {part} is not the same"


def changed_settings(
    old: Mapping[str, Any], new: Mapping[str, Any], free: Container[str]
) -> Iterator[str]:
    def binding(settings: Mapping[str, Any]) -> dict[str, Any]:
        options = IMPLIED_OPTIONS | settings.get("options", {})
        return {n: v for n, v in settings.items() if n not in free} | {"options": options}

    return changed_values(binding(old), binding(new))


def changed_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in {**old, **new}:
        before, now = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from changed_values(before, now)
        elif before != now:
            yield f"{name} was {before} and is now {now}"
