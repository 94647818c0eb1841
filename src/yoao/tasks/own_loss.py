"""A model whose output is its own training loss, as a detector's is when it is given targets."""

from dataclasses import dataclass

from torch import Tensor

from yoao.core.goals import Goal
from yoao.core.network import Network


class OwnLoss(Network):
    """Its model gives each input's loss."""


@dataclass(frozen=True)
class HigherLoss(Goal):
    """No loss is high enough, so it has no boundary to cross, only a way to go."""

    def gaps(self, output: Tensor) -> Tensor:
        return -(-output).exp()

    def loss(self, output: Tensor) -> Tensor:
        return output[:, 0]
