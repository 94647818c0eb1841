"""The only way to the model: it splits work into batches and counts the passes."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from yoao.core.bypass import Bypass, with_gradient_of
from yoao.core.classifier import Classifier, out_of_memory
from yoao.core.errors import InputError, NoGradientError, brief
from yoao.core.front_end import StandIn, fit_stand_in
from yoao.core.outputs import spread
from yoao.core.smoothing import Smoothing
from yoao.core.tuning import Recorder, TunedView, counting_saved_bytes, has_fast_bfloat16

# From the logits of the rows in a slice, the (rows,) or (rows, k) values to differentiate.
Objective = Callable[[Tensor, slice], Tensor]
Passes = tuple[Tensor, Tensor]

# Tuning costs a few passes and a copy of the weights. It pays once gradient passes have moved
# about this many bytes of activations.
WORTH_TUNING_BYTES = 100 << 20
FEWEST_PASSES = 24  # Whatever the model, fewer cannot repay the four that setting up takes.
HALF_ERROR = 0.02  # the most that bfloat16 may move the logits, as a share of their spread
STAND_IN_ROWS = 4
DRAWS = 8  # of a randomised model, for each answer or gradient of a search
BYPASS_NOTE = (
    "A step of the model has no gradient, so {} stood in for it in the backward pass (BPDA); "
    "every verdict is the model's own."
)


@dataclass(frozen=True)
class Cost:
    """What has been spent on each row of a chunk."""

    steps: Tensor
    forwards: Tensor
    backwards: Tensor
    zero_gradient: Tensor  # whether one was all zero
    bad_gradient: Tensor  # whether one had entries that were not finite

    @classmethod
    def zero(cls, count: int, device: torch.device) -> "Cost":
        steps, forwards, backwards = torch.zeros(3, count, dtype=torch.long, device=device)
        return cls(steps, forwards, backwards, steps.bool(), steps.bool())

    @contextmanager
    def keeping_steps(self) -> Iterator[None]:
        """For an attack inside another: its passes count, but its steps are not the caller's."""
        before = self.steps.clone()
        yield
        self.steps.copy_(before)


class Cache(Protocol):
    def fetch(
        self, question: str, x: Tensor, classes: Tensor, compute: Callable[[Tensor], Tensor]
    ) -> Tensor: ...


class Oracle:
    """Takes and returns flat rows; `rows` says whose account in `cost` a pass goes to."""

    def __init__(self, classifier: Classifier, shape: torch.Size, batch_size: int | None) -> None:
        self.classifier, self.shape = classifier, shape
        self.cost = Cost.zero(0, classifier.device)
        self.cache: Cache | None = None
        self.view: TunedView | None = None
        # How far the view's logits may be from the model's own, as a share of their spread.
        self.doubt = 0.0
        self.substitute: Classifier | None = None  # gives the gradients in the model's place
        self.bypass = False
        self.stand_in: StandIn | None = None  # for the steps before the first layer
        self.softens_attention = False  # whenever ReLUs are smoothed
        self._may_smooth, self._alive = True, False
        self._fit_batch = batch_size is None
        # Small enough for any model, until `prepare` has measured this one.
        self._safe_batch_size = min(max(2**16 // math.prod(shape), 4), 64)
        self.batch_size = batch_size or self._safe_batch_size

    def prepare(self, x: Tensor, count: int, gradients: int, allow_half: bool) -> None:
        """Fit the batch size, and tune the model if `gradients` for `count` inputs repay that."""
        few = count * max(gradients, 1) <= FEWEST_PASSES
        if few or count * max(gradients // 4, 1) <= self._safe_batch_size:
            return
        rows = slice(min(2, self.batch_size))
        x = x[rows]
        recorder = Recorder()
        try:
            with torch.enable_grad(), counting_saved_bytes() as saved, recorder:
                reference = self._call(x.clone().requires_grad_()).detach()
        except (RuntimeError, MemoryError, InputError):
            return  # The run proper meets the same fault, and explains it.
        self.cost.forwards[rows] += 1
        activation_bytes = max(sum(saved.values()), x.nbytes) // len(x)
        if self._fit_batch:
            self.batch_size = fitting_batch_size(activation_bytes, x.device)
        work = activation_bytes * count * gradients
        if work <= WORTH_TUNING_BYTES or self.classifier.randomised or self.substitute:
            return
        allow_half &= self.classifier.dtype == torch.float32 and has_fast_bfloat16(x.device)
        rounding = float((self.classifier.guard(reference) / spread(reference)).min())
        # In full precision, the view changes only convolutions.
        for half in [True] * allow_half + [False] * bool(recorder.convolutions):
            self.view = TunedView(recorder, half)
            error = self._view_error(x, reference)
            self.cost.forwards[rows] += 1
            if error <= (HALF_ERROR if half else rounding):
                self.doubt = max(4 * error, HALF_ERROR if half else rounding)
                return
        self.view, self.doubt = None, 0.0

    def logits(self, x: Tensor, rows: Tensor) -> Tensor:
        """The answer of the caller's own model; the mean of several if it is randomised."""
        first = self._draw(x, rows)
        if not self.classifier.randomised:
            return first
        return torch.cat([first[None], self.draws(x, rows, DRAWS - 1)]).mean(0)

    def answer(self, x: Tensor, rows: Tensor) -> Tensor:
        """The scores as the model returns them, for one batch."""
        self.cost.forwards[rows] += 1
        return self.classifier.answer(x.view(-1, *self.shape))

    def pass_alone(self) -> None:
        self.batch_size, self._fit_batch = 1, False

    def learn_stand_in(self, x: Tensor) -> StandIn | None:
        """For the steps before the first layer, from their response near some inputs."""
        known, batch = self.classifier.stand_ins, x[:STAND_IN_ROWS].detach().view(-1, *self.shape)
        if self.shape not in known:
            known[self.shape] = fit_stand_in(self.classifier, batch)
        return known[self.shape]

    def draws(self, x: Tensor, rows: Tensor, count: int) -> Tensor:
        """The answers of `count` passes: (count, rows, classes)."""
        return torch.stack([self._draw(x, rows) for _ in range(count)])

    def differentiate(
        self,
        x: Tensor,
        rows: Tensor,
        objective: Objective,
        smoothing: float = 0.0,
        draws: int = DRAWS,
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the objective's gradients: (rows, entries) or (rows, k, entries)."""

        def run(part: slice) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                inputs = x[part].detach().requires_grad_()
                logits = self._call_for_gradient(inputs, smoothing)
                values = objective(logits, part)
                columns = values.unbind(1) if values.ndim == 2 else [values]
                found = [
                    input_gradient(column.sum(), inputs, keep=column is not columns[-1])
                    for column in columns
                ]
            return logits.detach(), torch.stack(found, 1) if values.ndim == 2 else found[0]

        def draw() -> Passes:
            logits, gradients = self._in_batches(run, len(x))
            each, ones = gradients.shape[1] if gradients.ndim == 3 else 1, torch.ones_like(rows)
            self.cost.forwards.index_add_(0, rows, ones)  # Rows may repeat.
            self.cost.backwards.index_add_(0, rows, ones, alpha=each)
            return logits, gradients

        logits, gradients = self._by_any_means(draw, x, smoothing)
        # Expectation over transformation (Athalye et al. 2018), as a running mean.
        for drawn in range(2, draws + 1) if self.classifier.randomised else ():
            more_logits, more_gradients = draw()
            logits, gradients = (
                logits.lerp(more_logits, 1 / drawn),
                gradients.lerp(more_gradients, 1 / drawn),
            )
        sizes = torch.linalg.vector_norm(gradients.flatten(1), dim=1)
        if not sizes.log().sum().isfinite():  # One test for both faults, which are rare.
            self.cost.zero_gradient[rows] |= sizes == 0
            self.cost.bad_gradient[rows] |= ~sizes.isfinite()
            gradients.nan_to_num_(0, 0, 0)
        return logits, gradients

    def _by_any_means(self, draw: Callable[[], Passes], x: Tensor, smoothing: float) -> Passes:
        """Until some gradient has come through, a dead or missing one brings in BPDA."""
        if self._alive:
            return self._even_without_the_view(draw, smoothing)
        failures: list[Exception] = []
        passes = None
        for way_back in self._ways_back(x):
            self.bypass, self.stand_in = way_back
            try:
                passes = self._even_without_the_view(draw, smoothing)
            except (InputError, RuntimeError) as error:
                failures.append(error)
                continue
            if passes[1].any():
                self._alive = True
                if self.bypass:
                    used = "a linear map fitted to it" if self.stand_in else "the identity"
                    self.classifier.notes[BYPASS_NOTE.format(used)] = None
                return passes
        self.bypass, self.stand_in = False, None
        if passes is None:
            # A model that fails only on inputs that need a gradient has none.
            raise next((e for e in failures if isinstance(e, NoGradientError)), failures[0])
        return passes

    def _ways_back(self, x: Tensor) -> Iterator[tuple[bool, StandIn | None]]:
        yield False, None
        if not self.substitute:
            yield True, None
            if stand_in := self.learn_stand_in(x):
                yield True, stand_in

    def _even_without_the_view(self, draw: Callable[[], Passes], smoothing: float) -> Passes:
        try:
            return draw()
        except NoGradientError:
            if not (self.view or (smoothing and self._may_smooth)):
                raise
        # Such as a checkpointed model, whose backward pass runs it again outside the view.
        before, self.view, self._may_smooth = (self.view, self._may_smooth), None, False
        try:
            return draw()
        except NoGradientError:
            self.view, self._may_smooth = before
            raise

    def remembered(
        self, question: str, x: Tensor, classes: Tensor, compute: Callable[[Tensor], Passes]
    ) -> Passes:
        """What `compute` gives for the rows of `x` that it is handed, from the cache if possible.

        The answer is (rows, k) numbers and (rows, any) gradients. It must depend on nothing but
        the model, the input, the `question` and the input's row of `classes`.
        """
        if self.cache is None:
            return compute(torch.arange(len(x), device=x.device))

        def packed(rows: Tensor) -> Tensor:
            numbers, gradients = compute(rows)
            width = numbers.new_full((len(rows), 1), numbers.shape[1])
            return torch.cat([width, numbers, gradients.flatten(1)], 1)

        found = self.cache.fetch(question, x, classes, packed)
        end = 1 + int(found[0, 0])
        return found[:, 1:end].clone(), found[:, end:].clone()

    def _draw(self, x: Tensor, rows: Tensor) -> Tensor:
        self.cost.forwards.index_add_(0, rows, torch.ones_like(rows))  # Rows may repeat.
        return self._in_batches(lambda part: (self._call(x[part]),), len(x))[0]

    def _call(self, x: Tensor) -> Tensor:
        return self.classifier(x.view(-1, *self.shape))

    def _call_for_gradient(self, x: Tensor, smoothing: float) -> Tensor:
        with ExitStack() as stack:
            if smoothing and self._may_smooth:
                stack.enter_context(Smoothing(smoothing, len(x), self.softens_attention))
            if self.substitute:
                stand_in = self.substitute(x.view(-1, *self.shape).to(self.substitute.device))
                logits = self._call(x.detach())
                if stand_in.shape != logits.shape:
                    raise InputError(
                        f"The substitute has {stand_in.shape[1]} classes, and the model "
                        f"{logits.shape[1]}; choose one with the same classes."
                    )
                return with_gradient_of(logits, stand_in.to(x.device))
            if self.bypass:
                stack.enter_context(Bypass())
            if self.stand_in:
                stack.enter_context(self.stand_in.joining(x.view(-1, *self.shape)))
            if self.view is None:
                return self._call(x)
            try:
                with self.view.applied(x.device):
                    logits = self._call(x)
                if logits.isfinite().all():
                    return logits
            except RuntimeError as error:
                if out_of_memory(error):
                    raise
            self.view = None  # It does not hold for these inputs.
            return self._call(x)

    def _view_error(self, x: Tensor, reference: Tensor) -> float:
        logits = self._call_for_gradient(x, smoothing=0.0)
        if self.view is None:
            return math.inf
        return float(((logits - reference).abs().amax(1) / spread(reference)).max())

    def _in_batches(self, run: Callable[[slice], tuple[Tensor, ...]], count: int) -> list[Tensor]:
        outputs: list[Tensor] = []
        start = 0
        while start < count:
            size = min(count - start, self.batch_size)
            # Backends keep a kernel for each batch size that they meet, so use few sizes.
            if self.view and size > (eighth := self.batch_size // 8) > 0:
                size -= size % eighth
            part = slice(start, start + size)
            try:
                pieces = run(part)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                if size == 1:
                    raise InputError(
                        f"Memory ran out on a single input of shape {tuple(self.shape)}; "
                        "use smaller inputs or a device with more memory."
                    ) from error
                self.batch_size = size // 2
                continue
            if size == count:
                return list(pieces)
            outputs = outputs or [piece.new_empty(count, *piece.shape[1:]) for piece in pieces]
            for output, piece in zip(outputs, pieces, strict=True):
                output[part] = piece
            start += size
        return outputs


def fitting_batch_size(activation_bytes: int, device: torch.device) -> int:
    def within(budget: int, most: int) -> int:
        return min(2 ** int(math.log2(max(budget // activation_bytes, 1))), most)

    if device.type == "cuda":
        return within(torch.cuda.mem_get_info(device)[0] // 3, 2048)
    # On a CPU, larger batches lose more to the cache and to fresh pages than they save in Python.
    return max(within(300 << 20, 64), within(32 << 20, 512))


def input_gradient(value: Tensor, inputs: Tensor, keep: bool) -> Tensor:
    # Asking for this gradient alone skips the weights' gradients and leaves their `.grad` be.
    try:
        return torch.autograd.grad(value, inputs, retain_graph=keep)[0].contiguous()
    except RuntimeError as error:
        if out_of_memory(error):
            raise
        raise NoGradientError(
            f"The model gives no gradient for its input ({brief(error)}); write its layers "
            "in torch, give a differentiable `substitute`, or use evaluate."
        ) from error
