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

    def weights(self, fold: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.arguments["weight"].detach(), self.arguments.get("bias")
        if fold:
            norm = self.batch_norm
            statistics = norm["running_mean"], norm["running_var"], norm["eps"]
            weight, bias = nn.utils.fuse_conv_bn_weights(
                weight, bias, *statistics, norm["weight"], norm["bias"]
            )
        weight = weight.detach().to(dtype, memory_format=torch.channels_last)
        return weight, None if bias is None else bias.detach().to(dtype)


class Recorder(TorchFunctionMode):
    """Watches one pass for convolutions, and for those that feed nothing but a batch norm."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions: dict[int, Convolution] = {}  # by the id of the output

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
            self.convolutions[id(output)] = Convolution(named(CONVOLUTION, args, kwargs), output)
        elif func is F.batch_norm:
            arguments = named(BATCH_NORM, args, kwargs)
            source = self.convolutions.get(id(arguments["input"]))
            if source and not arguments["training"]:
                source.batch_norm = arguments
        return output


@dataclass(frozen=True)
class TunedWeights:
    original: Tensor  # held so that its id stays its own
    weight: Tensor
    bias: Tensor | None
    folded_mean: Tensor | None  # the running mean of the batch norm that was folded in


class TunedView(TorchFunctionMode):
    """Convolutions with channels-last weights and folded batch norm, in bfloat16 if `half`."""

    def __init__(self, recorder: Recorder, half: bool) -> None:
        super().__init__()
        self.half, self.holds = half, True
        self.doubt = 0.0  # how far its logits may be from the model's, as a share of their spread
        self._weights: dict[int, TunedWeights] = {}
        self._waiting: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        convolutions = recorder.convolutions.values()
        calls = Counter(id(convolution.arguments["weight"]) for convolution in convolutions)
        for convolution in convolutions:
            original = convolution.arguments["weight"]
            # Weights that are computed in each pass, or used twice, are left alone.
            if isinstance(original, nn.Parameter) and calls[id(original)] == 1:
                fold = bool(convolution.batch_norm) and convolution.uses == 1
                # bfloat16 cannot hold a change of one level, so pixels meet full precision.
                reads_pixels = convolution is next(iter(convolutions))
                dtype = torch.bfloat16 if half and not reads_pixels else original.dtype
                mean = convolution.batch_norm["running_mean"] if fold else None
                tuned = TunedWeights(original, *convolution.weights(fold, dtype), mean)
                self._weights[id(original)] = tuned

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        try:
            with self, torch.autocast(device.type, torch.bfloat16, enabled=self.half):
                yield
        finally:
            self._waiting.clear()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d:
            arguments = named(CONVOLUTION, args, kwargs)
            if tuned := self._weights.get(id(arguments["weight"])):
                return self._convolve(arguments, tuned)
        elif func is F.batch_norm:
            arguments = named(BATCH_NORM, args, kwargs)
            waiting = self._waiting.pop(id(arguments["input"]), None)
            if waiting and waiting[2] is arguments["running_mean"]:
                return waiting[1]
        return func(*args, **kwargs)

    def _convolve(self, arguments: dict[str, Any], tuned: TunedWeights) -> Tensor:
        arguments["weight"], arguments["bias"] = tuned.weight, tuned.bias
        if self.half and tuned.weight.dtype != torch.bfloat16:
            with torch.autocast(tuned.weight.device.type, enabled=False):
                output = F.conv2d(**arguments | {"input": arguments["input"].float()})
        else:
            output = F.conv2d(**arguments)
        if tuned.folded_mean is None:
            return output
        # The output already includes its batch norm, so it is released there. A branch that the
        # recorded pass did not take gets NaN in its place, and can never give a plausible answer.
        stand_in = output.new_full((), math.nan).expand_as(output)
        self._waiting[id(stand_in)] = stand_in, output, tuned.folded_mean
        return stand_in
