"""Tells whether stored work belongs to this model, data and settings."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core.classifier import Classifier
from yoao.core.heap import reusing_freed_memory

# These change a result by no more than rounding, and are what one changes after a crash.
FREE_SETTINGS = {"batch_size"}


def raw(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def tensor_digest(tensor: Tensor) -> str:
    return hashlib.sha256(raw(tensor)).hexdigest()


def weights_digest(model: object, start: bytes = b"") -> bytes:
    digest = hashlib.sha256(start)
    for module in model.modules() if isinstance(model, nn.Module) else ():
        plain = [value for value in vars(module).values() if isinstance(value, Tensor)]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False), *plain):
            digest.update(f"{tensor.dtype}{tensor.shape}".encode())
            digest.update(raw(tensor.to_dense()))
    return digest.digest()


def fingerprint(model: nn.Module, *others: object) -> bytes:
    """Changes with any weight or buffer, with the layers, and with any of the `others`."""
    return weights_digest(model, repr((model, others)).encode())


def fixed_input(entries: int, bounds: tuple[float, float] | None) -> Tensor:
    """The answer to it tells apart models that differ in code, not in weights."""
    low, high = bounds or (0, 1)
    return low + (high - low) * torch.rand(1, entries, generator=torch.Generator().manual_seed(0))


def model_identity(
    classifier: Classifier, shape: tuple[int, ...], bounds: tuple[float, float] | None,
    answer: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, Any]:  # fmt: skip
    """`answer` stands in where the logits say too little."""
    x = fixed_input(torch.Size(shape).numel(), bounds).view(1, *shape).to(classifier.device)
    with classifier.borrowed(seed=0), reusing_freed_memory():
        first, second = ((answer or classifier)(x)[0, :32].nan_to_num(0, 0, 0) for _ in range(2))
    steady = first.shape == second.shape and first.allclose(second)
    return {"weights": weights_digest(classifier.model).hex(), "answer": first.tolist() * steady}


def same_model(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    a, b = torch.tensor(old["answer"]), torch.tensor(new["answer"])
    if old["weights"] != new["weights"] or a.shape != b.shape:
        return False
    # Another device rounds in another way.
    return not len(a) or bool((a - b).abs().max() <= 2e-3 * (a.max() - a.min()))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """How the run in the manifest `old` differs from that in `new`, in words."""
    if old["command"] != new["command"]:
        yield f"it is a run of yoao {old['command']}"
        return
    yield from changed_values(old["settings"], new["settings"])
    keys = "limit", "preprocessing", "methods", "method_settings"
    yield from changed_values(*({key: run.get(key) for key in keys} for run in (old, new)))
    for part in old["identity"] | new["identity"]:
        before, now = old["identity"].get(part), new["identity"].get(part)
        if isinstance(before, dict) and isinstance(now, dict):
            if not same_model(before, now):
                yield f"the {part} has other weights or gives other answers"
        elif before != now and not (part == "data" and old.get("limit") != new.get("limit")):
            yield f"the {part} is not the same"


def changed_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in {**old, **new}:
        before, now = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from changed_values(before, now)
        elif before != now and name not in FREE_SETTINGS:
            yield f"{name} was {before} and is now {now}"
