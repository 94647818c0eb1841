"""Muon (Jordan et al. 2024): momentum whose update has all its singular values near one.

torch's own takes only matrices, not kernels, and works in bfloat16, which most CPUs emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9  # as AdamW's first moment, which moves the other weights


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            mean = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            mean.lerp_(weight.grad, 1 - MOMENTUM)
            update = weight.grad.lerp(mean, MOMENTUM).reshape(len(weight), -1)
            # Scaled so that an entry moves about as far as under AdamW at the same rate.
            rate = group["lr"] * 0.2 * max(update.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(orthogonalized(update).reshape(weight.shape), alpha=rate)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Five Newton–Schulz steps, with the authors' coefficients."""
    tall = matrix.shape[0] > matrix.shape[1]
    X = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(5):
        A = X @ X.T
        X = torch.addmm(X, torch.addmm(A, A, A, beta=-4.775, alpha=2.0315), X, beta=3.4445)
    return X.T if tall else X
