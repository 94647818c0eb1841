"""The way to a model that is only queried: a hard cap for each input, and no query paid twice."""

import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.goals import Output
from yoao.core.network import VOTES
from yoao.core.oracle import DRAWS, Oracle
from yoao.core.problem import Problem
from yoao.core.rows import where

Entry = tuple[bytes, Tensor]  # a query's key, and its answer
MARKS = 1, 1.5, 2, 3, 5, 7  # times each power of ten: the queries at which progress is recorded
MOST_QUERIES = 2**31  # where there is no cap
LONGEST_ANSWER = 2**16  # that is kept. A segmenter's would fill the disk.


class Journal(Protocol):
    """Keeps one chunk's answers until its results are stored."""

    def entries(self) -> Iterable[Entry]: ...

    def add(self, entries: Sequence[Entry]) -> None: ...

    def close(self) -> None: ...


def keys_of(points: Tensor, places: Iterable[int]) -> list[bytes]:
    """`places` are those of the points' inputs, among all."""
    rows = points.flatten(1).cpu().numpy()
    return [
        b"%d " % place + hashlib.sha256(row.tobytes()).digest()
        for place, row in zip(places, rows, strict=True)
    ]


@dataclass
class Ledger:
    """What a run has paid for already. Each answer is used once, and counted then."""

    open_journal: Callable[[int], Journal] | None = None  # given a chunk's start
    journal: Journal | None = None
    paid: defaultdict[bytes, deque[Tensor]] = field(default_factory=lambda: defaultdict(deque))

    def deposit(self, entries: Iterable[Entry]) -> None:
        for key, answer in entries:
            self.paid[key].append(answer)

    def turn_to(self, start: int | None) -> None:
        """A stopped chunk asks the same questions again, and its journal answers them."""
        if self.journal:
            self.journal.close()
        self.journal = None
        if self.open_journal and start is not None:
            self.journal = self.open_journal(start)
            self.deposit(self.journal.entries())


class QueryOracle(Oracle):
    """For one chunk, which begins at `start`. Gradients come only from the `substitutes`."""

    def __init__(self, plain: Oracle, ledger: Ledger, cap: int | None, start: int) -> None:
        vars(self).update(vars(plain))
        self.ledger, self.cap, self.start = ledger, cap, start
        self.substitutes: Sequence[Oracle] = ()
        self.chunk: Problem | None = None  # once it has had its clean pass
        self.withheld = torch.zeros_like(self.cost.forwards)  # from each row's cap
        self.ends: Tensor | None = None  # the count at which a stage stops, for each row
        self.verdicts = 1  # for each row, that are still to be taken after the search
        marks = {round(mark * 10**power) for power in range(8) for mark in MARKS}
        self.marks = torch.tensor(sorted(n for n in marks | {cap or 1} if n <= (cap or 0))).long()
        # The distance of each row's nearest example, after each of those numbers of queries.
        self.nearest = torch.full((len(self.cost.forwards), len(self.marks)), math.inf)

    def draw(self, x: Tensor, rows: Tensor) -> Output:
        spent = self.cost.forwards
        if self.cap and (spent + rows.bincount(minlength=len(spent))).max() > self.cap:
            raise InputError(
                f"queries={self.cap} does not cover the clean pass, the checks and the verdict, "
                f"each of which takes up to {2 * VOTES} on a model whose answers vary; raise it."
            )
        if not (self.ledger.open_journal and self.network.gives_tensors):
            return super().draw(x, rows)
        parts = zip(x.split(self.batch_size), rows.split(self.batch_size), strict=True)
        return torch.cat([self._paying_once(*part) for part in parts])

    def _paying_once(self, x: Tensor, rows: Tensor) -> Tensor:
        keys, paid = keys_of(x, (self.start + rows).tolist()), self.ledger.paid
        answers = {n: paid[key].popleft().to(x) for n, key in enumerate(keys) if paid.get(key)}
        self.cost.charge(rows[list(answers)])
        new = [n for n in range(len(x)) if n not in answers]
        if new:
            answers |= zip(new, super().draw(x[new], rows[new]), strict=True)
        if self.ledger.journal and new and len(answers[0]) <= LONGEST_ANSWER:
            self.ledger.journal.add([(keys[n], answers[n]) for n in new])
        return torch.stack([answers[n] for n in range(len(x))])

    def record(self, rows: Tensor, distances: Tensor) -> None:
        """Notes that the `rows` have examples this near by now."""
        later = self.marks >= self.cost.forwards[rows, None].cpu()
        found = distances.float().cpu()[:, None].where(later, math.inf)
        self.nearest[rows.cpu()] = self.nearest[rows.cpu()].minimum(found)


def queries_left(problem: Problem) -> Tensor:
    """How many more points of each row a search may ask about, leaving enough for the verdict."""
    oracle = problem.oracle
    spent = oracle.cost.forwards[problem.rows]
    left = torch.full_like(spent, MOST_QUERIES)
    each, verdict = (DRAWS, VOTES) if oracle.network.randomised else (1, 1)
    if isinstance(oracle, QueryOracle) and oracle.cap:
        left = oracle.cap - oracle.verdicts * verdict - spent - oracle.withheld[problem.rows]
    if isinstance(oracle, QueryOracle) and oracle.ends is not None:
        left = left.minimum(oracle.ends[problem.rows] - spent)
    return left.clamp(min=0) // each


def within_queries(problem: Problem, queries: int) -> Problem:
    """For a stage of a longer search, which may take so many of the queries that are left."""
    plain = problem.oracle
    oracle = (
        copy(plain) if isinstance(plain, QueryOracle) else QueryOracle(plain, Ledger(), None, 0)
    )
    oracle.ends = plain.cost.forwards + queries
    return replace(problem, oracle=oracle)


def can_ask(problem: Problem) -> Tensor:
    """The rows that have a query left."""
    return where(queries_left(problem) > 0)
