"""From whatever a model returns to its logits."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.errors import InputError


def are_probabilities(scores: Tensor) -> bool:
    finite = scores.detach()[scores.isfinite().all(1)].float()
    tolerance = max(1e-5, 4 * torch.finfo(scores.dtype).eps)
    sums_to_one = ((finite.sum(1) - 1).abs() < tolerance).all()
    return bool(scores.shape[1] > 1 and len(finite) and sums_to_one and (finite >= 0).all())


def spread(logits: Tensor) -> Tensor:
    """The range of each row's logits. A class ruled out by a huge negative one does not count."""
    logits = beside_zero(logits)
    return (logits.amax(1) - logits.amin(1)).minimum(10 * contenders(logits))


def contenders(logits: Tensor) -> Tensor:
    """The magnitude of the two highest logits."""
    return beside_zero(logits).topk(2).values.abs().amax(1)


def beside_zero(logits: Tensor) -> Tensor:
    """One score alone has no spread and no runner-up."""
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def as_tensors(output: Any, device: torch.device | None = None) -> Any:
    """With each NumPy array or list of numbers as a tensor. Without any, `output` itself."""
    if isinstance(output, list) and output and is_numeric(output):
        output = np.array(output)
    if isinstance(output, np.ndarray | np.generic):
        if output.dtype.kind not in "biuf":
            raise InputError(
                f"The model returned values of type {output.dtype}; wrap it to return scores, or "
                "each class's index."
            )
        # A copy, since a runtime may write its next answer over this one.
        kind = output.dtype if output.dtype.kind == "f" else np.int64
        return torch.from_numpy(np.array(output, kind, order="C")).to(device)
    if isinstance(output, Mapping | tuple | list):
        named = dict(output) if isinstance(output, Mapping) else dict(enumerate(output))
        found = {k: as_tensors(v, device) for k, v in named.items() if is_numeric(v)}
        if found:
            return named | found if isinstance(output, Mapping) else [*(named | found).values()]
    return output


def is_numeric(values: Any) -> bool:
    """Whether it is an array, or a list of numbers or of their rows, as from JSON."""
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "biuf"
    if not isinstance(values, list) or not values:
        return False
    if all(isinstance(value, Real | np.bool_) for value in values):
        return True
    return all(map(is_numeric, values)) and len({np.shape(value) for value in values}) == 1


def find_labels(output: Any, count: int) -> Tensor | None:
    """The class of each input, if that is all that the model returned."""
    if isinstance(output, Mapping | tuple | list):
        parts = output.values() if isinstance(output, Mapping) else output
        tensors = [part for part in parts if isinstance(part, Tensor)]
        output = tensors[0] if len(tensors) == 1 else None
    if isinstance(output, Tensor) and not output.is_floating_point() and output.numel() == count:
        return output.reshape(count).long()
    return None


def find_scores(output: Any, count: int) -> Tensor:
    """The (count, classes) tensor in what the model returned; one column for a single score."""
    output = as_tensors(output)
    if isinstance(output, Tensor) and not output.is_floating_point() and output.ndim == 2:
        output = output.float()  # quantised scores, or votes
    if isinstance(output, Tensor) and output.is_floating_point():
        if output.shape[:-1] == (count,) and output.shape[-1]:
            return output
        parts = [output]
    elif isinstance(output, Mapping):
        parts = [output["logits"]] if "logits" in output else list(output.values())
    else:
        output = getattr(output, "logits", output)
        parts = list(output) if isinstance(output, tuple | list) else [output]
    tensors = [part for part in parts if isinstance(part, Tensor) and part.is_floating_point()]
    if len(tensors) == 1 and tensors[0].numel() == count:
        return tensors[0].reshape(count, 1)
    if len(tensors) == 1 and tensors[0].squeeze().ndim == 1 + (count > 1):
        # Such as (count, classes, 1, 1), or a batch of one that the model squeezed away.
        tensors = [torch.atleast_2d(tensors[0].squeeze())]
    found = [t for t in tensors if t.ndim == 2 and len(t) == count]
    if len(found) == 1 and found[0].shape[1] > 1:
        return found[0]
    seen = [
        tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts
    ]
    raise InputError(
        f"The model returned {seen} for {count} inputs; wrap it to return one tensor of logits "
        f"of shape ({count}, classes), or a class index for each input."
    )
