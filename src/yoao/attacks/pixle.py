"""Pixle: Pomponi, Scardapane and Uncini, IJCNN 2022."""

import torch
from torch import Tensor

from yoao.attacks.method import Method, free
from yoao.attacks.queries import Queries, image_shape
from yoao.core.problem import Problem


def pixle(
    problem: Problem, *, steps: int = 20, tries: int = 10, shortest: int = 2, longest: int = 10
) -> Tensor:
    """Scatter the pixels of a random rectangle over the image.

    Each step, a restart in the paper, makes some `tries` from the best image so far. Destinations
    are random, as in torchattacks, which the YOAO paper's table fits.
    """
    queries, best = Queries(problem), problem.x
    best_loss = problem.goal.loss(problem.clean)
    for _ in range(steps):
        queries.problem.count_step()
        working = best
        for _ in range(tries):
            left, points, logits = queries.ask(
                scattered(queries.problem, working, shortest, longest)
            )
            if not len(left):
                return queries.best.points
            loss = queries.problem.goal.loss(logits)
            working, better = working[left], loss > best_loss[left]
            best, best_loss = points.where(better[:, None], best[left]), loss.fmax(best_loss[left])
    return queries.best.points


def scattered(problem: Problem, working: Tensor, shortest: int, longest: int) -> Tensor:
    channels, height, width = image_shape(problem)
    lengths = max(longest - shortest, 0) + 1

    def side(length: int) -> tuple[Tensor, Tensor]:
        """Coordinates along one axis, and which of them lie in the rectangle and the image."""
        offsets = torch.arange(min(shortest + lengths - 1, length), device=working.device)
        places = (problem.uniform(1) * length).long() + offsets
        extent = shortest + (problem.uniform(1) * lengths).long()
        return places.clamp(max=length - 1), (offsets < extent) & (places < length)

    (rows, in_rows), (columns, in_columns) = side(height), side(width)
    sources = (rows[:, :, None] * width + columns[:, None]).flatten(1)
    inside = (in_rows[:, :, None] & in_columns[:, None]).flatten(1)
    destinations = problem.uniform(height * width).topk(sources.shape[1]).indices
    image, slot = inside.nonzero().unbind(1)
    pixels = working.view(-1, channels, height * width).clone()
    original = problem.x.view_as(pixels)
    pixels[image, :, destinations[image, slot]] = original[image, :, sources[image, slot]]
    return pixels.flatten(1)


METHODS = {"pixle": Method(pixle, free("l0"), 0, needs="scores", takes_pixels=True)}
