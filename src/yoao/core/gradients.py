"""Where gradients come from: wrappers around the model, each with one job, that compose."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from yoao.core.bypass import Bypass, with_gradient_of
from yoao.core.errors import InputError
from yoao.core.front_end import StandIn, stand_in_for
from yoao.core.goals import Output
from yoao.core.network import Network, out_of_memory
from yoao.core.smoothing import Smoothing
from yoao.core.tuning import TunedView

Forward = Callable[[Tensor], Output]
BYPASS_NOTE = (
    "A step of the model has no gradient, so {} stood in for it in the backward pass (BPDA); "
    "every verdict is the model's own."
)


def under(mode: Callable[[Tensor], AbstractContextManager[Any]], inner: Forward) -> Forward:
    def forward(inputs: Tensor) -> Output:
        with mode(inputs):
            return inner(inputs)

    return forward


def tuned(view: TunedView, inner: Forward) -> Forward:
    """A view that fails on some inputs is given up."""

    def forward(inputs: Tensor) -> Output:
        if view.holds:
            try:
                with view.applied(inputs.device):
                    return inner(inputs)
            except RuntimeError as error:
                if out_of_memory(error):
                    raise
            view.holds = False
        return inner(inputs)

    return forward


def substituted(substitute: Network, inner: Forward) -> Forward:
    def forward(inputs: Tensor) -> Output:
        output, stand_in = inner(inputs.detach()), substitute(inputs.to(substitute.device))
        if stand_in.shape != output.shape:
            raise InputError(
                f"The substitute has {stand_in.shape[1]} classes, and the model {output.shape[1]}; "
                "choose one with the same classes."
            )
        return with_gradient_of(output, stand_in.to(inputs.device))

    return forward


@dataclass(frozen=True)
class GradientSource:
    """Which wrappers a pass goes through when it is to be differentiated."""

    view: TunedView | None = None
    substitute: Network | None = None
    bypass: bool = False  # BPDA, for rounding, `detach` and `no_grad`
    stand_in: StandIn | None = None  # BPDA, for the steps before the first layer
    own: Callable[[Forward], Forward] | None = None  # a task's own wrapper
    smooths: bool = True

    @property
    def doubt(self) -> float:
        """How far its outputs may be from the model's own, as a share of their scale."""
        return self.view.doubt if self.view else 0.0

    def around(self, network: Network, smoothing: float) -> Forward:
        forward: Forward = tuned(self.view, network) if self.view else network
        if self.own:
            forward = self.own(forward)
        if self.stand_in:
            forward = under(self.stand_in.joining, forward)
        if self.bypass:
            forward = under(lambda _: Bypass(), forward)
        if self.substitute:
            forward = substituted(self.substitute, forward)
        if smoothing and self.smooths:
            attention, seen = network.softens_attention, network.activations
            forward = under(lambda x: Smoothing(smoothing, len(x), attention, seen), forward)
        return forward

    def and_its_fallbacks(self, network: Network, inputs: Tensor) -> Iterator["GradientSource"]:
        """Each reaches further past steps that have no gradient."""
        # A checkpointed model's backward pass runs it again, outside the view and the smoothing.
        yield from (self, plain := replace(self, view=None, smooths=False))
        if not self.substitute:
            yield from (replace(source, view=None, bypass=True) for source in (self, plain))
            if stand_in := stand_in_for(network, inputs):
                yield replace(self, view=None, bypass=True, stand_in=stand_in)

    def note(self) -> list[str]:
        used = "a linear map fitted to it" if self.stand_in else "the identity"
        return [BYPASS_NOTE.format(used)] * self.bypass
