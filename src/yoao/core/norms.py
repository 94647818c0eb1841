"""Ways to measure a perturbation. Tensors are flat: (..., entries)."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

TINY = 1e-30
DUAL_ORDER = {"linf": 1, "l2": 2, "l1": torch.inf, "l0": torch.inf}  # in which a slope is measured


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def unit(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors scaled to an L2 norm of one, and the norms that they had."""
    size = torch.linalg.vector_norm(vectors, dim=-1).clamp(min=TINY)
    return vectors / size[..., None], size


class Norm(ABC):
    name: str

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor: ...

    @abstractmethod
    def shrink(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        """The nearest perturbation whose size is at most `radius`."""

    @abstractmethod
    def schedule(
        self, slope: Tensor, room: Tensor, grid: bool, softness: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The speed and head start of each entry on the cheapest way up a linear function.

        At time t an entry has moved by clamp(speed·t + head start, 0, room). `slope` is what a
        unit of movement gains; on a `grid`, that unit is one level. Outside L2 the cheapest way
        jumps when the slopes change a little. Some `softness` blends it with L2's, which does not.
        """


class SmoothNorm(Norm):
    """A norm with a steepest direction that moves all entries, as DeepFool needs."""

    @abstractmethod
    def dual(self, gradient: Tensor) -> Tensor:
        """The most that a step of size one can gain."""

    @abstractmethod
    def ascent(self, gradient: Tensor) -> Tensor:
        """The step of size one that gains the most."""


class L2(SmoothNorm):
    name = "l2"

    def size(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=-1)

    def shrink(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        return delta * (radius / self.size(delta)[..., None].clamp(min=TINY)).clamp(max=1)

    def schedule(
        self, slope: Tensor, room: Tensor, grid: bool, softness: Tensor | None
    ) -> tuple[Tensor, None]:
        return slope, None

    def dual(self, gradient: Tensor) -> Tensor:
        return self.size(gradient)

    def ascent(self, gradient: Tensor) -> Tensor:
        return unit(gradient)[0]


class Linf(SmoothNorm):
    name = "linf"

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(-1)

    def shrink(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        return delta.clamp(min=-radius).clamp_(max=radius)

    def schedule(
        self, slope: Tensor, room: Tensor, grid: bool, softness: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        mean = slope.mean(-1, keepdim=True).clamp(min=TINY)
        if softness is not None:
            return (slope / (softness * mean)).clamp_(max=1), None
        # All entries keep within one level of each other, and the steepest take each level first.
        return slope.sign(), 0.5 - mean / (slope + mean) if grid else None

    def dual(self, gradient: Tensor) -> Tensor:
        return gradient.abs().sum(-1)

    def ascent(self, gradient: Tensor) -> Tensor:
        return gradient.sign()


class L1(Norm):
    name = "l1"

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().sum(-1)

    def shrink(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        # Duchi et al. 2008: lower every magnitude by the least amount that meets the budget.
        ordered = delta.abs().sort(descending=True).values
        counts = torch.arange(1, delta.shape[-1] + 1, device=delta.device)
        cut = ((ordered.cumsum(-1) - radius) / counts).amax(-1, keepdim=True).clamp(min=0)
        return delta.sign() * (delta.abs() - cut).clamp(min=0)

    def shrink_within(self, delta: Tensor, radius: float | Tensor, room: Tensor) -> Tensor:
        """The same where each entry has only so much `room` (Croce and Hein 2021), by bisection."""
        sizes = delta.abs()
        low, high = torch.zeros_like(sizes[:, :1]), sizes.amax(1, keepdim=True)
        for _ in range(24):  # the bits of single precision
            cut = (low + high) / 2
            over = (sizes - cut).clamp_(min=0).minimum(room).sum(1, keepdim=True) > radius
            low, high = low.where(~over, cut), high.where(over, cut)
        return delta.sign() * (sizes - high).clamp_(min=0).minimum(room)

    def schedule(
        self, slope: Tensor, room: Tensor, grid: bool, softness: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if softness is not None:  # An entry starts when its slope times t reaches 1.
            stiffness = room.amax(-1, keepdim=True) / softness
            return slope * stiffness, -stiffness
        # One entry at a time, steepest first; t is the L1 distance covered.
        order = slope.argsort(descending=True)
        rooms = room.gather(-1, order)
        return slope.sign(), torch.empty_like(room).scatter_(-1, order, rooms - rooms.cumsum(-1))


class L0(Norm):
    """The number of changed entries: a changed RGB pixel counts up to three."""

    name = "l0"

    def size(self, delta: Tensor) -> Tensor:
        return delta.count_nonzero(-1).to(delta.dtype)

    def shrink(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        kept = delta.abs().topk(min(int(radius), delta.shape[-1])).indices
        return torch.zeros_like(delta).scatter_(-1, kept, delta.gather(-1, kept))

    def schedule(
        self, slope: Tensor, room: Tensor, grid: bool, softness: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if softness is not None:  # An entry starts when its gain times t reaches 1.
            return slope * room * room / softness, -room / softness
        # One entry at a time, largest gain first; t is the number of entries moved.
        order = (slope * room).argsort(descending=True)
        places = torch.arange(room.shape[-1], dtype=room.dtype, device=room.device)
        rank = torch.empty_like(room).scatter_(-1, order, places.expand_as(room))
        return room, -rank * room


NORMS: dict[str, Norm] = {norm.name: norm for norm in (L2(), Linf(), L1(), L0())}
