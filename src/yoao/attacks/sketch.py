"""Estimates ‖g_k − g_c‖ for every class k from a few passes."""

import torch
from torch import Tensor

from yoao.core.norms import dot, unit
from yoao.core.problem import Problem


def sketch_differences(problem: Problem, u: Tensor, z: Tensor, probes: int) -> Tensor:
    """The squared norms, (rows, classes), from one gradient and `probes` + 1 more forward passes.

    For a Gaussian v, the mean of ⟨g_k − g_c, v⟩² is ‖g_k − g_c‖², and one forward pass at u + h·v
    gives that product for all k. Most of each difference lies along their mean, so that part is
    measured exactly and chance is left only the rest.
    """
    guard = problem.goal.guard
    assert guard is not None

    def gaps(logits: Tensor, part: slice = slice(None)) -> Tensor:
        return problem.goal[part].gaps(logits).nan_to_num(neginf=0)

    _, mean = problem.oracle.differentiate(u, problem.rows, lambda z, part: gaps(z, part).mean(1))
    shared, size = unit(problem.threat.masked(mean))
    # Long enough to stand clear of rounding, and short enough to stay linear.
    h = (10 * guard / size).clamp(max=0.01 * problem.threat.span)[:, None]

    def squared_slopes(v: Tensor) -> Tensor:
        return ((gaps(problem.oracle.outputs(u + h * v, problem.rows)) - gaps(z)) / h).square()

    # All rows share the probes, so that a row's result does not depend on its neighbours.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    estimate = squared_slopes(shared)
    for _ in range(probes):
        v = problem.threat.masked(torch.randn(u.shape[1], generator=generator).to(u).expand_as(u))
        estimate += squared_slopes(v - dot(v, shared)[:, None] * shared) / probes
    return estimate
