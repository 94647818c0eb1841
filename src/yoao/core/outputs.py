"""From whatever a model returns to its logits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError


def are_probabilities(scores: Tensor) -> bool:
    finite = scores.detach()[scores.isfinite().all(1)].float()
    tolerance = max(1e-5, 4 * torch.finfo(scores.dtype).eps)
    sums_to_one = ((finite.sum(1) - 1).abs() < tolerance).all()
    return bool(scores.shape[1] > 1 and len(finite) and sums_to_one and (finite >= 0).all())


def spread(logits: Tensor) -> Tensor:
    """The range of each row's logits. A class ruled out by a huge negative one does not count."""
    return (logits.amax(1) - logits.amin(1)).minimum(10 * contenders(logits))


def contenders(logits: Tensor) -> Tensor:
    """The magnitude of the two highest logits."""
    return logits.topk(2).values.abs().amax(1)


def find_scores(output: Any, count: int) -> Tensor:
    """The (count, classes) tensor in what the model returned; one column for a single score."""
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
        f"of shape ({count}, classes)."
    )
