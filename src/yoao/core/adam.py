"""Steps along running means of the gradient, for goals that take many steps to reach."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yoao.core.norms import L2, TINY, Linf, unit
from yoao.core.rows import Rows
from yoao.core.threat import Threat

# Far shorter memories than in training, as a search has tens of steps.
MOMENTUM, SECOND_MOMENTUM = 0.65, 0.9
FLOOR = 1e-3  # under the second moment's root, as a share of a gradient's mean magnitude


@dataclass
class Moments(Rows):
    """Kingma and Ba 2015, of gradients that are scaled to a mean magnitude of one."""

    first: Tensor
    second: Tensor

    @classmethod
    def zero(cls, x: Tensor) -> "Moments":
        return cls(torch.zeros_like(x), torch.zeros_like(x))

    def step(
        self, gradient: Tensor, number: int, threat: Threat, u: Tensor, radius: Tensor
    ) -> Tensor:
        """Takes in step `number`'s gradient at `u`, and gives a move up it, about `radius` long.

        Only in Linf is each entry scaled by its own second moment, which makes the move a sign
        where gradients agree, and shorter where they do not.
        """
        gradient = gradient / gradient.abs().mean(1, keepdim=True).clamp(min=TINY)
        mean = self.first.lerp_(gradient, 1 - MOMENTUM) / (1 - MOMENTUM ** (number + 1))
        if isinstance(threat.norm, Linf):
            self.second.lerp_(gradient.square_(), 1 - SECOND_MOMENTUM)
            root = (self.second / (1 - SECOND_MOMENTUM ** (number + 1))).sqrt_()
            return mean.div_(root.add_(FLOOR)).mul_(radius)
        # An entry that is held at the edge of the range would use the step up.
        mean *= replace(threat, x=u).room(mean) > 0
        if isinstance(threat.norm, L2):
            return radius * unit(mean)[0]
        # The sparse norms keep the largest entries, so it is these that the length must suit.
        reach = radius.clamp(max=threat.span) if threat.bounds else radius
        return reach * mean / mean.abs().amax(1, keepdim=True).clamp(min=TINY)
