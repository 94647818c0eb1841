"""Gradients that hold over a distance, from one backward pass.

A network's exact gradient describes one tiny facet. Over the length of a real perturbation, the
units near a bend of their activation f pass through it. Giving each unit the secant slope
(f(z + w) − f(z − w)) / 2w estimates the average gradient over that length. For a ReLU that is a
ramp. The forward values do not change. Max pooling and gates gain nothing from it.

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

RELUS = {  # and whether they work in place
    F.relu: False, torch.relu: False, Tensor.relu: False, torch.relu_: True, Tensor.relu_: True,
}  # fmt: skip
OTHER_ACTIVATIONS = {
    F.gelu, F.silu, F.mish, F.hardswish, F.leaky_relu, F.prelu, F.relu6, F.hardtanh, F.elu, F.selu,
    F.celu, F.softplus, torch.tanh, Tensor.tanh,
}  # fmt: skip
# For those, a narrower secant is the tangent, and a wider one loses a transformer's gradient.
NARROWEST, WIDEST = 0.15, 0.6
Activation = Callable[..., Tensor]  # of z, and whether to work in place


def magnitude(z: Tensor) -> Tensor:
    """Each row sets its own scale, so that rows stay independent. A sample of it will do."""
    sample = z[:, :, 1::5] if z.ndim == 4 and z.shape[2] > 10 else z
    return sample.abs().mean(tuple(range(1, z.ndim)), keepdim=True) + TINY


def ramp(z: Tensor, width: float) -> Tensor:
    # hardsigmoid rises from 0 at −3 to 1 at 3.
    return F.hardsigmoid(z * (6 / width / magnitude(z)), inplace=True)


def secant(f: Activation, z: Tensor, width: float) -> Tensor:
    exact = z.to(torch.promote_types(z.dtype, torch.float32))
    w = width / 2 * magnitude(exact)
    return (f(exact + w, False) - f(exact - w, False)).div_(2 * w).to(z.dtype)


class WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, f: Activation, slope: Tensor, in_place: bool) -> Tensor:
        # Not `save_for_backward`: a checkpointed model would swap in a plain activation's output.
        ctx.slope = slope
        if in_place:
            ctx.mark_dirty(z)
        return f(z, in_place)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient * ctx.slope, None, None, None


class Smoothing(TorchFunctionMode):
    """Each secant spans `width` times the mean magnitude of its own layer, for its own input."""

    def __init__(
        self, width: float, rows: int, attention: bool = False, seen: set[Any] | None = None
    ) -> None:
        super().__init__()
        self.width, self.rows, self.attention = width, rows, attention
        self.seen = set() if seen is None else seen  # the activations

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        bends = func in RELUS or (func in OTHER_ACTIVATIONS and self.width >= NARROWEST)
        if bends and args and (z := args[0]).requires_grad and z.ndim > 1 and len(z) == self.rows:
            self.seen.add(func)
            in_place = kwargs.get("inplace", RELUS.get(func, False))
            if func in RELUS:
                return WithSlope.apply(z, F.relu, ramp(z.detach(), self.width), in_place)

            def f(values: Tensor, in_place: bool) -> Tensor:
                mode = {"inplace": in_place} if "inplace" in kwargs else {}
                return func(values, *args[1:], **kwargs | mode)

            with torch.no_grad():
                slope = secant(f, z, min(self.width, WIDEST))
            return WithSlope.apply(z, f, slope, in_place)
        if self.attention and func is F.scaled_dot_product_attention and args:
            with torch.no_grad():
                exact = func(*args, **kwargs)
            temperature = 1 + min(2.5 * self.width, 2)
            return with_gradient_of(exact, func(args[0] / temperature, *args[1:], **kwargs))
        return func(*args, **kwargs)
