"""The searches for examples that last. Their problem takes each gradient through a fresh draw."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from yoao.attacks.treated import TreatedOracle, are_clear, treated_margin
from yoao.core.norms import SmoothNorm, unit
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import where

# These were tuned on ResNet-18 and ConvNeXt-atto, under JPEG and a resize.
MOST_STEPS, FEW_STEPS, MANY_STEPS = 20, 8, 24  # within a budget; for `once`; for `tight`
SPARSE_FACTOR, WARP_FACTOR = 2, 3  # A few entries, and a moving picture, take more draws to learn.
MOMENTUM, SMOOTHING = 0.85, 1.0
SETTLING_STEPS, LAST_STRIDE = 12, 0.3  # in which a step falls from the budget to that share of it
WINDOW = 3  # A row stops when so many draws in a row are clear of the boundary.
LEAST_WEIGHT = 0.15  # of the newest gradient in the average
DEPTH = 0.15  # Directions are learned so far past the boundary, as a share of the way to it.
LEAST_WAY = 0.1  # of the output's scale, since draws differ by so much even at the boundary
SHRINKING, LEAST_GROWTH, MOST_GROWTH = 0.8, 1.04, 2.0  # of a length, after one draw
MOST_CHANGES = 40  # of a length, in either direction
# A length must last so many draws in a row that one at the floor would have failed this often.
EXPECTED_FAILURES = 3


def spend(
    problem: Problem, *, steps: int | None = None, momentum: float = MOMENTUM,
    early_stop: bool = True,
) -> Tensor:  # fmt: skip
    """The point within the budget that lasts best: falling steps along a mean over the draws."""
    steps = steps or usual_steps(problem, MOST_STEPS)
    return spend_from(problem, problem.x, steps, momentum, early_stop)


def spend_from(
    problem: Problem, start: Tensor, steps: int, momentum: float = MOMENTUM, early_stop: bool = True
) -> Tensor:
    """Iterates stay continuous, but each draw is of the point that would be saved."""
    norm, rows = problem.threat.norm, problem.all_rows()
    assert isinstance(norm, SmoothNorm)
    u, points, mean = start, start.clone(), torch.zeros_like(start)
    margins = start.new_full((len(start), WINDOW), math.inf)
    for step in range(steps):
        problem.count_step()
        if step == 0 and start is problem.x and problem.first_gradient is not None:
            gradient = oracle_of(problem).pulled(problem.first_gradient, u, problem.rows)
        else:
            margin, gradient = margin_and_gradient(problem, problem.threat.project(u))
            margins[:, step % WINDOW] = margin + problem.doubt()
        mean = unit(problem.threat.masked(gradient))[0].add_(mean, alpha=momentum)
        stride = problem.threat.radius * max(1 - step / SETTLING_STEPS, LAST_STRIDE)
        u = problem.threat.continuous.project(u - stride * norm.ascent(mean))
        lasts, last = are_clear(margins) & early_stop, step == steps - 1
        if len(due := where(lasts | last | (step == steps // 2))):
            points[rows[due]] = problem.threat[due].project(u[due])
            lasts[due] &= works_untreated(problem[due], points[rows[due]])
            if last or not len(left := where(~lasts)):
                break
            problem = problem[left]
            rows, u, mean, margins = (values[left] for values in (rows, u, mean, margins))
    return points


def least(problem: Problem, steps: int) -> Tensor:
    """The least change that lasts, in any norm: a direction, and then a length."""
    mean, length = learn_direction(problem, steps)
    return lengthened(problem, Ray.up(-mean, problem.threat), length)


def learn_direction(problem: Problem, steps: int) -> tuple[Tensor, Tensor]:
    """The mean gradient near the boundary, as a unit vector, and the gain that goes there.

    Each draw is of the cheapest point with that gain, which follows the margins that are met.
    """
    way, gradient = way_of(problem), problem.first_gradient
    if gradient is None:
        gradient = margin_and_gradient(problem, problem.x)[1]
    else:
        gradient = oracle_of(problem).pulled(gradient, problem.x, problem.rows)
    problem.count_step()
    mean, slope = unit(problem.threat.masked(gradient))
    length = (1 + DEPTH) * way / slope
    for step in range(1, steps):
        problem.count_step()
        points = point_on(Ray.up(-mean, problem.threat), length)
        if step == steps // 3:
            works_untreated(problem, points)
        margin, gradient = margin_and_gradient(problem, points)
        weight = max(1 / (step + 1), LEAST_WEIGHT)
        mean = unit(mean.lerp(unit(problem.threat.masked(gradient))[0], weight))[0]
        error = (margin / way + DEPTH).nan_to_num(0).clamp(-1, 1)
        length = length * MOST_GROWTH ** (math.sqrt(2 * weight) * error)
    return mean, length


def lengthened(problem: Problem, ray: Ray, length: Tensor) -> Tensor:
    """The nearest point on the ray that works as it is, and that lasts a run of fresh draws.

    The length shrinks until a draw fails, and then grows with each failure.
    """
    processing, way = oracle_of(problem).processing, way_of(problem)
    needed = math.ceil(EXPECTED_FAILURES / max(1 - processing.floor, 1 / processing.draws))
    rows, points = problem.all_rows(), point_on(ray, length)
    run, changes = torch.zeros_like(rows), torch.zeros_like(rows)
    growing, length = torch.zeros_like(rows, dtype=torch.bool), length.clone()
    while len(rows):
        live = problem[rows]
        margin = treated_margin(live, points[rows], estimate=True)
        if len(last := where((run[rows] == needed - 1) & (margin < 0))):
            margin[last] = live.goal[last].margin(live[last].judge(points[rows[last]]))
        failed = ~(margin < 0)
        growing[rows] |= failed | (changes[rows] == MOST_CHANGES // 2)
        # Half of what would mend this draw, since the next may be milder.
        growth = (LEAST_GROWTH + margin / way[rows] / 2).nan_to_num(1).clamp(max=MOST_GROWTH)
        changed = failed | ~growing[rows]
        run[rows] = (run[rows] + 1) * ~changed
        if len(moving := rows[changed]):
            length[moving] *= growth.where(failed, SHRINKING)[changed]
            points[moving] = point_on(ray[moving], length[moving])
            changes[moving] += 1
        rows = rows[(run[rows] < needed) & (changes[rows] < 2 * MOST_CHANGES)]
    return points


def margin_and_gradient(problem: Problem, points: Tensor) -> tuple[Tensor, Tensor]:
    """Of a fresh draw. `Problem.margin_gradient` may put the answer to the point in its place."""
    output, gradient = problem.oracle.differentiate(
        points, problem.rows, lambda z, part: problem.goal[part].margin(z), SMOOTHING
    )
    return problem.goal.margin(output), gradient


def point_on(ray: Ray, gain: Tensor) -> Tensor:
    return ray.at(ray.reach(gain, tolerance=(LEAST_GROWTH - 1) / 2)[0])


def way_of(problem: Problem) -> Tensor:
    """How much margin there is to lose: the unit in which a draw's margin is judged."""
    return problem.goal.margin(problem.clean).abs() + LEAST_WAY * problem.goal.scale(problem.clean)


def usual_steps(problem: Problem, steps: int) -> int:
    sparse = not isinstance(problem.threat.norm, SmoothNorm)
    return steps * SPARSE_FACTOR**sparse * WARP_FACTOR ** oracle_of(problem).processing.warps


def works_untreated(problem: Problem, points: Tensor) -> Tensor:
    """Most points that last also work as they are. A row whose point does not now learns both."""
    works = problem.goal.reached(problem.judge(points))
    oracle_of(problem).untreated_too[problem.rows[~works].cpu()] = True
    return works


def oracle_of(problem: Problem) -> TreatedOracle:
    assert isinstance(problem.oracle, TreatedOracle)
    return problem.oracle


def least_within(problem: Problem, steps: int) -> Tensor:
    """A row whose least change is over the budget gets the budget's best point in its place."""
    points = least(problem.within(replace(problem.threat, eps=None)), steps)
    over = where(~problem.threat.allows(points))
    if len(over) and problem.threat.eps and isinstance(problem.threat.norm, SmoothNorm):
        points[over] = spend(problem[over])
    return points


def once(problem: Problem, *, steps: int | None = None) -> Tensor:
    """With a budget, `spend` all of it. Without, the least change from a few gradients."""
    if problem.threat.eps is not None:
        return spend(problem, steps=steps)
    return least(problem, steps or usual_steps(problem, FEW_STEPS))


def tight(problem: Problem, *, steps: int | None = None) -> Tensor:
    return least_within(problem, steps or usual_steps(problem, MANY_STEPS))
