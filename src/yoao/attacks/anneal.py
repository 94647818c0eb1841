"""`anneal`: a fixed budget, spent in falling steps along smoothed gradients."""

from functools import partial

import torch
from torch import Tensor

from yoao.attacks.ascent import Step, ascend, budget, loss_gradient
from yoao.attacks.deepfool import smooth_norm
from yoao.attacks.method import LINF, Method
from yoao.core.norms import unit
from yoao.core.problem import FirstGradient, Problem, loss_of

SMOOTH_LOSS_GRADIENT = FirstGradient("cross-entropy", loss_of, smoothing=0.4)


def anneal(
    problem: Problem, *, steps: int = 10, momentum: float = 0.5, early_stop: bool = True
) -> Tensor:
    """Steps that fall from ε/2 to ε/8, from x. A run of under five steps takes longer ones."""
    shares = torch.logspace(-1, -3, steps, base=2)
    sizes = iter((budget(problem) * shares * (1.25 / shares.sum()).clamp(min=1)).tolist())
    mean = torch.zeros_like(problem.x)

    def move(step: Step, gradient: Tensor) -> Tensor:
        mean[step.rows] = direction = momentum * mean[step.rows] + unit(gradient)[0]
        return next(sizes) * smooth_norm(problem).ascent(direction)

    gradient = partial(loss_gradient, rounded=early_stop, smoothing=SMOOTH_LOSS_GRADIENT.smoothing)
    return ascend(problem, move, steps, None, early_stop, gradient)


METHODS = {"anneal": Method(anneal, LINF | {"l2": 1.0}, 3, SMOOTH_LOSS_GRADIENT)}
