"""Attacks on substitutes, whose examples are then tried on the model once.

Without a substitute they attack the model itself, for `compare` to try the examples on others.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.attacks.ascent import Step, ascend, budget
from yoao.attacks.deepfool import smooth_norm
from yoao.attacks.guidance import Copies, Loss, gradient_through, size_of_budget, substitutes_of
from yoao.attacks.method import Method
from yoao.core.goals import Goal, Output, column
from yoao.core.norms import TINY
from yoao.core.oracle import Passes
from yoao.core.problem import Problem
from yoao.core.warps import similarity, warped
from yoao.tasks.classification.task import ClassGoal

# Arriving at a class takes finer work than leaving one, and wild copies blur it.
COPIES = Copies(noise=0.87, shift=0.1, zoom=(0.55, 1.15), degrees=20, least_gain=0.5)
TARGETED_COPIES = Copies(noise=0.4, shift=0.1, zoom=(0.7, 1.2), degrees=12, least_gain=0.7)
# The mean step is so many budgets over √steps, and falls by that share of itself each half.
STRIDE, FADE, MOMENTUM = 1.1, 0.6, 0.8
LEAST_SCALE = 0.9  # of DI-FGSM's copies
DEVIATIONS = 3  # that TI-FGSM's Gaussian kernel spans to each side
BUDGETS = {"linf": 16 / 255, "l2": 1.0}  # The first is the one that papers on transfer report.


def transfer(problem: Problem, *, steps: int = 30, smoothing: float = 1.5) -> Tensor:
    """Falling steps with momentum, each along a smoothed gradient at one random copy of the point.

    Attacks like BSR average 20 copies for each of 10 steps. One copy for each of many steps uses
    the same gradients better, and smoothing does part of the averaging within one backward pass.
    """
    copies = TARGETED_COPIES if problem.goal.targeted else COPIES
    change = partial(copies.of, problem, size_of_budget(problem))
    mean = STRIDE / steps**0.5
    strides = [mean * (1 + FADE * (1 - 2 * number / steps)) for number in range(steps)]
    return with_momentum(problem, change, logit_loss, strides, MOMENTUM, smoothing)


def difgsm(
    problem: Problem, *, steps: int = 10, probability: float = 0.5, momentum: float = 1.0
) -> Tensor:
    """Xie et al. 2019, with momentum: steps of ε/steps, at times at a shrunk and padded copy."""
    change = partial(diverse, problem, probability)
    return with_momentum(problem, change, usual_loss, [1 / steps] * steps, momentum)


def tifgsm(
    problem: Problem, *, steps: int = 10, probability: float = 0.5, momentum: float = 1.0,
    kernel_size: int = 15,
) -> Tensor:  # fmt: skip
    """Dong et al. 2019, in its strongest form, TI-DIM: `difgsm`, with each gradient blurred."""
    size = min(kernel_size, 2 * max(problem.oracle.shape[1:])) | 1
    bell = (-(torch.linspace(-DEVIATIONS, DEVIATIONS, size).to(problem.x) ** 2) / 2).softmax(0)

    def blur(gradient: Tensor) -> Tensor:
        planes = gradient.view(-1, 1, *problem.oracle.shape[1:])
        planes = F.conv2d(planes, bell.view(1, 1, -1, 1), padding="same")
        return F.conv2d(planes, bell.view(1, 1, 1, -1), padding="same").view_as(gradient)

    change = partial(diverse, problem, probability)
    return with_momentum(problem, change, usual_loss, [1 / steps] * steps, momentum, blur=blur)


def diverse(problem: Problem, probability: float, points: Tensor) -> Tensor:
    """Each row has its own scale and place. The padding keeps the size, as in torchattacks."""
    if not isinstance(problem.goal, ClassGoal):  # whose truth would have to move too
        return points
    images, draws = problem.oracle.batch(points), problem.uniform(4)
    scale = 1 - (1 - LEAST_SCALE) * draws[:, 0]
    room = (1 - scale[:, None]) * draws.new_tensor(images.shape[:1:-1])
    copies = warped(images, similarity(scale, 0 * scale, room * (draws[:, 1:3] - 0.5)))
    return copies.flatten(1).where(draws[:, 3:] < probability, points)


def usual_loss(goal: Goal, output: Output, _: slice) -> Tensor:
    return goal.loss(output)


def logit_loss(goal: Goal, output: Output, _: slice) -> Tensor:
    """Unlike the cross-entropy, a logit keeps its gradient once the substitute is fooled."""
    if not isinstance(goal, ClassGoal):
        return goal.loss(output)
    logits = output - output.mean(1, keepdim=True)
    return -column(logits, goal.labels) if goal.targets is None else column(logits, goal.targets)


def with_momentum(
    problem: Problem, change: Callable[[Tensor], Tensor], loss: Loss, strides: Sequence[float],
    momentum: float, smoothing: float = 0.0,
    blur: Callable[[Tensor], Tensor] = lambda gradient: gradient,
) -> Tensor:  # fmt: skip
    """MI-FGSM's loop, with `strides` in budgets, and gradients at a `change` of the points."""
    sources, a = substitutes_of(problem) or [problem.oracle], torch.zeros_like(problem.x)

    def gradient(step: Step) -> Passes:
        return None, blur(gradient_through(problem, sources, step.u, change, loss, smoothing))

    def move(step: Step, gradient: Tensor) -> Tensor:
        a.mul_(momentum).add_(gradient / gradient.abs().mean(1, True).clamp(min=TINY))
        return strides[step.number] * budget(problem) * smooth_norm(problem).ascent(a)

    return ascend(problem, move, len(strides), problem.x, gradient=gradient)


METHODS = {
    "transfer": Method(transfer, BUDGETS, 30, transfers=True),
    "difgsm": Method(difgsm, BUDGETS, 10, transfers=True, needs_images=True),
    "tifgsm": Method(tifgsm, BUDGETS, 10, transfers=True, needs_images=True),
}
