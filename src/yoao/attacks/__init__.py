"""The methods, by name. An attack is a function (problem, *, options) -> candidate points."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from yoao.attacks.deepfool import deepfool
from yoao.attacks.once import MARGIN_GRADIENT, once
from yoao.attacks.superdeepfool import superdeepfool
from yoao.attacks.tight import tight
from yoao.attacks.yoao import TOP_LOGIT_GRADIENT, yoao, yoao_released
from yoao.core.problem import Opening


@dataclass(frozen=True)
class Method:
    run: Callable[..., Tensor]
    norms: tuple[str, ...]  # the first is the default
    gradients: int  # roughly how many an input takes, to decide whether tuning pays
    opening: Opening | None = None
    targeted: bool = False

    @property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.run).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


METHODS = {
    "once": Method(once, ("l2", "linf"), 1, MARGIN_GRADIENT, targeted=True),
    "tight": Method(tight, ("l2", "linf", "l1", "l0"), 8, MARGIN_GRADIENT, targeted=True),
    "yoao": Method(yoao, ("l2",), 9),
    "yoao-released": Method(yoao_released, ("l2",), 1, TOP_LOGIT_GRADIENT),
    "deepfool": Method(deepfool, ("l2", "linf"), 20, targeted=True),
    "superdeepfool": Method(superdeepfool, ("l2",), 40),
}
