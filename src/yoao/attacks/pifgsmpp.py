"""PI-FGSM++: Gao, Zhang, Song and Shen 2020, arXiv:2012.15503."""

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.attacks.ascent import LOSS_GRADIENT, Step, ascend, budget
from yoao.attacks.method import Method
from yoao.core.problem import Problem


def pifgsmpp(
    problem: Problem, *, steps: int = 10, amplification: float = 10.0, spill: float = 0.8
) -> Tensor:
    """Take amplified steps, and pass what overflows the budget on to the neighbouring pixels.

    This is torchattacks' form, which the YOAO paper's table fits: no temperature, no random
    resizing, and a blur that is nearly a horizontal box of three pixels.
    """
    eps, (channels, _, _) = budget(problem), problem.oracle.shape
    S, a = amplification * eps / steps, torch.zeros_like(problem.x)
    bell = torch.tensor([-4.5, 0, -4.5]).to(a).softmax(0)
    # Channel j has the kernel T_j[r, s] = G[r, j]; only signs are used, so all act alike.
    blur = bell[:, None].expand(3, 3)
    W = (1 - torch.tensor([0, 1, 0]).diag()).to(a) / 8

    def convolve(values: Tensor, kernel: Tensor) -> Tensor:
        images = values.view(-1, *problem.oracle.shape)
        kernels = kernel.expand(channels, 1, 3, 3)
        return F.conv2d(images, kernels, padding=1, groups=channels).flatten(1)

    def move(step: Step, gradient: Tensor) -> Tensor:
        s = convolve(gradient, blur).sign()
        a[step.rows] += S * s
        overflow = a[step.rows].sign() * (a[step.rows].abs() - eps).clamp(min=0)
        return S * s + spill * S * convolve(overflow, W).sign()

    return ascend(problem, move, steps)


METHODS = {"pifgsmpp": Method(pifgsmpp, {"linf": 16 / 255}, 10, LOSS_GRADIENT, needs_images=True)}
