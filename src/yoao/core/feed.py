"""Between the search and the model: each row's features in their own units, and its extras.

Where each feature has a range of its own, the search works in shares of those ranges. To every
method the inputs then lie in [0, 1], and norms and budgets need no weights.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core.bypass import with_gradient_of
from yoao.core.errors import InputError
from yoao.core.features import Features
from yoao.core.network import Model, Network
from yoao.core.samples import as_tensor

Extras = Mapping[str, Tensor | list[Any]]


def checked_extras(extras: Any, count: int | None) -> Extras:
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise InputError("extras must be a dictionary from the model's keywords to their values.")
    found: dict[str, Tensor | list[Any]] = {}
    for name, values in extras.items():
        if isinstance(values, str | Mapping) or not getattr(values, "ndim", hasattr(values, "pop")):
            values = list(values) if isinstance(values, tuple) else []
        texts = isinstance(next(iter(values), None), str)
        found[name] = list(values) if texts else as_tensor(values, f"extras {name!r}")
        if not len(values) or len(values) != (count or len(values)):
            raise InputError(
                f"extras[{name!r}] has {len(values)} rows for {count or 'the'} inputs; give one "
                "for each input, and bind what all share with functools.partial."
            )
    return found


class Feed:
    """Holds the chunk that is being attacked. The oracle tells `network.rows` for each pass."""

    def __init__(self, network: Network, features: Features | None, extras: Extras) -> None:
        self.network, self.features, self.extras = network, features, extras
        # The entries' spacing in the search's units, 0 if continuous, and which may change.
        self.spacing: Tensor | None = None
        self.free: Tensor | None = None
        self._places: Tensor | None = None
        self._raw: Tensor | None = None
        self.attach(network)

    @property
    def is_idle(self) -> bool:
        return not self.extras and self._raw is None

    def attach(self, network: Network) -> None:
        if self.features and (self.features.ranges or self.features.whole is not None):
            network.resize = self._decoded_batch
        if self.extras and isinstance(network.model, nn.Module):
            network.model = WithExtras(network.model, self)
        elif self.extras:
            network.model = partial(with_extras, network.model, self)

    def load(self, x: Tensor, start: int, bounds: tuple[float, float] | None) -> Tensor:
        """Takes the inputs from the place `start` on. Gives them flat, in the search's units."""
        shape, x = x.shape[1:], x.flatten(1)
        self._places, self._raw = torch.arange(start, start + len(x)), None
        if short := [name for name, values in self.extras.items() if len(values) < start + len(x)]:
            raise InputError(f"extras[{short[0]!r}] has too few rows; give one for each input.")
        if not (features := self.features):
            return x
        ends, whole = features.ends(shape), features.chosen("whole", shape)
        one, fixed = torch.ones(x.shape[1], dtype=torch.float64), features.chosen("fixed", shape)
        limits = ends or (bounds and (bounds[0] * one, bounds[1] * one))
        features.check(x, limits, whole)
        origin, width = (ends[0], ends[1] - ends[0]) if ends else (0 * one, one)
        fixed, width = fixed | (width == 0), width.where(width > 0, 1)
        self.free = (~fixed).to(x.device) if fixed.any() else None
        self.spacing = (whole / width).to(x) if whole.any() else None
        if not ends and not whole.any():
            return x
        u = ((x.cpu() - origin) / width).to(x).clamp(0, 1).where(x.isfinite(), x) if ends else x
        low, high = limits or (-torch.inf * one, torch.inf * one)
        self._width, self._low, self._high = (values.to(x) for values in (width, low, high))
        self._whole, self._raw, self._units = whole.to(x.device), x, u
        return u

    def unload(self) -> None:
        """Afterwards the network takes inputs in their own units, as its model does."""
        self._places = self._raw = None

    def decoded(self, points: Tensor, rows: Tensor) -> Tensor:
        """In the features' own units. Taken from the input, so that what stays is exact."""
        if self._raw is None:
            return points
        raw, start = (values[rows].nan_to_num(0, 0, 0) for values in (self._raw, self._units))
        change = (points.data - start.to(points)) * self._width
        moved = raw + change.round().where(self._whole, change)
        moved = moved.minimum(self._high.maximum(raw)).maximum(self._low.minimum(raw))
        return with_gradient_of(moved, points * self._width)

    def keywords(self, inputs: Tensor) -> dict[str, Any]:
        count = len(next(iter(self.extras.values())))
        places = torch.arange(count) if self._places is None else self._places
        places = places[self._rows(len(inputs), len(places))]

        def chosen(values: Tensor | list[Any]) -> Any:
            if not isinstance(values, Tensor):
                return [values[place] for place in places.tolist()]
            kind = inputs.dtype if values.is_floating_point() else values.dtype
            return values[places].to(inputs.device, kind)

        return {name: chosen(values) for name, values in self.extras.items()}

    def _decoded_batch(self, inputs: Tensor) -> Tensor:
        if self._raw is None:
            return inputs
        rows = self._rows(len(inputs), len(self._raw))
        return self.decoded(inputs.flatten(1), rows).view_as(inputs)

    def _rows(self, count: int, loaded: int) -> Tensor:
        """A pass that bypasses the oracle is one that sets up, on the first rows."""
        rows = torch.arange(loaded) if self.network.rows is None else self.network.rows.cpu()
        return rows[torch.arange(count) % len(rows)]


def with_extras(model: Model, feed: Feed, inputs: Tensor) -> Any:
    return model(inputs, **feed.keywords(inputs))


class WithExtras(nn.Module):
    def __init__(self, model: nn.Module, feed: Feed) -> None:
        super().__init__()
        self.model, self.feed, self.training = model, feed, model.training

    def forward(self, inputs: Tensor) -> Any:
        return with_extras(self.model, self.feed, inputs)
