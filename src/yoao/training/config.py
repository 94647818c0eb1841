"""A training run's settings, checked before any work is done."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

from yoao.attacks.config import AttackConfig, check_whole, checked_options
from yoao.core.errors import InputError
from yoao.losses import RECIPES

BATCH_SIZE, DETECTOR_BATCH_SIZE = 128, 8  # A detector's images are far larger.


@dataclass(frozen=True)
class TrainingConfig:
    recipe: str
    threat: AttackConfig  # the norm, budget, range, normalisation, precision and seed
    options: dict[str, Any]
    epochs: int
    batch_size: int
    learning_rate: float | None
    weight_decay: float
    augment: str
    held_out: int | None
    new_head: bool = False  # on a trained body, which is fine-tuning although accuracy is low
    usual_batch: bool = False  # whether its size was left open, so that a task may choose it

    @classmethod
    def resolve(
        cls, recipe: str, norm: str, eps: float | str | None, options: dict[str, Any],
        threat: dict[str, Any], detects: bool, **others: Any,
    ) -> "TrainingConfig":  # fmt: skip
        if others["batch_size"] is None:
            others["usual_batch"] = True
            others["batch_size"] = DETECTOR_BATCH_SIZE if detects else BATCH_SIZE
        if recipe not in RECIPES:
            raise InputError(f"There is no recipe {recipe!r}; choose from {', '.join(RECIPES)}.")
        if eps is None and recipe != "standard":
            raise InputError(f"The recipe {recipe} needs a budget; give eps, such as 8/255.")
        parameters = list(inspect.signature(RECIPES[recipe]).parameters.items())
        own = dict(parameters[[name for name, _ in parameters].index("bounds") + 1 :])
        settings = AttackConfig.resolve("pgd", norm, eps or 0, None, {}, levels=None, **threat)
        config = cls(
            recipe, replace(settings, name=recipe), checked_options(recipe, own, options), **others
        )
        for name in "epochs", "batch_size", "held_out":
            if others[name] is not None:
                check_whole(name, others[name], least=1)
        if not 0 < (config.learning_rate or 1e-3) < 1 or config.learning_rate == 0:
            raise InputError("learning_rate is AdamW's: above 0 and below 1, such as 0.001.")
        if not 0 <= config.weight_decay < 100:
            raise InputError("weight_decay is AdamW's: at least 0, such as 0.01.")
        return config

    @property
    def eps(self) -> float:
        return self.threat.eps or 0.0
