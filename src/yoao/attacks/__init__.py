"""The methods, by name. An attack is a function (problem, *, options) -> candidate points."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from yoao.attacks.anneal import SMOOTH_LOSS_GRADIENT, anneal
from yoao.attacks.apgd import apgd
from yoao.attacks.ascent import LOSS_GRADIENT
from yoao.attacks.deepfool import deepfool
from yoao.attacks.once import MARGIN_GRADIENT, once
from yoao.attacks.onepixel import onepixel
from yoao.attacks.pgd import bim, ffgsm, fgsm, mifgsm, pgd
from yoao.attacks.pifgsmpp import pifgsmpp
from yoao.attacks.pixle import pixle
from yoao.attacks.sparsefool import sparsefool
from yoao.attacks.square import square
from yoao.attacks.superdeepfool import superdeepfool
from yoao.attacks.tight import tight
from yoao.attacks.yoao import TOP_LOGIT_GRADIENT, yoao, yoao_released
from yoao.core.problem import Opening


@dataclass(frozen=True)
class Method:
    run: Callable[..., Tensor]
    # The norms, the default first. A fixed-budget method gives each a default budget for inputs in
    # [0, 1]. With None, the method searches freely and any budget is applied to its result.
    norms: Mapping[str, float | None]
    gradients: int  # roughly how many an input takes, to decide whether tuning pays
    opening: Opening | None = None
    targeted: bool = True
    confident: bool = False  # whether it can meet a floor on confidence

    @property
    def options(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.run).parameters
        return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}


def free(*norms: str) -> dict[str, None]:
    return dict.fromkeys(norms)


LINF = {"linf": 8 / 255}
METHODS = {
    "once": Method(once, free("l2", "linf"), 1, MARGIN_GRADIENT, confident=True),
    "tight": Method(tight, free("l2", "linf", "l1", "l0"), 8, MARGIN_GRADIENT, confident=True),
    "anneal": Method(anneal, LINF | {"l2": 1.0}, 3, SMOOTH_LOSS_GRADIENT),
    "yoao": Method(yoao, free("l2"), 9, targeted=False),
    "yoao-released": Method(yoao_released, free("l2"), 1, TOP_LOGIT_GRADIENT, targeted=False),
    "deepfool": Method(deepfool, free("l2", "linf"), 20, confident=True),
    "superdeepfool": Method(superdeepfool, free("l2"), 40, targeted=False),
    "sparsefool": Method(sparsefool, free("l0", "l1"), 40, targeted=False),
    "fgsm": Method(fgsm, LINF, 1, LOSS_GRADIENT),
    "ffgsm": Method(ffgsm, LINF, 1),
    "bim": Method(bim, LINF, 10, LOSS_GRADIENT),
    "pgd": Method(pgd, LINF | {"l2": 1.0}, 5),
    "mifgsm": Method(mifgsm, LINF, 10, LOSS_GRADIENT),
    "pifgsmpp": Method(pifgsmpp, {"linf": 16 / 255}, 10, LOSS_GRADIENT),
    "apgd": Method(apgd, LINF | {"l2": 0.5, "l1": 12.0}, 5),
    "square": Method(square, LINF | {"l2": 0.5}, 0),
    "onepixel": Method(onepixel, free("l0"), 0),
    "pixle": Method(pixle, free("l0"), 0),
}
