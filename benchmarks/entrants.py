"""Runs yoao or a peer on some images, timing the whole call and counting the passes."""

import time
from dataclasses import dataclass, field

import torch
from torch import nn

import yoao
from peers import PEERS, Counted
from yoao.core.tuning import Recorder, TunedView


class Optimised(nn.Module):
    """The model as yoao tunes it, to show how much of a lead is the engine's.

    Without bfloat16, in which the peers' DeepFools leave a quarter or more of the inputs unfooled.
    """

    def __init__(self, model, images):
        super().__init__()
        with torch.no_grad(), Recorder() as recorder:
            model(images[:2])
        self.model, self.view = model, TunedView(recorder, half=False)

    def forward(self, images):
        with self.view.applied(images.device):
            return self.model(images.clone(memory_format=torch.channels_last)).float()


def timed(work, device):
    def now():
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    output = work()
    return output, now() - start


@dataclass(frozen=True)
class Ours:
    """Set-up, the clean pass and the confirming pass are all inside the time."""

    options: dict = field(default_factory=dict)

    @property
    def name(self):
        options = {"method": "once"} | self.options
        settings = ", ".join(f"{key}={value}" for key, value in options.items() if key != "method")
        return f"yoao {options['method']}" + (f" ({settings})" if settings else "")

    def run(self, model, images, labels, targets):
        def work():
            return yoao.attack(
                model, images, labels, targets=targets, progress=False, **self.options
            )

        result, seconds = timed(work, images.device)
        return result.adversarial, seconds, int(result.forwards.sum()), int(result.backwards.sum())


@dataclass(frozen=True)
class Peer:
    """The optimised model is prepared outside the time, in the peer's favour."""

    key: str
    optimised: bool = False

    @property
    def name(self):
        return self.key + (", on our optimised model" if self.optimised else "")

    def run(self, model, images, labels, targets):
        if self.optimised:
            model = Optimised(model, images)
        model, classes = Counted(model), labels if targets is None else targets
        # The batch sizes at which the peers ran fastest on a CPU; a GPU wants larger ones.
        size = (8 if images[0].numel() > 10_000 else 64) * (8 if images.is_cuda else 1)

        def work():
            batches = zip(images.split(size), classes.split(size), strict=True)
            return torch.cat([PEERS[self.key](model, *batch).detach() for batch in batches])

        torch.manual_seed(0)
        adversarial, seconds = timed(work, images.device)
        return adversarial, seconds, model.forwards, model.backwards
