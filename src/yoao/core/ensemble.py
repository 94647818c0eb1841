"""Several substitutes as one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core.errors import InputError
from yoao.core.goals import Output
from yoao.core.network import Network


class Ensemble(Network):
    """Its output is the mean of its members'. Each keeps its own device and normalisation."""

    def __init__(self, members: Sequence[Network]) -> None:
        super().__init__(self.answer, None, members[0].device)
        self.members = members
        models: Any = [member.model for member in members]  # by which a run folder knows them
        self.model = models

    @contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        with ExitStack() as stack:
            for member in self.members:
                if member.dtype is None:  # A function has no weights to tell where it runs.
                    member.device = self.device
                stack.enter_context(member.borrowed(seed))
            yield

    def answer(self, inputs: Tensor) -> Output:
        outputs = [member(inputs.to(member.device)).to(inputs.device) for member in self.members]
        if len(shapes := {output.shape[1] for output in outputs}) > 1:
            raise InputError(
                f"The substitutes have {' and '.join(map(str, sorted(shapes)))} classes; "
                "choose ones with the same classes."
            )
        return torch.stack(outputs).mean(0)


def models_in(given: Any) -> list[Any]:
    """None, one model or several. A Sequential is one, although it can be iterated."""
    if isinstance(given, list | tuple | nn.ModuleList):
        return list(given)
    return [] if given is None else [given]


def beside(network: Network, substitutes: Any) -> Network | None:
    """One or several other models on the network's inputs."""
    members = [network.alongside(model) for model in models_in(substitutes)]
    return Ensemble(members) if len(members) > 1 else next(iter(members), None)


def members_of(network: Network | None) -> Sequence[Network]:
    return network.members if isinstance(network, Ensemble) else [network] if network else []
