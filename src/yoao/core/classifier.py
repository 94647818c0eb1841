"""The caller's model as a function from a batch of inputs to logits."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from yoao.errors import InputError, brief

Model = Callable[[Tensor], Any]
Normalize = tuple[float | Sequence[float], float | Sequence[float]]


def out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    phrases = "can't allocate memory", "not enough memory", "out of memory"
    exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return exhausted or any(phrase in str(error) for phrase in phrases)


class Classifier:
    """Hides the model's device, number format, normalisation and kind of output."""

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
        self.notes: dict[str, None] = {}
        self.randomised = False
        self.device, self.dtype = device, None
        self._channels_last = False
        self._gives_probabilities: bool | None = None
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
            stack.enter_context(torch.random.fork_rng([self.device] if kind == "cuda" else []))
            torch.default_generator.manual_seed(seed)
            if kind == "cuda":
                torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)
            if "torch._dynamo" in sys.modules:
                # A compiled model would compile again for each batch size that an attack uses.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(self._restore_modes)
            if isinstance(self.model, nn.Module):
                self._borrow(self.model)
            else:
                stack.enter_context(self._borrowing_what_is_called())
            yield

    def __call__(self, inputs: Tensor) -> Tensor:
        dtype = inputs.dtype
        inputs = self._normalized(inputs).to(self.dtype or dtype)
        if self._gives_probabilities is None:
            scores = self._first_call(inputs)
        else:
            scores = self._scores(inputs)
        # Models rule classes out with −∞.
        scores = scores.to(dtype).masked_fill(scores.isneginf(), -1e9)
        if self._gives_probabilities:
            return scores.clamp(min=torch.finfo(dtype).tiny).log()
        return scores

    def guard(self, clean: Tensor) -> Tensor:
        """How far rounding could move a margin at another batch size or on another machine."""
        eps = torch.finfo(self._output_dtype).eps
        # TensorFloat-32, which CUDA convolutions use by default, keeps ten bits.
        resolution = max(2e-3 if self.device.type == "cuda" else 1e-4, eps)
        return resolution * spread(clean) + 2 * eps * contenders(clean)

    def _first_call(self, inputs: Tensor) -> Tensor:
        before = self._random_state()
        scores = self._scores(inputs)
        self._output_dtype = scores.dtype
        self.randomised = not torch.equal(before, self._random_state())
        if self.randomised:
            self.notes[
                "The model draws random numbers, so each verdict holds for one draw only; "
                "fix its randomness, or average several draws inside it."
            ] = None
        finite = scores.detach()[scores.isfinite().all(1)].float()
        tolerance = max(1e-5, 4 * torch.finfo(scores.dtype).eps)
        sums_to_one = ((finite.sum(1) - 1).abs() < tolerance).all()
        self._gives_probabilities = bool(len(finite) and sums_to_one and (finite >= 0).all())
        if self._gives_probabilities:
            self.notes[
                "The model returns probabilities, so their logarithms were used; "
                "remove its softmax if very confident inputs are not fooled."
            ] = None
        return scores

    def _scores(self, inputs: Tensor) -> Tensor:
        # The same values in another memory order: the model and its function stay as they are.
        reorder = self._channels_last and inputs.ndim == 4
        layout = torch.channels_last if reorder else torch.contiguous_format
        try:
            # A copy, since some models normalise their input in place.
            output = self.model(inputs.clone(memory_format=layout))
        except Exception as error:
            if out_of_memory(error) or self._gives_probabilities is not None:
                raise
            if reorder:  # such as a model that flattens with `view`
                self._channels_last = False
                return self._scores(inputs)
            if "Inference tensors" in str(error):
                raise InputError(
                    "The model was built under torch.inference_mode(), so it gives no gradients; "
                    "build or load it outside that block."
                ) from error
            raise InputError(
                f"The model fails on a batch of shape {tuple(inputs.shape)} ({brief(error)}); "
                "check that the inputs are (batch, channels, ...) at the size that it expects."
            ) from error
        return find_scores(output, len(inputs))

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

    def _random_state(self) -> Tensor:
        states = [torch.get_rng_state()]
        if self.device.type == "cuda":
            states.append(torch.cuda.get_rng_state(self.device))
        return torch.cat(states)

    def _borrow(self, root: nn.Module) -> None:
        new = {module: module.training for module in root.modules() if module not in self._modes}
        self._modes |= new
        if self._gives_probabilities is None and isinstance(self.model, nn.Module):
            self._channels_last = any(isinstance(module, nn.Conv2d) for module in new)
        if any(new.values()):
            root.eval()

    def _restore_modes(self) -> None:
        # Parents come first, so each child ends in its own mode. `train` may be overridden.
        for module, training in self._modes.items():
            if module.training != training:
                module.train(training)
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


def spread(logits: Tensor) -> Tensor:
    """The range of each row's logits. A class ruled out by a huge negative one does not count."""
    return (logits.amax(1) - logits.amin(1)).minimum(10 * contenders(logits))


def contenders(logits: Tensor) -> Tensor:
    """The magnitude of the two highest logits."""
    return logits.topk(2).values.abs().amax(1)


def find_scores(output: Any, count: int) -> Tensor:
    """The (count, classes) tensor in what the model returned."""
    if isinstance(output, Mapping):
        parts = [output["logits"]] if "logits" in output else list(output.values())
    else:
        output = getattr(output, "logits", output)
        parts = list(output) if isinstance(output, tuple | list) else [output]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if len(tensors) == 1 and tensors[0].squeeze().ndim == 1 + (count > 1):
        # Such as (count, classes, 1, 1), or a batch of one that the model squeezed away.
        tensors = [torch.atleast_2d(tensors[0].squeeze())]
    found = [t for t in tensors if t.ndim == 2 and len(t) == count and t.is_floating_point()]
    if len(found) == 1 and found[0].shape[1] > 1:
        return found[0]
    if len(tensors) == 1 and tensors[0].numel() == count and tensors[0].is_floating_point():
        raise InputError(
            "The model returns one score per input; wrap it to return two logits, "
            "such as torch.cat([torch.zeros_like(z), z], dim=1)."
        )
    seen = [
        tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts
    ]
    raise InputError(
        f"The model returned {seen} for {count} inputs; wrap it to return one tensor of logits "
        f"of shape ({count}, classes)."
    )
