"""The one-pixel attack: Su, Vargas and Sakurai 2019."""

import torch
from torch import Tensor

from yoao.attacks.method import Method, free
from yoao.attacks.queries import Queries, image_shape
from yoao.core.problem import Problem


def onepixel(problem: Problem, *, steps: int = 10, pixels: int = 1, population: int = 10) -> Tensor:
    """Differential evolution over the places and colours of a few pixels.

    This is torchattacks' form, which the YOAO paper's table fits: a child is the best member plus
    a multiple of the difference of two others. The authors use 400 members and 100 generations.
    """
    channels, size = image_shape(problem)[0], max(population, 5)
    queries = Queries(problem)
    # Genes in [0, 1): each pixel's row, column and colour.
    members = children = problem.uniform(size, pixels * (2 + channels))
    losses = members.new_full(members.shape[:2], -torch.inf)
    for generation in range(steps + 1):
        if generation:
            children = breed(queries.problem, members, losses)
        if generation != 1:  # The first draw and the first generation count as one step.
            queries.problem.count_step()
        for index in range(size):
            left, _, logits = queries.ask(painted(queries.problem, children[:, index]))
            if not len(left):
                return queries.best.points
            members, children, losses = members[left], children[left], losses[left]
            loss = queries.problem.goal.loss(logits)
            better = loss > losses[:, index]
            members[better, index], losses[better, index] = children[better, index], loss[better]
    return queries.best.points


def fittest(members: Tensor, losses: Tensor) -> Tensor:
    return members[torch.arange(len(members)), losses.argmax(1)]


def breed(problem: Problem, members: Tensor, losses: Tensor) -> Tensor:
    size, rows = members.shape[1], problem.all_rows()[:, None]
    # For each child, two different members other than its parent.
    shifts = 1 + problem.uniform(size, size - 1).topk(2).indices
    b, c = ((torch.arange(size, device=rows.device)[:, None] + shifts) % size).unbind(2)
    factor = 0.5 + 0.5 * problem.uniform(1, 1)
    children = fittest(members, losses)[:, None] + factor * (members[rows, b] - members[rows, c])
    return children.where((children >= 0) & (children < 1), problem.uniform(*members.shape[1:]))


def painted(problem: Problem, genes: Tensor) -> Tensor:
    channels, height, width = image_shape(problem)
    images, (low, high) = problem.x.view(-1, channels, height, width).clone(), problem.threat.range
    for pixel in genes.split(2 + channels, dim=1):
        row, column = (pixel[:, 0] * height).long(), (pixel[:, 1] * width).long()
        images[problem.all_rows(), :, row, column] = low + (high - low) * pixel[:, 2:]
    return images.flatten(1)


METHODS = {"onepixel": Method(onepixel, free("l0"), 0, needs="scores", takes_pixels=True)}
