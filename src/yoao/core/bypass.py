"""A substitute backward pass for steps that have none: BPDA (Athalye, Carlini and Wagner 2018).

The forward values do not change.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

STAIRCASES = {"round", "floor", "ceil", "trunc", "sign"}
LAYERS = {"conv1d", "conv2d", "conv3d", "linear", "matmul", "__matmul__"}


def name_of(func: Callable[..., Any]) -> str:
    """The same for a function, a method and an exported operator."""
    return getattr(func, "__name__", "").split(".")[0]


def with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    return value.detach() + (stand_in - stand_in.detach())


class Bypass(TorchFunctionMode):
    """Takes rounding as the identity, and joins the first layer to `inputs` if it is cut off.

    With `always`, whatever comes before the first layer is taken as the identity.
    """

    def __init__(self, inputs: Tensor, always: bool) -> None:
        super().__init__()
        self.inputs, self.always, self.joined = inputs, always, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if not args or not isinstance(z := args[0], Tensor):
            return func(*args, **kwargs)
        if name == "numpy":
            return func(z.detach(), *args[1:], **kwargs)
        if name.rstrip("_") in STAIRCASES and z.requires_grad:
            value = func(z.data, *args[1:], **kwargs)
            return z if name.endswith("_") else with_gradient_of(value, z)
        fits = z.shape in (self.inputs.shape, self.inputs.flatten(1).shape)
        if name in LAYERS and fits and not self.joined:
            self.joined = True
            if self.always or not z.requires_grad:
                z = with_gradient_of(z, self.inputs.view(z.shape).to(z.dtype))
        return func(z, *args[1:], **kwargs)
