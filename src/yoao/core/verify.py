"""The one place where a candidate becomes a claim."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yoao.core.goals import ALREADY_WRONG, FOOLED, INVALID, NO_OBJECTS, STATUSES, Output
from yoao.core.problem import Problem
from yoao.core.result import Result
from yoao.core.rows import where


class Survival(NamedTuple):
    shares: Tensor  # of fresh draws of some processing, after which each candidate met its goal
    floor: float


def verify(
    chunk: Problem, attacked: Tensor, candidates: Tensor, claimed: Tensor | None = None,
    survival: Survival | None = None,
) -> tuple[Result, Output]:  # fmt: skip
    """Judge the `candidates` for the rows `attacked`; the chunk's other rows stay as they are.

    Each candidate is made to obey the threat, and succeeds only if the caller's own model says so
    of that very point, whose output comes with the result. An evaluation says which candidates it
    has `claimed`. They need no guard, since there an error that went uncounted would flatter it.
    Given their `survival`, candidates must also reach its floor.
    """
    problem = chunk[attacked]
    # The search's allowance for a randomised model's noise is no part of the verdict.
    guard = chunk.oracle.network.guard(chunk.clean)[attacked] * (claimed is None)
    goal, points = replace(problem.goal, guard=guard), problem.threat.project(candidates)
    valid = candidates.sum(1).isfinite()
    allowed = valid & problem.threat.allows(points)
    allowed = allowed if claimed is None else allowed & claimed
    output = problem.clean.clone()
    if len(rows := where(allowed)):
        output[rows] = problem[rows].recall(points if allowed.all() else points[rows])
    valid &= goal.valid(output)
    margin = replace(goal, guard=None).margin(output)
    fooled = allowed & valid & (margin + guard < 0)

    # A failure keeps its last try, unless that is so near the boundary that it could pass for a
    # success at another batch size.
    kept = where(valid & allowed & (fooled | (margin >= guard)))
    adversarial, final = chunk.x.index_copy(0, attacked[kept], points[kept]), chunk.clean.clone()
    final[attacked[kept]] = output[kept]

    fields: dict[str, Any] = chunk.goal.answers(chunk.clean, final)
    if survival:
        shares = survival.shares.where((points == candidates).all(1), math.nan)
        fooled &= shares >= survival.floor
        fields["survival"] = torch.full_like(chunk.x[:, 0], math.nan)
        fields["survival"][attacked[kept]] = shares[kept]

    code = chunk.goal.status(chunk.clean)
    code[attacked] = fooled.long().where(valid, INVALID)
    distance = chunk.threat.distance(adversarial).where(code == FOOLED, math.inf)
    distance[(code == ALREADY_WRONG) | (code == NO_OBJECTS)] = 0
    cost, threat = chunk.oracle.cost, chunk.threat
    fields["status"] = [STATUSES[index] for index in code.tolist()]
    return Result(
        adversarial=chunk.oracle.batch(adversarial), success=code == FOOLED, distance=distance,
        steps=cost.steps, forwards=cost.forwards, backwards=cost.backwards,
        norm=threat.norm.name, eps=threat.eps, levels=threat.levels, **fields,
    ), final  # fmt: skip
