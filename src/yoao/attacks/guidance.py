"""Gradients that carry over to another model: smoothed, and taken at random copies of a point."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from yoao.core.errors import InputError, NoGradientError
from yoao.core.goals import Goal, Output, column
from yoao.core.ledger import QueryOracle
from yoao.core.norms import TINY, Linf, unit
from yoao.core.oracle import Oracle
from yoao.core.problem import Problem
from yoao.core.warps import random_similarity, warped
from yoao.tasks.classification.task import ClassGoal

Loss = Callable[[Goal, Output, slice], Tensor]  # to be raised, for the rows in the slice
SMALLEST_PHOTO = 16  # pixels a side. Smaller inputs may be anything, and are not moved.
SOFTNESS = 0.15  # the soft margin's temperature, as a share of the output's scale
# Between two queries. Gradients are cheap beside those, and many short steps average the copies.
STEPS, STRIDE, MOMENTUM, SMOOTHING = 8, 0.2, 0.5, 1.5


def substitutes_of(problem: Problem) -> Sequence[Oracle]:
    return problem.oracle.substitutes if isinstance(problem.oracle, QueryOracle) else ()


def is_photo(shape: torch.Size) -> bool:
    return len(shape) == 3 and shape[0] <= 4 and min(shape[1:]) >= SMALLEST_PHOTO


@dataclass(frozen=True)
class Copies:
    """How far a random copy differs from its point."""

    noise: float  # its deviation, in units of the perturbation's own
    shift: float  # as a share of a side
    zoom: tuple[float, float] = (1, 1)
    degrees: float = 0
    least_gain: float = 1  # on the brightness

    def of(self, problem: Problem, size: Tensor, points: Tensor) -> Tensor:
        """`size` is the root mean square of each row's perturbation."""
        count, shape = len(points), problem.oracle.shape
        # Uniform, since that is drawn several times as fast as normal noise.
        noise = torch.rand(points.shape).to(points) - 0.5
        copies = points + noise.mul_(12**0.5 * self.noise * size[:, None])
        # A moved photo keeps its class, but not its mask or its embedding.
        if not (is_photo(shape) and isinstance(problem.goal, ClassGoal)):
            return copies
        draws = torch.rand(count, 6).to(points)
        warps = random_similarity(draws[:, :4], shape[1:], self.zoom, self.degrees, self.shift)
        if shape[0] > 1:  # Grey inputs are often writing, which a mirror would change.
            warps[:, :, 0] *= 2 * draws[:, 4:5].round() - 1
        if only_shifts := self.zoom == (1, 1) and not self.degrees:
            warps = warps.round()  # Interpolation would blur fine patterns away.
        black = problem.threat.bounds[0] if problem.threat.bounds else 0
        images = ((copies - black) * (1 - (1 - self.least_gain) * draws[:, 5:])).view(count, *shape)
        return warped(images, warps, "border" if only_shifts else "zeros").flatten(1) + black


NEARBY = Copies(noise=1.0, shift=0.06)  # for perturbations of a level or two, which are fine


def gradient_through(
    problem: Problem, sources: Sequence[Oracle], points: Tensor,
    change: Callable[[Tensor], Tensor], loss: Loss, smoothing: float,
) -> Tensor:  # fmt: skip
    """The sum of the sources' unit gradients, each at a `change` of the points of its own."""

    def objective(output: Output, part: slice) -> Tensor:
        return loss(problem.goal[part], output, part)

    total = torch.zeros_like(points)
    for source in sources:
        with torch.enable_grad():
            copies = change(leaf := points.detach().requires_grad_()).contiguous()
        try:
            slope = source.differentiate(copies.detach(), problem.rows, objective, smoothing, 1)[1]
        except NoGradientError as error:
            if source is problem.oracle:
                raise
            raise InputError(NO_GRADIENT) from error
        total += unit(problem.threat.masked(torch.autograd.grad(copies, leaf, slope)[0]))[0]
    return total


NO_GRADIENT = "The substitute gives no gradient; choose one whose layers are written in torch."


def gradient_near(
    problem: Problem, sources: Sequence[Oracle], delta: Tensor, size: Tensor,
    output: Output | None = None,
) -> Tensor:  # fmt: skip
    """Towards the boundary that the model's own `output` is nearest to, or else towards all."""
    rivals = None if output is None else problem.goal.gaps(output).argmax(1)

    def loss(goal: Goal, z: Output, part: slice) -> Tensor:
        if rivals is None or goal.targeted:
            return -goal.margin(z, SOFTNESS * goal.scale(z.detach()).clamp(min=TINY))
        gaps = goal.gaps(z)
        # A model that gives labels may have a class that the substitute lacks.
        return column(gaps, rivals[part].where(rivals[part] < gaps.shape[1], gaps.argmax(1)))

    change = partial(NEARBY.of, problem, size)
    return gradient_through(problem, sources, problem.x + delta, change, loss, SMOOTHING)


def guided_steps(
    problem: Problem, delta: Tensor, momentum: Tensor, size: Tensor, output: Output | None = None
) -> tuple[Tensor, Tensor]:
    """Attacks the substitutes from `delta`, whose entries keep the root mean square `size`."""
    threat, reach = problem.threat.continuous, size[:, None]
    for _ in range(STEPS):
        slope = gradient_near(problem, substitutes_of(problem), delta, size, output)
        momentum = MOMENTUM * momentum + slope
        if isinstance(threat.norm, Linf):
            delta = (delta + STRIDE * reach * momentum.sign()).clamp(-reach, reach)
        else:
            length = reach * delta.shape[1] ** 0.5
            delta = length * unit(delta + STRIDE * length * unit(momentum)[0])[0]
        delta = threat.project(problem.x + delta) - problem.x
    return delta, momentum


def size_of_budget(problem: Problem) -> Tensor:
    """The root mean square of a perturbation that uses the whole budget."""
    threat = problem.threat
    radii = (threat.radius * torch.ones_like(problem.x[:, :1]))[:, 0]
    return radii if isinstance(threat.norm, Linf) else radii / problem.x.shape[1] ** 0.5
