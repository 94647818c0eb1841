"""The caller's model as a function from a batch of inputs to its output."""

import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from yoao.core import backends
from yoao.core.errors import InputError, brief
from yoao.core.goals import Output
from yoao.core.outputs import as_tensors, find_scores, spread
from yoao.core.seeds import own_random_numbers, random_state
from yoao.core.smoothing import RELUS

Model = Callable[[Tensor], Any]
Normalize = tuple[float | Sequence[float], float | Sequence[float]]
# In channels-last order, each pass reorders the kernels too. An input entry repays about so many.
KERNEL_ENTRIES_REPAID = 500
RESOLUTION, USUAL_TF32_ERROR = 1e-4, 2e-3  # shares of the output; the second until it is measured
VOTES = 33  # the draws of a randomised model that decide a verdict


def out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    phrases = "can't allocate memory", "not enough memory", "out of memory"
    exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return exhausted or any(phrase in str(error) for phrase in phrases)


def set_mode(module: nn.Module, training: bool) -> None:
    """As `module.train(training)`, but a `train` that does something else is never called."""
    if all(map(train_sets_the_mode, module.modules())):
        with suppress(NotImplementedError):  # An exported graph has its mode built in.
            module.train(training)
            return
    module.training = training
    for child in module.children():
        set_mode(child, training)


def train_sets_the_mode(module: nn.Module) -> bool:
    """Some libraries, such as Ultralytics, override it with a method that starts a training job."""
    if getattr(module.train, "__func__", None) is nn.Module.train:
        return True
    first = list(inspect.signature(module.train).parameters.values())[:1]
    return any(p.name == "mode" or p.default is True for p in first)


class Network:
    """Hides the model's device, number format, normalisation and modes.

    It gives a row of numbers for each input. A task whose output is otherwise overrides `read`.
    """

    softens_attention = False  # whenever ReLUs are smoothed
    gives_tensors = True  # or else a type of its own
    opaque = False  # Its insides are out of reach, or are to be left alone: it is only queried.
    labels_only = False

    def __init__(self, model: Model, normalize: Normalize | None, device: torch.device) -> None:
        if not callable(model):
            raise InputError(
                f"The model is a {type(model).__name__}; pass a torch.nn.Module or a function, "
                "such as the one yoao.load_model returns."
            )
        own = getattr(model, "normalization", None)
        self.own_normalization = own if isinstance(own, tuple) else None
        if normalize is not None and self.own_normalization:
            raise InputError("This model normalises its own inputs; leave `normalize` out.")
        self.model, self.normalize = model, normalize
        self.resize: Callable[[Tensor], Tensor] | None = None  # for inputs at their own size
        self.rows: Tensor | None = None  # of the chunk, in the pass that the oracle has under way
        self.notes: dict[str, None] = {}
        self.activations: set[Any] = set()  # that smoothing has met
        self.randomised = self.called = False
        self.may_draw = False  # Something drew during its first pass, perhaps another thread.
        self.tf32_error: float | None = None
        self._recurrent = False
        self.rounding = 1.0  # a factor on the guard, for a model that rounds more than most
        self.coupling = 0.0  # how far the rest of a batch moves the output, as a share of it
        self.stand_ins: dict[torch.Size, Any] = {}  # for its first steps, by the shape of an input
        self._casts_itself = getattr(model, "takes_exact_pixels", False)
        self.device, self.dtype = device, None
        self.channels_last, self._kernel_entries = False, 0
        self._output_dtype = torch.float32
        self._modes: dict[nn.Module, bool] = {}
        if isinstance(model, nn.Module):
            tensors = chain(model.parameters(), model.buffers())
            first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
            if first is not None:
                self.device, self.dtype = first.device, first.dtype

    @contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        """Evaluation mode, gradients and a seed. The caller's own state is back afterwards."""
        kind = self.device.type
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(kind, enabled=False))
            stack.enter_context(backends.repeatable_kernels())
            stack.enter_context(own_random_numbers(seed, self.device))
            if "torch._dynamo" in sys.modules:
                # A compiled model would compile again for each batch size that an attack uses.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(self._restore_modes)
            if isinstance(self.model, nn.Module):
                self._borrow(self.model)
            else:
                stack.enter_context(self._borrowing_what_is_called())
            yield

    def alongside(self, model: Model) -> Self:
        """Another model on the same inputs."""
        normalize = None if hasattr(model, "normalization") else self.normalize
        other = type(self)(model, normalize, self.device)
        other.resize = self.resize
        return other

    def __call__(self, inputs: Tensor) -> Output:
        output = self.answer(inputs)
        return output.to(inputs.dtype) if isinstance(output, Tensor) else output

    def answer(self, inputs: Tensor) -> Output:
        """As the model itself returns it, in its own number format."""
        inputs = self._normalized(self.resize(inputs) if self.resize else inputs)
        before = None if self.called else random_state(self.device)
        output = self._run(inputs if self._casts_itself else inputs.to(self.dtype or inputs.dtype))
        if before:
            self._output_dtype, self.called = getattr(output, "dtype", inputs.dtype), True
            after = random_state(self.device)
            self.may_draw = before != after
            if before[0] != after[0] or (self.may_draw and threading.active_count() == 1):
                self.take_as_randomised()
        return output

    def read(self, inputs: Tensor) -> Output:
        """Calls the model."""
        output = as_tensors(self.model(inputs), inputs.device)
        if isinstance(output, Tensor) and output.shape[:1] == inputs.shape[:1]:
            return output.reshape(len(inputs), -1)
        return find_scores(output, len(inputs))

    def guard(self, clean: Output) -> Tensor:
        """How far rounding could move a margin at another batch size or on another machine."""
        return self.rounding * self.resolution * clean.abs().amax(1)

    @property
    def resolution(self) -> float:
        unmeasured = USUAL_TF32_ERROR * backends.has_tf32(self.device)
        tf32 = unmeasured if self.tf32_error is None else self.tf32_error
        return max(RESOLUTION, tf32, torch.finfo(self._output_dtype).eps)

    def discrepancy(self, output: Output, reference: Output) -> float:
        """How far a faster view's output is from the model's own, as a share of its spread."""
        return float(((output - reference).abs().amax(1) / spread(reference)).max())

    def rounding_share(self, reference: Output) -> float:
        """The discrepancy that mere rounding can make."""
        return float((self.guard(reference) / spread(reference)).min())

    @property
    def is_smooth(self) -> bool:
        """Whether it has been seen to use activations, and no ReLU among them."""
        return bool(self.activations) and self.activations.isdisjoint(RELUS)

    @property
    def is_scripted(self) -> bool:
        """While it is borrowed: whether some of its steps are TorchScript, and cannot be seen."""
        return any(isinstance(module, torch.jit.ScriptModule) for module in self._modes)

    def take_as_randomised(self) -> None:
        self.randomised = True
        self.notes[
            "The model draws random numbers, so gradients are averaged over draws, and an example "
            f"counts only if it fools most of {VOTES} fresh ones."
        ] = None

    def _run(self, inputs: Tensor) -> Output:
        # The same values in another memory order: the model and its function stay as they are.
        repaid = self._kernel_entries <= KERNEL_ENTRIES_REPAID * inputs.numel()
        reorder = self.channels_last and repaid and inputs.ndim == 4
        layout = torch.channels_last if reorder else torch.contiguous_format
        try:
            recurs = self._recurrent and inputs.requires_grad
            with backends.without_cudnn() if recurs else nullcontext():
                # A copy, since some models normalise their input in place.
                return self.read(inputs.clone(memory_format=layout))
        except Exception as error:
            if isinstance(error, InputError) or out_of_memory(error):
                raise
            if reorder:  # such as a model that flattens with `view`
                self.channels_last = False
                return self._run(inputs)
            if "Inference tensors" in str(error):
                raise InputError(
                    "The model was built under torch.inference_mode(), so it gives no gradients; "
                    "build or load it outside that block."
                ) from error
            if self.called:
                raise
            raise InputError(
                f"The model fails on a batch of shape {tuple(inputs.shape)} ({brief(error)}); "
                "check that the inputs are (batch, channels, ...) at the size that it expects."
            ) from error

    def _normalized(self, inputs: Tensor) -> Tensor:
        if self.normalize is None:
            return inputs
        shape = (-1,) + (1,) * (inputs.ndim - 2)
        mean, std = (torch.as_tensor(values).to(inputs).view(shape) for values in self.normalize)
        if {len(mean), len(std)} - {1, inputs.shape[1]} or not (std > 0).all():
            raise InputError(
                f"normalize={self.normalize} does not fit inputs with {inputs.shape[1]} channels; "
                "give one mean and one positive deviation for each."
            )
        return (inputs - mean) / std

    def _borrow(self, root: nn.Module) -> None:
        # A frozen TorchScript module has no mode.
        new = {m: getattr(m, "training", False) for m in root.modules() if m not in self._modes}
        self._modes |= new
        self._recurrent |= any(isinstance(module, nn.RNNBase) for module in new)
        if not self.called and isinstance(self.model, nn.Module):
            convolutions = (module for module in new if isinstance(module, nn.Conv2d))
            self._kernel_entries = sum(
                c.in_channels * c.out_channels * math.prod(c.kernel_size) // c.groups
                for c in convolutions
            )
            # In half precision, another order of summing moves the logits by whole steps.
            half = self.dtype in (torch.float16, torch.bfloat16)
            self.channels_last = self._kernel_entries > 0 and not half
        if any(new.values()):
            set_mode(root, False)

    def _restore_modes(self) -> None:
        # Parents come first, so each child ends in its own mode. `train` may be overridden.
        for module, training in self._modes.items():
            if getattr(module, "training", False) != training:
                set_mode(module, training)
        self._modes = {}

    @contextmanager
    def _borrowing_what_is_called(self) -> Iterator[None]:
        """A plain function does not show its modules until it calls them."""
        thread = threading.get_ident()

        def borrow(module: nn.Module, _inputs: Any) -> None:
            if module not in self._modes and threading.get_ident() == thread:
                self._borrow(module)

        owner = getattr(self.model, "__self__", None)
        if isinstance(owner, nn.Module):
            self._borrow(owner)
        with nn.modules.module.register_module_forward_pre_hook(borrow):
            yield
