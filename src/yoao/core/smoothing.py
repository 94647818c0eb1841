"""Gradients that hold over a distance, from one backward pass.

A ReLU network's exact gradient describes one tiny facet. Over the length of a real perturbation,
the units near zero switch on and off. Giving each unit a slope that rises gradually through zero
estimates the average gradient over that length. The forward values do not change.

A detector's sharp attention hides the tokens that a perturbation will bring into view, so its
gradient is taken at a higher temperature. On a vision transformer's classes that does harm.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from yoao.core.bypass import with_gradient_of
from yoao.core.norms import TINY

IN_PLACE = {
    F.relu: False, torch.relu: False, Tensor.relu: False, torch.relu_: True, Tensor.relu_: True,
}  # fmt: skip


class RampedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, width: float, in_place: bool) -> Tensor:
        # Each row sets its own scale, so that rows stay independent. A sample of it will do.
        sample = z[:, :, 1::3] if z.ndim == 4 and z.shape[2] > 6 else z
        scale = sample.abs().mean(tuple(range(1, z.ndim)), keepdim=True)
        # hardsigmoid rises from 0 at −3 to 1 at 3.
        # Not `save_for_backward`: a checkpointed model would swap in a plain ReLU's output.
        ctx.slope = F.hardsigmoid(z * (6 / width / (scale + TINY)), inplace=True)
        if in_place:
            ctx.mark_dirty(z)
        return F.relu(z, inplace=in_place)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.slope, None, None


class Smoothing(TorchFunctionMode):
    """Each ReLU's slope goes from 0 to 1 over `width` times its layer's mean magnitude."""

    def __init__(self, width: float, rows: int, attention: bool = False) -> None:
        super().__init__()
        self.width, self.rows, self.attention = width, rows, attention

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in IN_PLACE and args:
            z = args[0]
            if z.requires_grad and z.ndim > 1 and len(z) == self.rows:
                return RampedRelu.apply(z, self.width, kwargs.get("inplace", IN_PLACE[func]))
        if self.attention and func is F.scaled_dot_product_attention and args:
            with torch.no_grad():
                exact = func(*args, **kwargs)
            temperature = 1 + min(2.5 * self.width, 2)
            return with_gradient_of(exact, func(args[0] / temperature, *args[1:], **kwargs))
        return func(*args, **kwargs)
