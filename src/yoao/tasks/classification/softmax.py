"""The logits behind a model's probabilities."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from yoao.core.bypass import name_of, with_gradient_of
from yoao.core.goals import Output
from yoao.core.gradients import Forward
from yoao.core.norms import TINY


class LastSquash(TorchFunctionMode):
    """Keeps what went into the last softmax or sigmoid, which saturation cannot have erased."""

    def __init__(self) -> None:
        super().__init__()
        self.last: tuple[Tensor, Tensor] | None = None
        self.softmax_inputs: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if name_of(func) in ("softmax", "_softmax", "sigmoid") and args:
            self.last = args[0], output
            self.softmax_inputs += [args[0]] * (name_of(func) != "sigmoid" and output.ndim < 4)
        return output

    def input_of(self, scores: Tensor) -> Tensor | None:
        if self.last is None or self.last[1].numel() != scores.numel():
            return None
        # An average of saturated softmaxes has the values of the last, but only on sure inputs.
        if len(self.members(scores.shape)) > 1 and self.last[1].data_ptr() != scores.data_ptr():
            return None
        before, after = (values.reshape(scores.shape) for values in self.last)
        same = (after == scores) | scores.isnan()
        # A softmax over the batch, not the classes, would not keep each row's order.
        ordered = after.gather(1, before.argmax(1, True))[:, 0] >= after.amax(1)
        return before if same.all() and (ordered | scores.isnan().any(1)).all() else None

    def members(self, shape: torch.Size) -> Tensor:
        """The logits of that shape that went into a softmax: (members, rows, classes)."""
        found = [z.reshape(-1, *shape) for z in self.softmax_inputs if z.shape[-2:] == shape]
        return torch.cat(found) if found else torch.empty(0, *shape)

    def logarithms(self, probabilities: Tensor) -> Tensor:
        """Where an average of softmaxes has underflowed, their inputs still hold its logarithm."""
        logs, members = probabilities.clamp(min=TINY).log(), self.members(probabilities.shape)
        if not len(members):
            return logs
        summed = members.to(logs).log_softmax(2).logsumexp(0)
        return logs.where(~(probabilities <= TINY), summed.clamp(max=math.log(TINY)))


def by_members(inner: Forward) -> Forward:
    """An average of softmaxes has the gradient of its least sure member. This takes them all."""

    def forward(inputs: Tensor) -> Output:
        with LastSquash() as squash:
            output = inner(inputs)
        return with_gradient_of(output, squash.members(output.shape).mean(0))

    return forward
