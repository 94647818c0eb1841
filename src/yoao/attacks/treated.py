"""The model as it sees its inputs after some processing."""

import math
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from yoao.core.goals import Output
from yoao.core.oracle import Objective, Oracle, Passes, joined
from yoao.core.problem import Problem
from yoao.core.rows import where
from yoao.core.warps import moved
from yoao.data.processing import Draw, Processing
from yoao.tasks.detection.detector import Outputs

# Multiples of the roots of primes fill a cube evenly, so a few draws span all the ranges.
STRIDES = [math.sqrt(prime) % 1 for prime in (2, 3, 13, 7, 11, 19, 29, 31, 43)]
# Draws are clear of the boundary if the worst is past it by this share of their range. For six, the
# fewest that a verdict takes, their mean is then about 2.5 deviations past it, where over 99% last.
CLEARANCE, FEWEST_DRAWS = 0.5, 6
GUESSED_NOTE = (
    "The function in survive changes its input much and has no gradient, so the search was blind "
    "to it and may have missed examples that last; write it with torch's differentiable steps."
)


class TreatedOracle(Oracle):
    """Takes each gradient at the real processing's output, and pulls it back to the input.

    It is the mean over `averaged` draws: expectation over transformation (Athalye et al. 2018).
    `outputs` stays the model's answer to the points themselves.
    """

    def __init__(self, problem: Problem, processing: Processing, averaged: int = 1) -> None:
        vars(self).update(vars(problem.oracle))
        self.processing, self.bounds, self.averaged = processing, problem.threat.bounds, averaged
        # By a row's place in the chunk: whether every other gradient is of its point as it is.
        self.untreated_too = torch.zeros(len(self.cost.steps), dtype=torch.bool, device="cpu")
        # Each row starts at a random place, so that any one draw is uniform in all the ranges.
        self._starts = torch.rand(len(self.cost.steps), len(processing.ranges))
        self._drawn = self._gradients = 0

    def treated(self, x: Tensor, rows: Tensor, estimate: bool) -> Output:
        """The answer of the caller's own model, or the tuned view's `estimate`, to a fresh draw."""
        ask = Oracle.estimates if estimate else Oracle.draw
        # A photo at full size goes to the model's loader at whatever size it has come to.
        draws = self._draw(x, rows, any_size=self.network.resize is not None)
        if all(drawn.value.shape[1:] == self.shape for drawn in draws):
            return in_own_frame(ask(self, values_of(draws), rows), draws, self.shape)
        outputs, sized = [], copy(self)
        for drawn, row in zip(draws, rows.split(1), strict=True):
            sized.shape = drawn.value.shape[1:]
            outputs.append(ask(sized, drawn.value.flatten(1), row))
        return joined(tuple(outputs))

    def pulled(self, gradient: Tensor, x: Tensor, rows: Tensor) -> Tensor:
        """What a draw would let through of a gradient at x itself. It costs no pass."""
        if self.processing.warps or self.processing.functions:  # These may move the pixels.
            return gradient
        return self._pull(self._draw(x, rows), gradient.clone())

    def differentiate(
        self, x: Tensor, rows: Tensor, objective: Objective, *args: Any, **kwargs: Any
    ) -> Passes:
        output, gradient = self._differentiate(x, rows, objective, *args, **kwargs)
        for count in range(2, self.averaged + 1):
            other, slope = self._differentiate(x, rows, objective, *args, **kwargs)
            output, gradient = output.lerp(other, 1 / count), gradient.lerp_(slope, 1 / count)
        return output, gradient

    def _differentiate(
        self, x: Tensor, rows: Tensor, objective: Objective, *args: Any, **kwargs: Any
    ) -> Passes:
        draws = self._draw(x, rows, for_gradient=True)

        def framed(output: Output, part: slice) -> Tensor:
            return objective(in_own_frame(output, draws[part], self.shape), part)

        output, gradients = super().differentiate(values_of(draws), rows, framed, *args, **kwargs)
        return in_own_frame(output, draws, self.shape), self._pull(draws, gradients)

    def _pull(self, draws: list[Draw], gradients: Tensor) -> Tensor:
        for drawn, own in zip(draws, gradients, strict=True):
            for gradient in own.view(-1, 1, *self.shape):
                gradient.copy_(drawn.pull(gradient))
        if any(drawn.guessed for drawn in draws):
            self.network.notes[GUESSED_NOTE] = None
        return gradients.nan_to_num_(0, 0, 0)

    def _draw(
        self, x: Tensor, rows: Tensor, for_gradient: bool = False, any_size: bool = False
    ) -> list[Draw]:
        self._drawn, rows = self._drawn + 1, rows.cpu()
        self._gradients += for_gradient
        strides = torch.tensor(STRIDES[: self._starts.shape[1]])
        places = ((self._starts[rows] + self._drawn * strides) % 1).tolist()
        untreated = (
            self.untreated_too[rows] & (for_gradient and self._gradients % 2 == 0)
        ).tolist()
        how = {"with_pulls": for_gradient, "any_size": any_size}
        return [
            Draw(one) if as_it_is else self.processing.draw(one, own, self.bounds, **how)
            for one, own, as_it_is in zip(
                self.batch(x.detach()).split(1), places, untreated, strict=True
            )
        ]


def treating(problem: Problem, processing: Processing, averaged: int = 1) -> Problem:
    """The same problem, with its gradients through the processing. The cache has plain ones."""
    return replace(problem, oracle=TreatedOracle(problem, processing, averaged), cache=None)


def treated_margin(problem: Problem, points: Tensor, estimate: bool = False) -> Tensor:
    """On a fresh draw. An output that is not finite fools nobody."""
    assert isinstance(problem.oracle, TreatedOracle)
    output = problem.oracle.treated(points, problem.rows, estimate)
    return problem.goal.margin(output).where(problem.goal.valid(output), math.inf)


def survival_of(problem: Problem, points: Tensor, processing: Processing) -> Tensor:
    """The share of fresh draws of the real processing after which each point meets its goal.

    A point that the first third of the draws leave far past the boundary is spared the others.
    """
    problem = treating(replace(problem, goal=replace(problem.goal, guard=None)), processing)
    # The caller's own function may hide a rare case, which no margin would foretell.
    first = processing.draws if processing.functions else max(processing.draws // 3, FEWEST_DRAWS)
    first = min(first, processing.draws)
    margins = torch.stack([treated_margin(problem, points) for _ in range(first)], 1)
    shares = (margins < 0).sum(1).to(points) / first
    if first < processing.draws and len(rows := where(~are_clear(margins))):
        live, points = problem[rows], points[rows]
        more = [treated_margin(live, points) for _ in range(processing.draws - first)]
        margins = torch.cat([margins[rows], torch.stack(more, 1)], 1)
        shares[rows] = (margins < 0).sum(1).to(points) / processing.draws
    return shares


def are_clear(margins: Tensor) -> Tensor:
    best, worst = margins.aminmax(dim=1)
    return worst + CLEARANCE * (worst - best) < 0


def values_of(draws: list[Draw]) -> Tensor:
    return torch.cat([drawn.value for drawn in draws]).flatten(1)


def in_own_frame(output: Output, draws: list[Draw], shape: torch.Size) -> Output:
    """A detector's boxes go back to where they lie in the input, or a turn alone would fool it."""
    if not isinstance(output, Outputs):
        return output
    images = list(output.images)
    for row, (image, drawn) in enumerate(zip(output.images, draws, strict=True)):
        if drawn.warp is not None:
            back = drawn.warp.inverse()
            found = replace(image.found, boxes=moved_boxes(image.found.boxes, back, shape))
            images[row] = replace(image, found=found, boxes=moved_boxes(image.boxes, back, shape))
    return replace(output, images=images)


def moved_boxes(boxes: Tensor, warp: Tensor, shape: torch.Size) -> Tensor:
    """The box around the ellipse that each one holds. That around its corners would grow."""
    centre = boxes.new_tensor([shape[2], shape[1]]) / 2
    middle, half = (boxes[:, :2] + boxes[:, 2:]) / 2 - centre, (boxes[:, 2:] - boxes[:, :2]) / 2
    points = torch.cat([middle[:, None], middle[:, None] + half.diag_embed()], 1)
    points = moved(points, warp.to(boxes).expand(len(boxes), 3, 3)) + centre
    half = torch.linalg.vector_norm(points[:, 1:] - points[:, :1], dim=1)
    return torch.cat([points[:, 0] - half, points[:, 0] + half], 1)
