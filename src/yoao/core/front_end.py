"""A linear stand-in for the steps before a model's first layer, where those have no gradient.

The identity is wrong for a step that moves or mixes pixels, such as a resize in Pillow. So the map
is learnt from the step itself, and tested on changes that it was not learnt from. These passes end
at the first layer, and cost little.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from yoao.core.bypass import AtLayers, Bypass, with_gradient_of
from yoao.core.errors import InputError
from yoao.core.network import Network
from yoao.core.norms import TINY

# Agreement is the cosine between the real response to a change and the stand-in's.
EXACT = 0.98  # No better map is looked for. Rounding to 8 bits keeps a true one just under 1.
FAITHFUL = 0.9
USELESS = 0.1
ROWS = 4
MOST_WEIGHTS = 2**25  # of a map from every entry to every other
ENTRIES_AT_ONCE = 2**22
LinearMap = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class StandIn:
    layer: int  # among the pass's convolutions and linear layers
    linear: LinearMap
    gain: float
    agreement: float

    def joining(self, inputs: Tensor) -> AtLayers:
        """Within this, the layer's input has the gradient of the map, wherever else it goes too."""
        first: list[Tensor] = []

        def join(layer: int, z: Tensor) -> Tensor:
            first.extend([z] * (layer == self.layer))
            if not (first and z.equal(first[0])):
                return z
            return with_gradient_of(z, self.gain * self.linear(inputs).reshape(z.shape).to(z))

        return AtLayers(len(inputs), join)


class Reached(BaseException):
    """Ends a pass at a layer. No `except Exception` of the model can catch it."""


def stand_in_for(network: Network, inputs: Tensor) -> StandIn | None:
    if (shape := inputs.shape[1:]) not in network.stand_ins:
        network.stand_ins[shape] = None
        with suppress(InputError, RuntimeError):  # It may not take the batches that this needs.
            network.stand_ins[shape] = fit_stand_in(network, inputs[:ROWS].detach())
    return network.stand_ins[shape]


def fit_stand_in(model: Callable[[Tensor], Any], x: Tensor) -> StandIn | None:
    """The simplest map that is exact near the inputs `x`, or else the best, if it is of any use."""
    layer, (low, high) = first_cut_layer(model, x), map(float, x.aminmax())
    respond = partial(input_of_layer, model, layer)
    before = respond(x)
    if before is None or low == high:
        return None
    generator = torch.Generator().manual_seed(0)
    # Large enough to rise above rounding, and small enough to stay near real inputs.
    moves = (torch.rand(x.shape, generator=generator).to(x) - 0.5).sign() * (high - low) / 8
    change = (x + moves).clamp(low, high) - x
    real = (respond(x + change) - before).flatten()

    def response(directions: Tensor) -> Tensor:
        """At mid-grey, in steps too short for a sharpening filter to be clipped."""
        middle, step = (low + high) / 2, (high - low) / 4 * directions.to(x)
        return respond(middle + step) - respond(middle - step)

    best = None
    for linear in linear_maps(response, x.shape[1:], before.shape[1:]):
        predicted = linear(change).flatten()
        agreement = float(torch.cosine_similarity(real, predicted, 0, TINY).nan_to_num(0))
        if abs(agreement) > (best.agreement + 0.02 if best else USELESS):
            # Further digits would be the noise of rounding.
            gain = float(f"{float(real @ predicted / (predicted @ predicted)):.2g}")
            best = StandIn(layer, linear, gain, abs(agreement))
        if best and best.agreement > EXACT:
            break
    return best


def first_cut_layer(model: Callable[[Tensor], Any], x: Tensor) -> int:
    """The first layer that the gradient does not reach, or else the very first."""
    cut: list[int] = []

    def visit(layer: int, z: Tensor) -> Tensor:
        cut.extend([layer] * (not z.requires_grad))
        return z

    with torch.enable_grad(), suppress(RuntimeError), Bypass(), AtLayers(len(x), visit):
        model(x.detach().requires_grad_())
    return cut[0] if cut else 0


def input_of_layer(model: Callable[[Tensor], Any], wanted: int, x: Tensor) -> Any:
    def visit(layer: int, z: Tensor) -> Tensor:
        if layer == wanted:
            raise Reached(z)
        return z

    try:
        with torch.no_grad(), AtLayers(len(x), visit):
            model(x)
    except Reached as reached:
        return reached.args[0].to(x)
    return None


def linear_maps(response: LinearMap, shape: torch.Size, out: torch.Size) -> Iterator[LinearMap]:
    """The candidates, from the cheapest to learn."""
    if shape.numel() == out.numel():
        yield lambda x: x
        out = shape if len(out) == 1 else out  # The layer may follow a `flatten`.
    if len(shape) == len(out) > 1:
        yield from separable_maps(lambda d: response(d).view(-1, *out), shape, out)
    if shape.numel() * out.numel() <= MOST_WEIGHTS:
        units = torch.eye(shape.numel()).view(-1, *shape).split(rows_at_once(shape, out))
        matrix = torch.cat([response(part).flatten(1) for part in units])
        yield lambda x: x.flatten(1) @ matrix


def separable_maps(response: LinearMap, shape: torch.Size, out: torch.Size) -> Iterator[LinearMap]:
    """One matrix for each axis, as for any resize, crop, flip, blur or change of colour space.

    The response to one slice of the input is a column of that axis's matrix, times the row sums of
    the other matrices. Those are read off the response to the whole input.
    """
    whole, axes = response(torch.ones(1, *shape))[0], range(len(shape))
    row_sums = [leading_factor(whole.movedim(axis, 0).flatten(1)) for axis in axes]

    def along(kept: int, responses: Tensor) -> Tensor:
        for axis in reversed(axes):
            if axis != kept:
                responses = responses.movedim(1 + axis, -1) @ row_sums[axis]
        return responses

    matrices: list[list[Tensor]] = []  # by the input's axis, and then the output's
    for axis, length in enumerate(shape):
        slices = torch.eye(length).view(length, *(length if a == axis else 1 for a in axes))
        parts = slices.expand(length, *shape).split(rows_at_once(shape, out))
        columns = [[along(kept, r) for kept in axes] for r in map(response, parts)]
        matrices.append([scaled(torch.cat(column)) for column in zip(*columns, strict=True)])

    def linear(order: tuple[int, ...], x: Tensor) -> Tensor:
        x = x.permute(0, *(1 + source for source in order))
        for target, source in enumerate(order):
            x = (x.movedim(1 + target, -1) @ matrices[source][target]).movedim(-1, 1 + target)
        return x

    # The step may also turn the image, or move its channels.
    return (partial(linear, order) for order in permutations(axes))


def leading_factor(matrix: Tensor) -> Tensor:
    return scaled(matrix[:, matrix.norm(dim=0).argmax()])


def scaled(values: Tensor) -> Tensor:
    return values / values.abs().max().clamp(min=TINY)


def rows_at_once(*shapes: torch.Size) -> int:
    return max(ENTRIES_AT_ONCE // max(map(math.prod, shapes)), 1)
