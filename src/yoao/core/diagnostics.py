"""What a run learns beyond its results. Chunks' diagnostics add up, in any order."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

NAMES_SHOWN = 10
COUNTS = (
    "inputs", "labelled", "right", "right with -1", "right with 1", "is target", "not finite",
    "bad gradient", "ranked by distance",
)  # fmt: skip
CHECKS = (
    "normalization", "units", "invalid", "randomised", "coupled", "probabilities", "bypassed",
    "inexact", "no gradient", "active", "misleading", "unstable", "masked", "transfer", "unbounded",
    "plateau", "late", "untied", "saturated", "outdated",
)  # fmt: skip
# Of any stage, draw or treatment.
METERS = "broke", "forwards", "backwards", "seconds", "right in draw", "treated", "outlasted"
# Accuracy is near chance within two standard errors of it, given at least this many inputs.
FEWEST_LABELLED = 8
# Among more than 20 classes, under a fifth is suspect too. Over 60% never is.
MANY_CLASSES, SUSPECT_ACCURACY, SOUND_ACCURACY = 20, 0.2, 0.6


def known(key: str) -> str:
    """A count's name, METER/STAGE, or tried/CHECK or failed/CHECK with an optional @BUDGET."""
    kind, _, name = key.partition("/")
    of_check = kind in ("tried", "failed") and name.partition("@")[0] in CHECKS
    if not (key in COUNTS or of_check or (name and kind in METERS)):
        raise KeyError(key)
    return key


@dataclass
class Diagnostics:
    counts: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # the cause by id
    classes: int = 0
    concerned: dict[str, list[int]] = field(default_factory=dict)  # a few places, by check
    start: int = 0  # the chunk's place among the inputs
    messages: dict[str, str] = field(default_factory=dict)  # of the checks that word their own
    # By a number of queries: the distance of each attacked input's nearest example until then.
    nearest: dict[str, list[float | None]] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Iterable["Diagnostics"]) -> "Diagnostics":
        counts: Counter[str] = Counter()
        whole = cls()
        for part in parts:
            counts.update(part.counts)
            whole.notes += [note for note in part.notes if note not in whole.notes]
            whole.unreadable |= part.unreadable
            whole.messages = part.messages | whole.messages
            for check, places in part.concerned.items():
                whole.concerned[check] = (whole.concerned.get(check, []) + places)[:NAMES_SHOWN]
            for queries, distances in part.nearest.items():
                whole.nearest.setdefault(queries, []).extend(distances)
            whole.classes = part.classes
        whole.counts = dict(counts)
        return whole

    def __getitem__(self, name: str) -> int:
        return int(self.counts.get(known(name), 0))

    def add(self, name: str, amount: float) -> None:
        self.counts[known(name)] = self.counts.get(name, 0) + amount

    def record(self, check: str, rows: Tensor, failed: Tensor) -> None:
        """Notes that a check tried the chunk's `rows`, and on which of them it failed."""
        self.add(f"tried/{check}", len(rows))
        failures = [row for row in rows.where(failed, -1).tolist() if row >= 0]
        self.add(f"failed/{check}", len(failures))
        places = self.concerned.get(check, []) + [self.start + row for row in failures]
        self.concerned[check] = places[:NAMES_SHOWN]

    def tell(self, check: str, message: str | None) -> None:
        """Notes that a check of the whole chunk ran, and what it has to say, if it failed."""
        self.add(f"tried/{check}", 1)
        if message:
            self.add(f"failed/{check}", 1)
            self.messages[check] = message

    @property
    def near_chance(self) -> bool:
        if (count := self["labelled"]) < FEWEST_LABELLED or not self.classes:
            return False
        chance = 1 / self.classes
        error = math.sqrt(chance * (1 - chance) / count)
        floor = SUSPECT_ACCURACY if self.classes > MANY_CLASSES else 0
        return self["right"] / count <= min(max(chance + 2 * error, floor), SOUND_ACCURACY)

    def chance_warning(self) -> str:
        cause = (
            "check that the labels use its class order, and that the inputs are normalised "
            "exactly once"
        )
        for offset in -1, 1:
            if self[f"right with {offset}"] > max(self["labelled"] / 2, 2 * self["right"]):
                cause = f"the labels are off by one, so add {offset} to them (--label-offset)"
        right, count = self["right"], self["labelled"]
        return f"The model gets only {right} of {count} clean inputs right; {cause}."

    def warnings(self) -> list[str]:
        """What the reader of the run's figures has to know."""
        chance = [self.chance_warning()] * self.near_chance
        if self["labelled"] and not (self.classes or self["right"] or self["is target"]):
            chance = [
                "The model misses the truth on every clean input already, so there was nothing to "
                "fool; check the labels, or leave them out to attack its own answers."
            ]
        return [*self.notes, *self.messages.values(), *chance, *self.of_inputs()]

    def of_inputs(self) -> list[str]:
        notes, at_target = [], "are at their target already"
        at_target = "already belong to their target class" if self.classes else at_target
        for cause, text in {
            "bad gradient": "had a zero or non-finite gradient, so a failure there is no sign of "
            "robustness; look for rounding, saturation or a singular step in the model",
            "not finite": "could not be read, or gave values that are not finite; they are invalid",
            "is target": f"{at_target}, and count as invalid",
        }.items():
            if self[cause]:
                notes.append(f"{self[cause]} of {self['inputs']} inputs {text}.")
        unreadable = sorted(self.unreadable.items())[:NAMES_SHOWN]
        return notes + [f"{name} cannot be read ({cause})." for name, cause in unreadable]
