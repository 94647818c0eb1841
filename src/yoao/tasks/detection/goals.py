"""What counts as success against a detector.

Every goal forbids some detections and requires others. One rule names them, both among the final
detections, which decide, and among the candidates, which give the gradient.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.norms import TINY
from yoao.core.objects import Objects, overlaps

GoalName = Literal["untargeted", "vanish", "mislabel", "fabricate"]
MATCH = 0.5  # the overlap at which a detection is of an object, as in COCO's AP50
NEAR = 0.25  # a box that has only slid this far has neither vanished nor come from nowhere
SLACK = 1e-3  # of an overlap, against rounding
CANDIDATES = 512  # the most that are followed: the strongest, and the strongest at the objects
SURE = 20.0  # log-odds beyond any that matter


@dataclass(frozen=True)
class DetectorOutput:
    """A detector's answer for one image."""

    found: Objects  # after suppression, with whatever low scores the detector keeps
    boxes: Tensor  # of the candidates: (n, 4)
    log_odds: Tensor  # of each candidate's score for each class: (n, classes)
    complete: bool = True  # False if the candidates are only the detections, each with its class
    anchor: Tensor | None = None  # a number that depends on the image, if it needs a gradient

    def detach(self) -> "DetectorOutput":
        found = Objects(*(values.detach() for values in vars(self.found).values()))
        return DetectorOutput(found, self.boxes.detach(), self.log_odds.detach(), self.complete)

    @property
    def valid(self) -> Tensor:
        return self.found.scores.isfinite().all() & ~self.log_odds.isnan().any()


@dataclass(frozen=True)
class ImageGoal:
    """A goal in one image, whose clean detections are either `chosen` or `spared`."""

    name: GoalName
    chosen: Objects
    spared: Objects
    threshold: float
    banned: Tensor | None = None  # for vanish: the classes that may appear nowhere
    wanted: Tensor | None = None  # for mislabel and fabricate: the classes to arrive at
    place: Tensor | None = None  # for fabricate: where, as (1, 4)
    everything: bool = False  # no class or box was singled out

    @property
    def is_moot(self) -> bool:
        return self.name != "fabricate" and not len(self.chosen)

    def forbidden(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """For boxes (n, 4) and labels that broadcast to (n, k): which pairs may not be detected."""
        overlap, same = compared(self.chosen, boxes, labels)
        if self.name != "vanish":
            return (same & (overlap > MATCH - SLACK)).any(0) & ~self._is_spared(boxes, labels)
        there = (overlap > NEAR - SLACK).any(0) & ~self._is_spared(boxes, labels)
        there = there if self.banned is None else there | torch.isin(labels, self.banned)
        return there | self.everything

    def required(self, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each detection that must be there: the pairs that could be it, and their overlap."""
        able = ~self.forbidden(boxes, labels) & ~self._is_spared(boxes, labels)
        able = able if self.wanted is None else able & torch.isin(labels, self.wanted)
        if self.name == "mislabel":
            overlap, same = compared(self.chosen, boxes, labels)
            return able & ~same, overlap
        if self.name != "fabricate":
            return able[None][:0], boxes[None, :, :1][:0]
        overlap, same = compared(self.spared, boxes, labels)
        if self.place is None:
            return (able & (overlap < NEAR - SLACK).all(0))[None], torch.ones_like(
                boxes[None, :, :1]
            )
        new = ~(same & (overlap > NEAR - SLACK)).any(0)
        return (able & new)[None], overlaps(self.place, boxes)[..., None]

    def remaining(self, found: Objects) -> Tensor:
        """Which of the chosen objects are among the detections still, as the goal sees it."""
        boxes, labels = found.boxes, found.labels[:, None]
        overlap, same = compared(self.chosen, boxes, labels)
        there = overlap > NEAR if self.name == "vanish" else same & (overlap > MATCH)
        return (there & ~self._is_spared(boxes, labels)).flatten(1).any(1)

    def margin(self, output: DetectorOutput) -> Tensor:
        """In log-odds; negative only if the final detections meet the goal.

        Its gradient is the candidates', weighted by how far each is from what the goal asks.
        """
        found, (boxes, log_odds) = output.found, self._followed(output)
        scores = found.scores.detach().logit().clamp(-SURE, SURE)[:, None]
        final = self._worst(found.boxes.detach(), found.labels[:, None], scores)
        classes = torch.arange(log_odds.shape[1], device=boxes.device)[None]
        # Detections drop out at a low score, and candidates show a search what follows.
        raw = self._worst(boxes.detach(), classes, log_odds.detach())
        value = raw if (raw < 0) == (final < 0) and final.abs() > SURE / 2 else final
        pull = self._pull(boxes, classes, log_odds) if len(boxes) else log_odds.sum()
        return value + (pull - pull.detach())

    def _worst(self, boxes: Tensor, labels: Tensor, log_odds: Tensor) -> Tensor:
        """By how much the worst offender is over the threshold, or the weakest need under it."""
        over = log_odds - self._bar
        able, overlap = self.required(boxes, labels)
        offence = highest(over.where(self.forbidden(boxes, labels), -SURE).flatten())
        needs = -highest(over.where(able & (overlap > MATCH + SLACK), -SURE).flatten(1))
        return highest(torch.cat([offence[None], needs]))

    def _pull(self, boxes: Tensor, classes: Tensor, log_odds: Tensor) -> Tensor:
        over = log_odds - self._bar
        offences = over.where(self.forbidden(boxes.detach(), classes), -1e4).logsumexp(1)
        able, overlap = self.required(boxes, classes)
        # A candidate that is out of place has to move there too.
        fitness = over - 60 * (MATCH + 0.1 - overlap).clamp(min=0)
        needs = -fitness.where(able, -1e4).flatten(1).logsumexp(1)
        terms = torch.cat([offences, needs])
        weights = F.softplus(terms.detach().clamp(min=-60)) * (terms.detach().abs() < 1e3)
        return (terms * weights / weights.sum().clamp(min=TINY)).sum()

    def _followed(self, output: DetectorOutput) -> tuple[Tensor, Tensor]:
        boxes, log_odds = output.boxes, output.log_odds
        if len(boxes) > 2 * CANDIDATES:
            places = self.chosen.boxes if self.place is None else self.place
            there = (overlaps(places, boxes.detach()) > NEAR).any(0)
            strength = log_odds.detach().amax(1)
            ranks = torch.stack([strength, strength + 1e3 * there])
            rows = ranks.topk(CANDIDATES).indices.unique()
            boxes, log_odds = boxes[rows], log_odds[rows]
        return boxes, log_odds.clamp(min=-1e4)

    def _is_spared(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """Whether a pair is of a spared object, rather than of a chosen one."""
        spared, chosen = (
            highest((overlap * same).movedim(0, -1), 0)
            for overlap, same in (compared(o, boxes, labels) for o in (self.spared, self.chosen))
        )
        return (spared > MATCH) & (spared > chosen)

    @property
    def _bar(self) -> float:
        return math.log(self.threshold / (1 - self.threshold))


def compared(objects: Objects, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each object: each box's overlap with it, and whether each label is its class."""
    return overlaps(objects.boxes, boxes)[..., None], objects.labels[:, None, None] == labels


def highest(values: Tensor, floor: float = -SURE) -> Tensor:
    """Along the last axis, which may be empty."""
    return F.pad(values, (0, 1), value=floor).amax(-1)
