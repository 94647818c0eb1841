"""What the cascade can do with forward passes alone."""

from dataclasses import replace

import torch
from torch import Tensor

from yoao.attacks.decision import decision
from yoao.attacks.margin_pgd import Closest, full_step, judged
from yoao.attacks.queries import search_randomly
from yoao.attacks.score import scored
from yoao.core.ledger import within_queries
from yoao.core.norms import Linf
from yoao.core.problem import Problem

MOST_DIFFERENCES = 4096  # entries of an input whose gradient is estimated, at a query each
FULL_PASS, MOST_PROPOSALS = 96, 8  # Under so many rows, a pass is mostly overhead.
CHANNELS = 4  # An axis no longer than this holds channels, wherever it stands.


def push_windows(problem: Problem, start: Closest, queries: int, widest: float) -> Closest:
    """Push one random window up or down, and keep the change if it lowers the lead.

    In Linf this is the Square Attack's move. It starts from the gradient attacks' best point, with
    windows that shrink from the share `widest` of a side to one entry. Few proposals are kept, so
    where few rows are left, each makes several in one pass.
    """

    def propose(live: Problem, points: Tensor, asked: int) -> Tensor:
        count = min(max(FULL_PASS // len(live), 1), MOST_PROPOSALS)
        return pushed(live.repeated(count), points.repeat(count, 1), widest * (1 - asked / queries))

    search_randomly(problem, best := start[problem.all_rows()], propose, queries, True, Closest.at)
    return best


def pushed(problem: Problem, points: Tensor, share: float) -> Tensor:
    """The nearest allowed points to these with one window each moved, each channel its own way."""
    shape, threat, count = problem.oracle.shape, problem.threat, len(points)
    window, signs = torch.ones(count, *[1] * len(shape)), [count]
    for axis, length in enumerate(shape, 1):
        channels = len(shape) > 2 and length <= CHANNELS
        side = length if channels else max(round(share * length), 1)
        places = torch.arange(length) - torch.randint(length - side + 1, (count, 1))
        inside = (places >= 0) & (places < side)
        window = window * inside.view(count, *[1] * (axis - 1), length, *[1] * (len(shape) - axis))
        signs.append(length if channels else 1)
    push = (window * (torch.rand(signs) - 0.5).sign()).flatten(1).to(points)
    if not isinstance(threat.norm, Linf):
        push *= 0.25 * threat.radius / threat.norm.size(push)[:, None]
        return threat.continuous.nearest(points + push)
    # A window that is at that edge of the budget already goes to the other.
    one, other = (threat.project(points + sign * 2 * threat.radius * push) for sign in (1, -1))
    return one.where(
        ((one - points).abs().sum(1) > 0.2 * (other - points).abs().sum(1))[:, None], other
    )


def by_scores(problem: Problem, queries: int) -> Closest:
    found = scored(within_queries(problem, queries))
    return Closest.at(problem, found.best.points, found.output)


def by_labels(problem: Problem, queries: int) -> Closest:
    return judged(problem, decision(within_queries(problem, queries)))


def by_differences(problem: Problem, start: Closest, rounds: int) -> Closest:
    """Measures the Jacobian entry by entry, and steps to the nearest rival's linear boundary."""
    best = start[problem.all_rows()]
    for row in problem.all_rows()[:, None]:
        one, u = problem[row], problem.x[row]
        for done in range(rounds):
            one.count_step()
            gaps, jacobian = differences(one, u)
            w, every = -jacobian.T, one.repeated(jacobian.shape[1])
            # Each rival's best point by its linear model, and the gap that this promises.
            ends = every.threat.project(full_step(every, w))
            promised = gaps - ((ends - u) * w).sum(1)
            left = (promised / one.goal.gaps(one.clean)).nan_to_num(torch.inf)
            u = u.lerp(ends[left.argmin(1)], 2 / (done + 2))
            best.offer(row, judged(one, u))
            if best.score[row] < 0:
                break
    return best


def differences(one: Problem, u: Tensor) -> tuple[Tensor, Tensor]:
    """The gaps at one point, and their slope along each entry: (entries, boundaries)."""
    threat, entries = replace(one.threat, eps=None, radii=None), u.shape[1]
    u = threat.project(u)
    # Two levels of an 8-bit image pass any rounding. Each step goes to the side that has room.
    step = threat.span / 128 if threat.bounds else one.threat.radius / 8
    steps = step * (torch.where(u > sum(threat.bounds) / 2, -1, 1) if threat.bounds else 1 + 0 * u)
    if threat.is_discrete:
        least = threat.level if threat.spacing is None else threat.spacing
        steps = steps.sign() * steps.abs().clamp(min=least)
    many = one.within(threat).repeated(entries + 1)
    points = many.threat.project(torch.cat([u, u + steps[0].diag().to(u)]))
    steps = (points[1:] - u).diagonal()[None]
    gaps = many.goal.gaps(many.oracle.outputs(points, many.rows))
    return gaps[:1], ((gaps[1:] - gaps[:1]) / steps.T).nan_to_num(0, 0, 0)
