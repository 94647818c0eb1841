"""What the rest of yoao has to know of an attack."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torch import Tensor

from yoao.core.problem import FirstGradient

LINF = {"linf": 8 / 255}


@dataclass(frozen=True)
class Method:
    run: Callable[..., Tensor]  # (problem, *, options) -> candidate points
    # The norms, the default first. A fixed-budget method gives each a default budget for inputs in
    # [0, 1]. With None, the method searches freely and any budget is applied to its result.
    norms: Mapping[str, float | None]
    gradients: int  # roughly how many an input takes, to decide whether tuning pays
    first_gradient: FirstGradient | None = None
    targeted: bool = True
    confident: bool = False  # whether it can meet a floor on confidence
    needs: Literal["gradients", "scores", "labels"] = "gradients"  # of the model
    queries: int | None = None  # the cap on the model's passes for each input, unless one is given
    transfers: bool = False  # With a substitute, it asks the model only for verdicts.
    needs_images: bool = False  # of shape (channels, height, width)
    takes_pixels: bool = False  # It reads any input with three axes in that way.

    @cached_property
    def options(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.run).parameters
        return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}


def free(*norms: str) -> dict[str, None]:
    return dict.fromkeys(norms)
