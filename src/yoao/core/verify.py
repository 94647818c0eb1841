"""The one place where a candidate becomes a claim."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from yoao.core.problem import Problem
from yoao.core.result import Result, Status
from yoao.core.rows import where

STATUSES: tuple[Status, ...] = "not_fooled", "fooled", "already_wrong", "invalid"


def verify(
    chunk: Problem, attacked: Tensor, candidates: Tensor, claimed: Tensor | None = None
) -> Result:
    """Judge the `candidates` for the rows `attacked`; the chunk's other rows stay as they are.

    Each candidate is made to obey the threat, and succeeds only if the caller's own model says so
    of that very point. An evaluation says which candidates it has `claimed`. They need no guard,
    since there an error of the model that went uncounted would flatter it.
    """
    problem = chunk[attacked]
    # The search's allowance for a randomised model's noise is no part of the verdict.
    guard = chunk.oracle.classifier.guard(problem.clean) * (claimed is None)
    goal = replace(problem.goal, guard=guard)
    points = problem.threat.project(candidates)
    valid = candidates.sum(1).isfinite()
    allowed = valid & problem.threat.allows(points)
    allowed = allowed if claimed is None else allowed & claimed
    logits = problem.clean.clone()
    if len(rows := where(allowed)):
        logits[rows] = problem[rows].recall(points if allowed.all() else points[rows])
    valid &= logits.isfinite().all(1)
    fooled = allowed & goal.reached(logits)

    # A failure keeps its last try, unless that is so near the boundary that it could pass for a
    # success at another batch size.
    undecided = ~fooled & replace(goal, guard=-guard).reached(logits)
    kept = where(valid & allowed & ~undecided)
    adversarial = chunk.x.index_copy(0, attacked[kept], points[kept])
    final = chunk.clean.index_copy(0, attacked[kept], logits[kept])

    readable = chunk.clean.isfinite().all(1)
    wrong = readable & (chunk.clean.argmax(1) != chunk.goal.labels)
    code = torch.where(wrong, STATUSES.index("already_wrong"), STATUSES.index("invalid"))
    code[attacked] = fooled.long().where(valid, STATUSES.index("invalid"))
    success = code == STATUSES.index("fooled")
    distance = chunk.threat.distance(adversarial).where(success, math.inf)
    distance[wrong] = 0
    return Result(
        adversarial=adversarial.view(-1, *chunk.oracle.shape),
        status=[STATUSES[index] for index in code.tolist()],
        success=success,
        distance=distance,
        predicted=final.argmax(1).where(readable, -1),
        confidence=final.softmax(1).amax(1),
        label=chunk.goal.labels,
        clean_class=chunk.clean.argmax(1).where(readable, -1),
        clean_confidence=chunk.clean.softmax(1).amax(1),
        steps=chunk.oracle.cost.steps,
        forwards=chunk.oracle.cost.forwards,
        backwards=chunk.oracle.cost.backwards,
        norm=chunk.threat.norm.name,
        eps=chunk.threat.eps,
        levels=chunk.threat.levels,
    )
