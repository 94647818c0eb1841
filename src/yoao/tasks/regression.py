"""Regression: each output is a value, which may be so far off."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.goals import Goal, all_within, soft_maximum
from yoao.core.network import Model, Network, Normalize
from yoao.core.samples import as_tensor
from yoao.core.task import Request, Task

MOST_GUARD = 1e-3  # of the tolerance, unless the number format itself is coarser
VALUES_NAMED = 4


class Regressor(Network):
    tolerance = math.inf

    def guard(self, clean: Tensor) -> Tensor:
        """A share of a large value would swallow a small tolerance."""
        size = clean.abs().amax(1)
        usual = (self.resolution * size).clamp(max=MOST_GUARD * self.tolerance)
        rounding = 4 * torch.finfo(self._output_dtype).eps * (size + self.tolerance)
        return self.rounding * usual.maximum(rounding)


def magnitude(errors: Tensor) -> Tensor:
    """As `abs`, but with a gradient at 0, where an output is that is its own truth."""
    return errors.where(errors >= 0, -errors)


@dataclass(frozen=True)
class ValueGoal(Goal):
    """Take some output beyond the tolerance of its value, or all to within that of `wanted`."""

    values: Tensor
    tolerance: Tensor
    wanted: Tensor | None = None

    @property
    def targeted(self) -> bool:
        return self.wanted is not None

    def gaps(self, output: Tensor) -> Tensor:
        """Each output has a boundary above its value, and one below."""
        errors = output - self.values
        return torch.cat([errors - self.tolerance, -errors - self.tolerance], 1)

    def margin(self, output: Tensor, temperature: Tensor | None = None) -> Tensor:
        """Only the nearer of an output's boundaries pulls, since the two would cancel."""
        aim = self.values if self.wanted is None else self.wanted
        excesses = magnitude(output - aim) - self.tolerance
        if self.targeted:
            return self.guarded(all_within(excesses, temperature))
        return self.guarded(-soft_maximum(excesses, temperature))

    def loss(self, output: Tensor) -> Tensor:
        """The root mean square error, in tolerances."""
        aim = self.values if self.wanted is None else self.wanted
        error = (magnitude(output - aim) / self.tolerance + 1e-6).norm(dim=1)
        return (-error if self.targeted else error) / math.sqrt(output.shape[1])

    def harm(self, output: Tensor) -> Tensor:
        return self.loss(output)

    def valid(self, output: Tensor) -> Tensor:
        return super().valid(output) & self.values.isfinite().all(1)


@dataclass(frozen=True)
class Regression(Task):
    """A model whose outputs are values. An input is fooled once one is too far from its truth.

    The truth is (inputs,) or (inputs, outputs), and without it the model's own values serve.
    With targets, every output has to come within the tolerance of its target.

    Args:
        tolerance: The largest error that is still right: one for all outputs, or one for each.
    """

    graded = separate_outputs = True
    tolerance: float | Sequence[float]

    def __post_init__(self) -> None:
        sizes = self.tolerances
        if not len(sizes) or not ((sizes > 0) & sizes.isfinite()).all():
            raise InputError(
                "tolerance is the largest error that is still right: a number above 0, or one for "
                f"each output; not {self.tolerance}."
            )

    @property
    def tolerances(self) -> Tensor:
        return as_tensor(self.tolerance, "tolerances").double().reshape(-1)

    def goal(self, clean: Tensor, request: Request) -> ValueGoal:
        def for_each_output(values: Tensor, role: str, shared: bool = True) -> Tensor:
            if values.shape[-1] != clean.shape[1] and not (shared and values.shape[-1] == 1):
                raise InputError(
                    f"The model has {clean.shape[1]} outputs, but there are {values.shape[-1]} "
                    f"{role} for an input; give one for each output."
                )
            return values.to(clean).expand_as(clean)

        truth, wanted = request.labels, request.targets
        return ValueGoal(
            clean.clone() if truth is None else for_each_output(truth, "labels", shared=False),
            for_each_output(self.tolerances, "tolerances"),
            None if wanted is None else for_each_output(wanted, "targets"),
        )

    def describe(self, targeted: bool) -> str:
        sizes = self.tolerances
        size = f"{float(sizes):g}" if len(sizes) == 1 else "its tolerance"
        if targeted:
            return f"every output comes within {size} of its target"
        return f"some output is further than {size} from its value"

    def network(self, model: Model, normalize: Normalize | None, device: torch.device) -> Regressor:
        regressor = Regressor(model, normalize, device)
        regressor.tolerance = float(self.tolerances.min())
        return regressor

    def checked(self, values: Tensor, role: str) -> Tensor:
        if role == "targets" and not values.isfinite().all():
            raise InputError("The targets must be finite numbers.")
        values = torch.atleast_1d(values if values.is_floating_point() else values.double())
        return values.reshape(len(values), -1)

    def figures(self, goal: ValueGoal, output: Tensor) -> dict[str, Tensor]:
        error = {"error": (output - goal.values).abs().amax(1)}
        return ({"value": output[:, 0]} if output.shape[1] == 1 else {}) | error

    def tally(self, goal: ValueGoal, output: Tensor) -> dict[str, Tensor]:
        errors = (output - goal.values).abs().cpu().double()
        means = {"absolute": errors.mean(1), "squared": errors.square().mean(1)}
        return {name: mean.sum() for name, mean in means.items()} | {
            "count": torch.tensor(len(errors))
        }

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        count = totals["count"]
        return {
            "mae": float(totals["absolute"] / count),
            "rmse": float((totals["squared"] / count).sqrt()),
        }

    def words(self, goal: ValueGoal, output: Tensor, names: Sequence[str]) -> list[str]:
        if output.shape[1] > VALUES_NAMED:
            return super().words(goal, output, names)
        errors = (output - goal.values).abs().amax(1).tolist()
        return [
            ", ".join(f"{value:.5g}" for value in row) + f" (off by {error:.3g})" * (error > 0)
            for row, error in zip(output.tolist(), errors, strict=True)
        ]
