"""The curve below a run's budget, which the run itself had no need to find."""

from dataclasses import replace

import torch
from torch import Tensor

from yoao.attacks.build import chunk_mask
from yoao.core.errors import InputError
from yoao.core.network import Model
from yoao.core.result import Result
from yoao.evaluation.config import EvaluationConfig
from yoao.evaluation.evaluator import Evaluator


def nearest_distances(
    model: Model, plan: EvaluationConfig, result: Result, broken: Tensor
) -> Tensor:
    """`result`'s distances, made tight. `broken` has the inputs of its successes."""
    if not len(broken):
        return result.distance
    rows, shape = result.success, broken.shape[1:]
    mask = chunk_mask(plan.settings.mask, shape, slice(0, len(rows)), len(rows))
    mask = None if mask is None else mask[rows.to(mask.device)].view_as(broken)
    whole = replace(
        plan, settings=replace(plan.settings, eps=None, mask=mask), budgets=(), listed=0
    )
    evaluator, parts = Evaluator(model, broken, result.label[rows], whole), []
    evaluator.run(lambda outcome: parts.append(outcome.result))
    again = Result.joined(parts)
    same = torch.allclose(again.clean_confidence, result.clean_confidence[rows], atol=0.1)
    if not (same or evaluator.network.randomised):
        raise InputError("The model has changed since it was evaluated; evaluate it again.")
    return result.distance.masked_scatter(rows, again.distance.minimum(result.distance[rows]))
