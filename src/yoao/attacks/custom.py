"""Runs a user's own attack function, counted and verified like the built-in ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core.errors import InputError
from yoao.core.problem import Problem
from yoao.tasks.classification.task import ClassGoal

AttackFunction = Callable[..., Tensor]


class CountingModel(nn.Module):
    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.network, self.forwards, self.backwards = problem.oracle.network, 0, 0
        self.rows = problem.rows
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        self.forwards += len(inputs)
        if inputs.requires_grad and torch.is_grad_enabled():
            inputs = inputs.view_as(inputs)
            inputs.register_hook(self._count_gradient)
        # Only a whole batch shows which rows it has, for their extras.
        self.network.rows = self.rows if len(inputs) == len(self.rows) else None
        try:
            return self.network(inputs)
        finally:
            self.network.rows = None

    def _count_gradient(self, gradient: Tensor) -> Tensor:
        self.backwards += len(gradient)
        return gradient.contiguous()


def run_custom(function: AttackFunction, problem: Problem, **options: Any) -> Tensor:
    """Calls `function(model, inputs, classes, **options)` batch by batch."""
    candidates = []
    for rows in problem.all_rows().split(problem.oracle.batch_size):
        batch = problem[rows]
        model, inputs = CountingModel(batch), batch.x.view(-1, *batch.oracle.shape).clone()
        if not isinstance(goal := batch.goal, ClassGoal):
            raise InputError("An attack function is given logits and classes; name a method.")
        classes = goal.labels if goal.targets is None else goal.targets
        with torch.enable_grad():
            output = function(model, inputs, classes.clone(), **options)
        if not isinstance(output, Tensor) or output.shape != inputs.shape:
            raise InputError(
                f"The attack function returned {getattr(output, 'shape', type(output).__name__)}; "
                f"it must return a tensor shaped like its inputs, {tuple(inputs.shape)}."
            )
        candidates.append(output.detach().to(batch.x).flatten(1))
        # Which rows a pass served is not known, so each batch shares its passes evenly.
        cost, places = batch.oracle.cost, batch.all_rows()
        for account, passes in (cost.forwards, model.forwards), (cost.backwards, model.backwards):
            account[batch.rows] += passes // len(rows) + (places < passes % len(rows))
        batch.count_step()
    return torch.cat(candidates)
