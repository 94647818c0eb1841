"""A substitute backward pass for steps that have none: BPDA (Athalye, Carlini and Wagner 2018).

The forward values do not change.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

STAIRCASES = {"round", "floor", "ceil", "trunc", "sign"}
LAYERS = {"conv1d", "conv2d", "conv3d", "linear", "matmul", "__matmul__"}


def name_of(func: Callable[..., Any]) -> str:
    """The same for a function, a method and an exported operator."""
    return getattr(func, "__name__", "").split(".")[0]


def with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    return value.data + (stand_in - stand_in.data)  # Not `detach`, which a Bypass undoes.


class Bypass(TorchFunctionMode):
    """Carries the gradient through rounding, `detach` and `no_grad`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if not any(getattr(value, "grad_fn", None) for value in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            return func(args[0].detach(), *args[1:], **kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            if name == "detach":
                return args[0].clone()
            if name.rstrip("_") in STAIRCASES and args:
                value = func(args[0].data, *args[1:], **kwargs)
                return args[0] if name.endswith("_") else with_gradient_of(value, args[0])
            return func(*args, **kwargs)


class AtLayers(TorchFunctionMode):
    """Passes the input of each convolution or linear layer, and its number, through `visit`."""

    def __init__(self, rows: int, visit: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__()
        self.rows, self.visit, self.count = rows, visit, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        z = args[0] if args and name_of(func) in LAYERS else None
        if isinstance(z, Tensor) and z.ndim > 1 and len(z) == self.rows:
            self.count += 1
            with torch.inference_mode(False), torch.enable_grad():
                args = self.visit(self.count - 1, z), *args[1:]
        return func(*args, **(kwargs or {}))
