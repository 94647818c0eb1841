"""A faster view of a model, for gradients. The model itself is neither copied nor changed.

The view intercepts the torch functions that the model calls, so it needs no tracing and works
for any Python code.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

CONVOLUTION = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
LINEAR = "input", "weight", "bias"
BATCH_NORM = "input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"


def named(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names, args, strict=False)) | kwargs


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def counting_saved_bytes() -> Iterator[dict[int, int]]:
    """Collects the size of each activation that autograd keeps for the backward pass."""
    sizes: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield sizes


@dataclass
class Convolution:
    """One convolution seen in a pass, and what became of its output."""

    arguments: dict[str, Any]
    output: Tensor
    uses: int = 0
    batch_norm: dict[str, Any] = field(default_factory=dict)


class Recorder(TorchFunctionMode):
    """Watches one pass for its layers, and for convolutions that feed only a batch norm."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions: dict[int, Convolution] = {}  # by the id of the output
        self.layers: list[dict[str, Any]] = []  # the arguments of those, and of linear layers

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        # Asking for a shape or a device is no use of the values.
        if not isinstance(output, int | torch.Size | torch.dtype | torch.device):
            for argument in (*args, *kwargs.values()):
                for part in argument if isinstance(argument, tuple | list) else [argument]:
                    if source := self.convolutions.get(id(part)):
                        source.uses += 1
        if func is F.conv2d:
            self.layers.append(named(CONVOLUTION, args, kwargs))
            self.convolutions[id(output)] = Convolution(self.layers[-1], output)
        elif func is F.linear:
            self.layers.append(named(LINEAR, args, kwargs))
        elif func is F.batch_norm:
            arguments = named(BATCH_NORM, args, kwargs)
            source = self.convolutions.get(id(arguments["input"]))
            if source and not arguments["training"]:
                source.batch_norm = arguments
        return output


@dataclass(frozen=True)
class TunedLayer:
    original: Tensor  # held so that its id stays its own
    weight: Tensor
    bias: Tensor | None
    folded_mean: Tensor | None  # the running mean of the batch norm that was folded in

    @classmethod
    def of(cls, layer: dict[str, Any], norm: dict[str, Any], dtype: torch.dtype) -> "TunedLayer":
        weight, bias = layer["weight"].detach(), layer.get("bias")
        if norm:
            statistics = norm["running_mean"], norm["running_var"], norm["eps"]
            weight, bias = nn.utils.fuse_conv_bn_weights(
                weight, bias, *statistics, norm["weight"], norm["bias"]
            )
        layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
        weight = weight.detach().to(dtype, memory_format=layout)
        bias = None if bias is None else bias.detach().to(dtype)
        return cls(layer["weight"], weight, bias, norm.get("running_mean"))


class UnseenBranchError(RuntimeError):
    """The model uses a convolution's output in a way that the recorded pass did not show."""


class TunedView(TorchFunctionMode):
    """Layers with channels-last weights and folded batch norm, in bfloat16 if `half`."""

    def __init__(self, recorder: Recorder, half: bool) -> None:
        super().__init__()
        self.half, self.holds = half, True
        # How far its logits were from the model's on trial, and may be, as shares of their spread.
        self.error = self.doubt = 0.0
        self._layers: dict[int, TunedLayer] = {}
        self._waiting: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        layers = recorder.layers
        calls = Counter(id(layer["weight"]) for layer in layers)
        norms = {
            id(c.arguments): c.batch_norm for c in recorder.convolutions.values() if c.uses == 1
        }
        # bfloat16 cannot hold a change of one level, nor tell two near scores apart.
        self._ends = {id(layer["weight"]) for layer in layers[:1] + layers[-1:]}
        self._first = {id(layer["weight"]) for layer in layers[:-1][:1]}
        for layer in layers:
            # Weights that are computed in each pass, or used twice, are left alone.
            if isinstance(weight := layer["weight"], nn.Parameter) and calls[id(weight)] == 1:
                dtype = torch.bfloat16 if half and id(weight) not in self._ends else weight.dtype
                self._layers[id(weight)] = TunedLayer.of(layer, norms.get(id(layer), {}), dtype)

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        try:
            with self, torch.autocast(device.type, torch.bfloat16, enabled=self.half):
                yield
            if self._waiting:
                raise UnseenBranchError
        finally:
            self._waiting.clear()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm:
            arguments = named(BATCH_NORM, args, kwargs)
            waiting = self._waiting.get(id(arguments["input"]))
            if waiting and waiting[2] is arguments["running_mean"]:
                return self._waiting.pop(id(arguments["input"]))[1]
        elif func is F.conv2d or func is F.linear:
            arguments = named(CONVOLUTION, args, kwargs)
            if layer := self._layers.get(id(arguments["weight"])):
                return self._apply(func, arguments, layer)
        return func(*args, **kwargs)

    def _apply(
        self, func: Callable[..., Tensor], arguments: dict[str, Any], layer: TunedLayer
    ) -> Tensor:
        arguments["weight"], arguments["bias"] = layer.weight, layer.bias
        if self.half and id(layer.original) in self._ends:
            with torch.autocast(layer.weight.device.type, enabled=False):
                output = func(**arguments | {"input": arguments["input"].float()})
            # Or else the shortcuts would carry single precision on, and convert it at each block.
            output = output.bfloat16() if id(layer.original) in self._first else output
        else:
            output = func(**arguments)
        if layer.folded_mean is None:
            return output
        # The output already includes its batch norm, so it is released there. A branch that the
        # recorded pass did not take gets NaN in its place, and can never give a plausible answer.
        stand_in = output.new_full((), math.nan).expand_as(output)
        self._waiting[id(stand_in)] = stand_in, output, layer.folded_mean
        return stand_in
