"""The only way to the model: it splits work into batches and counts the passes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError, NoGradientError, brief
from yoao.core.goals import Output
from yoao.core.gradients import GradientSource
from yoao.core.network import Network, out_of_memory

# From the output of the rows in a slice, the (rows,) or (rows, k) values to differentiate.
Objective = Callable[[Output, slice], Tensor]
Passes = tuple[Output, Tensor]
DRAWS = 8  # of a randomised model, for each answer or gradient of a search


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

    def charge(self, rows: Tensor, backwards: int = 0) -> None:
        """One forward pass for each of the `rows`, which may repeat."""
        self.forwards.index_add_(0, rows, ones := torch.ones_like(rows))
        if backwards:
            self.backwards.index_add_(0, rows, ones, alpha=backwards)

    @contextmanager
    def keeping_steps(self) -> Iterator[None]:
        """For an attack inside another: its passes count, but its steps are not the caller's."""
        before = self.steps.clone()
        yield
        self.steps.copy_(before)


class Oracle:
    """Takes and returns flat rows; `rows` says whose account in `cost` a pass goes to.

    `network` gives every verdict, and `source` says how gradients are taken.
    """

    def __init__(
        self, network: Network, shape: torch.Size, batch_size: int | None,
        source: GradientSource | None = None,
    ) -> None:  # fmt: skip
        self.network, self.shape, self.source = network, shape, source or GradientSource()
        self.cost, self._source_works = Cost.zero(0, network.device), False
        # Small enough for any model, until it has been measured.
        self.batch_size = batch_size or min(max(2**16 // math.prod(shape), 4), 64)

    def using(self, batch_size: int | None = None, **wrappers: Any) -> "Oracle":
        """With the same accounts, and other fields of its `source`."""
        other = copy(self)
        other.source = replace(self.source, **wrappers)
        other.batch_size = batch_size or self.batch_size
        return other

    def outputs(self, x: Tensor, rows: Tensor) -> Output:
        """The answer of the caller's own model; the mean of several if it is randomised."""
        return self._expected(lambda: (self.draw(x, rows),), DRAWS)[0]

    def draw(self, x: Tensor, rows: Tensor) -> Output:
        """The answer of one pass."""
        self.cost.charge(rows)
        return self._in_batches(lambda part: (self.network(self.batch(x[part])),), rows)[0]

    def estimates(self, x: Tensor, rows: Tensor) -> Output:
        """The tuned view's answer. It can guide a search, but never settle a verdict."""
        self.cost.charge(rows)
        forward = GradientSource(self.source.view).around(self.network, 0)
        return self._in_batches(lambda part: (forward(self.batch(x[part])),), rows)[0]

    def draws(self, x: Tensor, rows: Tensor, count: int) -> list[Output]:
        return [self.draw(x, rows) for _ in range(count)]

    def batch(self, x: Tensor) -> Tensor:
        return x.view(-1, *self.shape)

    def differentiate(
        self, x: Tensor, rows: Tensor, objective: Objective, smoothing: float = 0.0,
        draws: int = DRAWS,
    ) -> Passes:  # fmt: skip
        """The output, and the objective's gradients: (rows, entries) or (rows, k, entries)."""

        def run(part: slice) -> Passes:
            with torch.enable_grad():
                inputs = x[part].detach().requires_grad_()
                output = self.source.around(self.network, smoothing)(self.batch(inputs))
                values = objective(output, part)
                columns = values.unbind(1) if values.ndim == 2 else [values]
                found = [input_gradient(c.sum(), inputs, c is not columns[-1]) for c in columns]
            return output.detach(), torch.stack(found, 1) if values.ndim == 2 else found[0]

        def draw() -> Passes:
            output, gradients = self._in_batches(run, rows)
            self.cost.charge(rows, gradients.shape[1] if gradients.ndim == 3 else 1)
            return output, gradients

        output, gradients = self._expected(lambda: self._by_any_source(draw, x), draws)
        sizes = torch.linalg.vector_norm(gradients.flatten(1), dim=1)
        self.cost.zero_gradient[rows] |= sizes == 0
        self.cost.bad_gradient[rows] |= ~sizes.isfinite()
        gradients.nan_to_num_(0, 0, 0)
        return output, gradients

    def _expected(self, draw: Callable[[], tuple[Any, ...]], draws: int) -> tuple[Any, ...]:
        """Expectation over transformation (Athalye et al. 2018), as a running mean."""
        means = draw()
        for drawn in range(2, draws + 1) if self.network.randomised else ():
            means = tuple(old.lerp(new, 1 / drawn) for old, new in zip(means, draw(), strict=True))
        return means

    def _by_any_source(self, draw: Callable[[], Passes], x: Tensor) -> Passes:
        """Until some gradient has come through, a dead or missing one brings in the fallbacks."""
        first, failures, passes = self.source, list[Exception](), None
        for source in first.and_its_fallbacks(self.network, self.batch(x)):
            self.source = source
            try:
                passes = draw()
            except (InputError, RuntimeError) as error:
                if self._source_works and not isinstance(error, NoGradientError):
                    raise
                failures.append(error)
                continue
            if self._source_works or passes[1].any():
                if not self._source_works:
                    self.network.notes |= dict.fromkeys(source.note())
                self._source_works = True
                return passes
        self.source = first
        if passes is None:
            # A model that fails only on inputs that need a gradient has none.
            raise next((e for e in failures if isinstance(e, NoGradientError)), failures[0])
        return passes

    def _in_batches(self, run: Callable[[slice], tuple[Any, ...]], rows: Tensor) -> tuple[Any, ...]:
        parts: list[tuple[Any, ...]] = []
        start, count = 0, len(rows)
        while start < count:
            size = min(count - start, self.batch_size)
            # Backends keep a kernel for each batch size that they meet, so use few sizes.
            if self.source.view and size > (eighth := self.batch_size // 8) > 0:
                size -= size % eighth
            self.network.rows = rows[start : start + size]
            try:
                parts.append(run(slice(start, start + size)))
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
            finally:
                self.network.rows = None
            start += size
        return parts[0] if len(parts) == 1 else tuple(map(joined, zip(*parts, strict=True)))


def joined(parts: tuple[Output, ...]) -> Output:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else sum(parts[1:], parts[0])


def input_gradient(value: Tensor, inputs: Tensor, keep: bool) -> Tensor:
    # Asking for this gradient alone skips the weights' gradients and leaves their `.grad` be.
    try:
        return torch.autograd.grad(value, inputs, retain_graph=keep)[0].contiguous()
    except RuntimeError as error:
        if out_of_memory(error):
            raise
        raise NoGradientError(
            f"The model gives no gradient for its input ({brief(error)}); write its layers in "
            "torch, give a differentiable `substitute`, or use evaluate."
        ) from error
