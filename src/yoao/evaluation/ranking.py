"""How far down the ranking a stage goes: as far as its own results say that it pays.

What is ranked is a pair of an input and a rival class, by the lead that is expected to be left
within the budget. A lead of 1/2 means that the boundary is about two budgets away.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# From some rows and a rival for each: the lead that a search left, and which rows it broke.
Attempt = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
SMALLEST_WAVE = 12  # A nearly empty pass costs as much as a small one.
NOISE = 1e-3  # A gain under this may be rounding.


@dataclass(frozen=True)
class Patience:
    run: int  # pairs in a row that must fail before the stage stops
    odds: float  # A pair is due if this share of those tried gained as much as it needs.
    sample: int = 0  # of the inputs that were skipped, to test the ranking

    def times(self, more: float) -> "Patience":
        return Patience(math.ceil(self.run * more), self.odds / more, math.ceil(self.sample * more))


def go_down(expected: Tensor, attempt: Attempt, patience: Patience) -> float:
    """Tries the pairs in waves. `expected` is (rows, classes), and infinite where there is none.

    It stops when a whole run has failed, no pair is due, and a random sample of the rest has shown
    no gain that would make one due. It returns the breaks that it made, and those that its gains
    promise for a second time.
    """
    waiting, gains = expected.clone(), expected.new_empty(0)
    nearest, breaks = expected.amin(1), 0
    failures, furthest, sampled = 0, expected.new_full((), -math.inf), not patience.sample
    while True:
        leads, rivals = waiting.min(1)
        reach = furthest.maximum(usual_gain(gains, patience.odds))
        count, due = torch.stack([leads.isfinite().sum(), (leads <= reach).sum()]).tolist()
        order = leads.argsort(stable=True)[:count]
        # Waves at most double, so that a wrong guess at the reach costs little.
        due = min(due, max(len(gains), patience.run))
        wanted = max(due, patience.run - failures)
        if not len(order) or (sampled and not wanted):
            return breaks + float((gains > nearest[:, None] + NOISE).sum()) / max(len(gains), 1)
        if wanted:
            # A wave has one pair of a row, whose next may still be ahead of other rows' first.
            pairs = waiting.flatten().topk(min(wanted, waiting.numel()), largest=False).values
            ahead = min(int((leads <= pairs[-1]).sum()), wanted)
            rows = order[: max(ahead, min(patience.run // 2, SMALLEST_WAVE))]
        else:
            rows = order[torch.randperm(len(order))[: patience.sample].to(order.device)]
        ordered, places = rows.sort()
        left, broke = (values[places.argsort()] for values in attempt(ordered, rivals[ordered]))
        gains = torch.cat([gains, (leads[rows] - left.clamp(min=0)).nan_to_num(0, 0, 0)])
        waiting[rows, rivals[rows]] = math.inf
        waiting[rows] = waiting[rows].masked_fill_(broke[:, None], math.inf)
        nearest[rows] = nearest[rows].minimum(left).where(~broke, math.inf)
        if any(fell := broke.tolist()):
            breaks += sum(fell)
            failures = fell[::-1].index(True) if wanted else 0
            furthest = furthest.maximum(leads[rows].where(broke, -math.inf).max())
        elif wanted:
            failures += len(rows)
        sampled |= not wanted and not any(fell)


def usual_gain(gains: Tensor, odds: float) -> Tensor:
    """The gain that the share `odds` of the tries reached."""
    if not len(gains):
        return gains.new_full((), -math.inf)
    return gains.topk(math.ceil(odds * len(gains))).values[-1]
