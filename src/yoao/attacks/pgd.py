"""FGSM and the attacks that repeat it. All take u ← Π(u + α·sign ∇ℓ), or ∇ℓ/‖∇ℓ‖₂ in L2."""

import torch
from torch import Tensor

from yoao.attacks.ascent import LOSS_GRADIENT, Step, ascend, budget, steepest
from yoao.attacks.method import LINF, Method
from yoao.core.norms import L2, TINY, unit
from yoao.core.problem import Problem


def fgsm(problem: Problem) -> Tensor:
    """Goodfellow, Shlens and Szegedy 2015: one step of the whole budget."""
    return ascend(problem, steepest(budget(problem)), steps=1)


def ffgsm(problem: Problem, *, step_size: float | None = None) -> Tensor:
    """Wong, Rice and Kolter 2020: one step, of 1.25ε by default, from a random start."""
    move = steepest(step_size or 1.25 * budget(problem))
    return ascend(problem, move, steps=1, start=random_start(problem))


def bim(
    problem: Problem, *, steps: int = 10, step_size: float | None = None, early_stop: bool = False
) -> Tensor:
    """Kurakin, Goodfellow and Bengio 2016: steps of ε/4 by default, from x."""
    move = steepest(step_size or budget(problem) / 4)
    return ascend(problem, move, steps, early_stop=early_stop)


def pgd(
    problem: Problem, *, steps: int = 10, step_size: float | None = None, early_stop: bool = True
) -> Tensor:
    """Madry et al. 2018: steps of ε/4 by default, or ε/5 in L2, from a random start."""
    usual = budget(problem) / (5 if isinstance(problem.threat.norm, L2) else 4)
    move = steepest(step_size or usual)
    return ascend(problem, move, steps, random_start(problem), early_stop)


def mifgsm(
    problem: Problem, *, steps: int = 10, step_size: float | None = None, momentum: float = 1.0
) -> Tensor:
    """Dong et al. 2018: steps of ε/4 by default, along a sum of normalised gradients."""
    alpha, a = step_size or budget(problem) / 4, torch.zeros_like(problem.x)

    def move(step: Step, gradient: Tensor) -> Tensor:
        a[step.rows] = momentum * a[step.rows] + gradient / gradient.abs().mean(1, True).clamp(
            min=TINY
        )
        return alpha * a[step.rows].sign()

    return ascend(problem, move, steps)


def random_start(problem: Problem) -> Tensor:
    """Uniform in the Linf ball; in L2, a random direction and a uniform length."""
    entries, eps = problem.x.shape[1], budget(problem)
    if isinstance(problem.threat.norm, L2):
        return problem.x + eps * problem.uniform(1) * unit(problem.normal(entries))[0]
    return problem.x + eps * (2 * problem.uniform(entries) - 1)


METHODS = {
    "fgsm": Method(fgsm, LINF, 1, LOSS_GRADIENT),
    "ffgsm": Method(ffgsm, LINF, 1),
    "bim": Method(bim, LINF, 10, LOSS_GRADIENT),
    "pgd": Method(pgd, LINF | {"l2": 1.0}, 5),
    "mifgsm": Method(mifgsm, LINF, 10, LOSS_GRADIENT),
}
