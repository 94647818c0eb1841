"""The one training loop."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yoao.core.seeds import derived_seed
from yoao.training.muon import Muon

# From the indices of a batch's examples: the loss to descend.
BatchLoss = Callable[[list[int]], Tensor]
WARM_UP = 0.2  # the share of the steps in which the rate rises
MUON_RATE = 2.5  # over AdamW's


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.01
    seed: int = 0

    def rate(self, step: int) -> float:
        """Up and then down to 0, in straight lines."""
        rising = (step + 1) / max(WARM_UP * self.steps, 1)
        falling = (self.steps - step) / ((1 - WARM_UP) * self.steps)
        return self.learning_rate * min(rising, falling, 1)


class Loop:
    """Over `count` examples. A step's batch and rate depend on its number alone.

    With `muon`, that optimiser takes the hidden layers' weights; AdamW takes all the others.
    """

    def __init__(
        self, model: nn.Module, count: int, schedule: Schedule, muon: bool = False
    ) -> None:
        self.model, self.schedule, self.done = model, schedule, 0
        self.batches = Batches(count, schedule.batch_size, schedule.seed)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        layers = [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        inner = {id(weight) for weight in layers[1:-1] if muon and weight[0].numel() > 9}
        hidden, rest = ([w for w in weights if (id(w) in inner) == kind] for kind in (True, False))
        self.optimizers: list[tuple[torch.optim.Optimizer, float]] = []
        if rest:
            adam = torch.optim.AdamW(rest, weight_decay=schedule.weight_decay, fused=True)
            self.optimizers.append((adam, 1))
        if hidden:
            self.optimizers.append((Muon(hidden, schedule.weight_decay), MUON_RATE))

    def advance(self, loss_of: BatchLoss, until: int) -> float:
        """Takes the steps before `until`, and returns their mean loss."""
        losses = []
        for step in range(self.done, min(until, self.schedule.steps)):
            self.model.zero_grad()
            with torch.enable_grad():
                loss = loss_of(self.batches[step])
                loss.backward()
            for optimizer, factor in self.optimizers:
                optimizer.param_groups[0]["lr"] = factor * self.schedule.rate(step)
                optimizer.step()
            losses.append(loss.detach())
            self.done += 1
        return float(torch.stack(losses).mean())


class Batches:
    """The places of each step's examples. Every epoch has its own order."""

    def __init__(self, count: int, size: int, seed: int) -> None:
        self.count, self.size, self.seed = count, min(size, count), seed
        self.per_epoch = count // self.size
        self._order = -1, torch.empty(0)

    def __getitem__(self, step: int) -> list[int]:
        epoch, place = divmod(step, self.per_epoch)
        if epoch != self._order[0]:
            generator = torch.Generator().manual_seed(derived_seed(self.seed, epoch))
            self._order = epoch, torch.randperm(self.count, generator=generator)
        return self._order[1][place * self.size : (place + 1) * self.size].tolist()


def memory_order(model: nn.Module, inputs: Tensor) -> torch.memory_format:
    """Channels-last where it is faster and safe."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    # In that order, oneDNN writes past its buffer in the weight gradient of such a layer.
    unsafe = any(
        layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels % 16
        for layer in convolutions
    )
    fits = inputs.ndim == 4 and convolutions and (inputs.is_cuda or not unsafe)
    return torch.channels_last if fits else torch.contiguous_format
