"""Sets a run up as an outsider would meet the model: by valid inputs, each of which is counted."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.config import AttackConfig
from yoao.attacks.guidance import NO_GRADIENT
from yoao.core.diagnostics import Diagnostics
from yoao.core.ensemble import members_of
from yoao.core.errors import InputError
from yoao.core.fitting import fitted
from yoao.core.gradients import Forward
from yoao.core.ledger import Ledger, QueryOracle
from yoao.core.network import Network
from yoao.core.oracle import Cost, Oracle
from yoao.core.problem import Problem
from yoao.core.result import Result
from yoao.core.task import Request, Task
from yoao.core.threat import Threat

# Under so many queries, the tests of the model would take too large a share of them.
FEWEST_TO_EXAMINE = 20
EXAMINED_ROWS, IDENTIFYING_ROWS = 4, 8
SUBSTITUTE_GRADIENTS = 30  # roughly, for an input, to decide whether tuning a substitute pays


class Outsider:
    """The `Runner` hands its model over to this while it is `active`.

    That is so for a cap on queries, for a transfer from a substitute, and for the evaluation of a
    model that turns out to be opaque.
    """

    def __init__(
        self, settings: AttackConfig, task: Task, network: Network, substitute: Network | None,
        evaluates: bool,
    ) -> None:  # fmt: skip
        self.settings, self.task, self.network = settings, task, network
        self.substitute, self.evaluates = substitute, evaluates
        method = settings.method
        self.cap: int | None = settings.queries or method.queries
        self.transfers = bool(method.transfers and substitute)
        self.ledger, self._substitutes = Ledger(), list[Oracle]()
        asks_only = method.needs != "gradients" or self.transfers or evaluates
        if self.cap and not asks_only:
            raise InputError(
                f"{settings.name} takes the model's own gradients, so its queries cannot be "
                "capped; leave queries out, or use decision, score, or transfer with a substitute."
            )
        if self.cap or self.transfers or getattr(network.model, "opaque", False) is True:
            network.opaque = True

    @property
    def active(self) -> bool:
        return bool(self.cap or self.transfers or (self.evaluates and self.network.opaque))

    @property
    def examines(self) -> bool:
        return not self.transfers and (self.cap or math.inf) >= FEWEST_TO_EXAMINE

    @property
    def asks_for_hybrids(self) -> bool:
        """A run folder knows a model that gives labels by those. All runs count them alike."""
        return self.examines and self.network.labels_only

    def set_up(self, oracle: Oracle, x: Tensor, count: int | None) -> Oracle | None:
        """On the run's first inputs. None leaves the set-up to the runner."""
        if not self.active:
            self._check_answers()
            return None
        gradients = self.settings.method.gradients or SUBSTITUTE_GRADIENTS
        half, size = self.settings.precision == "auto", self.settings.batch_size
        self._substitutes = []
        for network in members_of(self.substitute):
            own = Oracle(network, oracle.shape, size)
            own.cost = Cost.zero(len(x), network.device)
            own = fitted(own, x.to(network.device), count or 100, gradients, half, size is None)
            self._substitutes.append(own.using(own=visiting(network.device)))
        return oracle

    def for_chunk(self, oracle: Oracle, threat: Threat, request: Request) -> Oracle:
        """The model is tested on each chunk's own inputs, which pay for that.

        So a resumed run or another worker asks nothing that is not on some input's account.
        """
        if not self.active:
            return oracle
        start, cost = int(request.places[0]), oracle.cost
        self.ledger.turn_to(start)
        limited = QueryOracle(oracle, self.ledger, self.cap, start)
        limited.substitutes = [own.using() for own in self._substitutes]
        for own in limited.substitutes:  # Its gradients count, but its passes are no queries.
            own.cost = replace(Cost.zero(len(threat.x), threat.x.device), backwards=cost.backwards)
        if self.examines:
            x = threat.x[:EXAMINED_ROWS].nan_to_num(0, 0, 0)
            self.task.examine(limited, x, request, self.evaluates)
            # Small batches test fewer rows, which must not change what is left for the search.
            limited.withheld[: len(x)] = cost.forwards[0] - cost.forwards[: len(x)]
        if self.asks_for_hybrids and not start:
            x = threat.x[:IDENTIFYING_ROWS].nan_to_num(0, 0, 0)
            limited.draw(hybrids(x, oracle.shape), torch.arange(len(x), device=x.device))
        if self.network.coupling:
            limited.batch_size = 1
        return limited

    def opened(self, chunk: Problem) -> Problem:
        """After the clean pass."""
        if isinstance(chunk.oracle, QueryOracle):
            self._check_answers()
            self._check_substitutes(chunk, chunk.oracle.substitutes)
            chunk.oracle.chunk = chunk
        return chunk

    def closed(self, chunk: Problem, result: Result, found: Diagnostics) -> Diagnostics:
        """Adds each attacked input's distance against its queries."""
        oracle = chunk.oracle
        self.ledger.turn_to(None)
        if isinstance(oracle, QueryOracle) and self.cap and not self.evaluates:
            oracle.record(chunk.rows, result.distance)
            # What the verdict did not confirm was never an example.
            nearest = oracle.nearest.maximum(result.distance.float().cpu()[:, None])
            attacked = [status in ("fooled", "not_fooled") for status in result.status]
            columns = nearest[torch.tensor(attacked)].T.tolist()
            found.nearest = {
                str(mark): [d if d < math.inf else None for d in distances]
                for mark, distances in zip(oracle.marks.tolist(), columns, strict=True)
            }
        return found

    def _check_answers(self) -> None:
        able = self.settings.method.needs == "labels" or self.transfers or self.evaluates
        if self.network.labels_only and not able:
            raise InputError(
                f"The model returns only labels, and {self.settings.name} needs its "
                f"{self.settings.method.needs}; use decision, or transfer with a substitute."
            )

    def _check_substitutes(self, chunk: Problem, substitutes: Sequence[Oracle]) -> None:
        for own in substitutes:
            width = own.source.around(own.network, 0)(own.batch(chunk.x[:1])).shape[1]
            if own.network.opaque:
                raise InputError(NO_GRADIENT)
            if not self.network.labels_only:
                if width != chunk.clean.shape[1]:
                    raise InputError(
                        f"The substitute has {width} classes, and the model "
                        f"{chunk.clean.shape[1]}; choose one with the same classes."
                    )
                continue
            wanted = [getattr(chunk.goal, name, None) for name in ("labels", "targets")]
            if (most := max(int(c.max()) for c in wanted if c is not None)) >= width:
                raise InputError(
                    f"The substitute has {width} classes, but there is a class {most}; "
                    "choose one with the model's classes."
                )


def hybrids(x: Tensor, shape: torch.Size) -> Tensor:
    """Each input with one half from another. They are valid, and good models disagree on them."""
    first_half = torch.arange(x.shape[1], device=x.device) % shape[-1] < shape[-1] / 2
    return x.where(first_half, x.roll(1, 0))


def visiting(device: torch.device) -> Any:
    """A substitute may lie on another device than the model."""

    def wrapper(inner: Forward) -> Forward:
        return lambda inputs: inner(inputs.to(device)).to(inputs.device)

    return wrapper
