"""A goal that the caller writes as a function of the model's output."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from yoao.core.errors import InputError, brief
from yoao.core.goals import Goal
from yoao.core.network import Model, Network, Normalize, out_of_memory
from yoao.core.norms import TINY
from yoao.core.outputs import as_tensors
from yoao.core.task import Request, Task

TILT = 1e-3  # of the output's size


class AnyOutput(Network):
    """Gives all the model's tensors side by side, and can put them back into their form."""

    def read(self, inputs: Tensor) -> Tensor:
        leaves, self._form = tree_flatten(as_tensors(self.model(inputs), inputs.device))
        rows = [isinstance(x, Tensor) and x.shape[:1] == inputs.shape[:1] for x in leaves]
        if not any(rows):
            raise InputError("The model must return a tensor with a row for each input.")
        pairs = list(zip(leaves, rows, strict=True))
        self._parts = [(x[:0].detach() if own else x, own) for x, own in pairs]
        flat = torch.cat([x.reshape(len(inputs), -1) for x, own in pairs if own], 1)
        return flat if flat.is_floating_point() else flat.float()

    def formed(self, output: Tensor) -> Any:
        columns = iter(output.split([x.shape[1:].numel() for x, own in self._parts if own], 1))

        def restored(like: Tensor) -> Tensor:
            values = next(columns).reshape(len(output), *like.shape[1:])
            return values if like.is_floating_point() else values.to(like.dtype)

        return tree_unflatten([restored(x) if own else x for x, own in self._parts], self._form)


@dataclass(frozen=True)
class OwnGoal(Goal):
    function: Callable[[Tensor, Tensor], Tensor]  # from outputs and their truth, (rows, margins)
    truth: Tensor
    clean: Tensor
    # How far the margin moves with the output. Guards and tolerances are in the output's units.
    sensitivity: Tensor

    def gaps(self, output: Tensor) -> Tensor:
        if output.requires_grad:  # A distance from the clean output has no gradient at x itself.
            output = output + tilt(self.clean) * (output == self.clean).all(1, True)
        return -self.function(output, self.truth) / self.sensitivity[:, None]

    def valid(self, output: Tensor) -> Tensor:
        return super().valid(output) & ~self.gaps(output).isnan().any(1)


def tilt(clean: Tensor) -> Tensor:
    pattern = torch.arange(1, clean.shape[1] + 1).to(clean).square().sin()
    return TILT * pattern * clean.abs().amax(1, True).clamp(min=TILT)


@dataclass(frozen=True)
class Custom(Task):
    """A goal of your own: an input is fooled where `margin(output, truth)` is negative.

    Args:
        margin: Gets the model's output for a batch, in the model's own form, and those inputs'
            rows of the labels. Without labels it gets their clean output. It returns a number for
            each row, or several of which any may be negative, and should be differentiable.
    """

    graded = separate_outputs = True
    takes_targets = False
    margin: Callable[..., Tensor]

    def __post_init__(self) -> None:
        if not callable(self.margin):
            raise InputError("Custom takes a function, (output, truth) -> a margin for each row.")

    def goal(self, clean: Tensor, request: Request) -> OwnGoal:
        network, labelled = request.network, request.labels is not None
        assert isinstance(network, AnyOutput)
        truth = clean.clone() if request.labels is None else request.labels

        def function(output: Tensor, truth: Tensor) -> Tensor:
            if not len(output):
                return output[:, :1]
            extra = truth if labelled else network.formed(truth)
            return self._margins(network.formed(output), extra, len(output)).to(output)

        size = clean.abs().amax(1).clamp(min=TINY)
        sensitivity = function(clean, truth).amin(1).abs() / size
        with torch.enable_grad(), suppress(RuntimeError):  # It may have no gradient.
            near = (clean + tilt(clean)).requires_grad_()
            (slope,) = torch.autograd.grad(function(near, truth).amin(1).sum(), near)
            sensitivity = sensitivity.fmax(slope.abs().sum(1))
        usable = sensitivity.isfinite() & (sensitivity > 0)
        return OwnGoal(function, truth, clean.clone(), sensitivity.where(usable, 1))

    def _margins(self, output: Any, truth: Any, count: int) -> Tensor:
        try:
            found = self.margin(output, truth) if self._takes_truth() else self.margin(output)
        except Exception as error:
            if isinstance(error, InputError) or out_of_memory(error):
                raise
            raise InputError(
                f"The margin function fails on {count} rows ({brief(error)}); it gets any few of "
                "the inputs at a time, so pass whatever differs between them as the labels."
            ) from error
        if not isinstance(found, Tensor) or found.shape[:1] != (count,):
            raise InputError(
                f"The margin function returned {getattr(found, 'shape', type(found).__name__)} for "
                f"{count} inputs; return a tensor with a number for each, and take no mean."
            )
        if found.dtype == torch.bool:
            raise InputError(
                "The margin function returned True and False; return how far each row is from "
                "the goal, negative where it is reached."
            )
        return found.reshape(count, -1)

    def _takes_truth(self) -> bool:
        try:
            inspect.signature(self.margin).bind(None, None)
        except (TypeError, ValueError):
            return False
        return True

    def describe(self, targeted: bool) -> str:
        return f"the margin {getattr(self.margin, '__name__', 'function')} turns negative"

    def network(self, model: Model, normalize: Normalize | None, device: torch.device) -> AnyOutput:
        return AnyOutput(model, normalize, device)

    def figures(self, goal: OwnGoal, output: Tensor) -> dict[str, Tensor]:
        return {"margin": replace(goal, guard=None).margin(output) * goal.sensitivity}
