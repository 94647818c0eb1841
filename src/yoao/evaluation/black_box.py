"""What the cascade can do with forward passes alone."""

import torch
from torch import Tensor

from yoao.attacks.apgd import project
from yoao.core.norms import TINY, Linf
from yoao.core.problem import Problem
from yoao.core.rows import where
from yoao.evaluation.search import Closest, full_step, judged, leads_left

DUAL_ORDER = {"linf": 1, "l2": 2, "l1": torch.inf}
SLOPE_ROWS = 8
# Probes for the classes' slopes: so many for each class, up to a limit.
PROBES_A_CLASS, MOST_PROBES = 8, 256
MOST_DIFFERENCES = 4096  # entries of an input whose gradient is estimated, at a query each
FULL_PASS, MOST_PROPOSALS, PASSES_BETWEEN_DROPS = 96, 8, 5
CHANNELS = 4  # An axis no longer than this holds channels, wherever it stands.


def search_randomly(problem: Problem, start: Closest, queries: int, widest: float) -> Closest:
    """Push one random window up or down, and keep the change if it lowers the lead.

    In Linf this is the Square Attack's move. It starts from the gradient attacks' best point, with
    windows that shrink from the share `widest` of a side to one entry. Few proposals are kept, so
    where few rows are left, each makes several in one pass.
    """
    best, rows, asked = start[problem.all_rows()], problem.all_rows(), 0
    while asked < queries and len(left := where(best.lead[rows] >= 0)):
        rows, problem = rows[left], problem[left]
        count = min(max(FULL_PASS // len(rows), 1), MOST_PROPOSALS)
        many = problem.repeated(count)
        # Rows are dropped only now and then, as that costs more than their queries.
        for _ in range(PASSES_BETWEEN_DROPS):
            problem.count_step()
            points = pushed(many, best.point[rows].repeat(count, 1), widest * (1 - asked / queries))
            trials = Closest.at(many, points, many.oracle.logits(points, many.rows))
            chosen = trials.lead.view(count, -1).argmin(0) * len(rows) + problem.all_rows()
            best.offer(rows, trials[chosen])
            asked += count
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
        return threat.project(project(threat, points + push))
    # A window that is at that edge of the budget already goes to the other.
    one, other = (threat.project(points + sign * 2 * threat.radius * push) for sign in (1, -1))
    return one.where(
        ((one - points).abs().sum(1) > 0.2 * (other - points).abs().sum(1))[:, None], other
    )


def class_slopes(problem: Problem) -> Tensor:
    """For each row and rival, how fast the gap between them can fall, up to a common factor.

    Each probe moves its own group of entries, so together they are a coarse Jacobian for all the
    classes at once. It is taken over a few inputs, and serves all of them.
    """
    (count, entries), classes = problem.x.shape, problem.clean.shape[1]
    probes = min(entries, PROBES_A_CLASS * classes, MOST_PROBES)
    sample = problem[problem.all_rows()[:: -(-count // SLOPE_ROWS)]]
    group, signs = torch.randperm(entries) % probes, (torch.rand(entries) - 0.5).sign()
    base, changes = sample.oracle.logits(sample.x, sample.rows), []
    for numbers in torch.arange(probes).split(sample.oracle.batch_size):
        rows, moves = (numbers % len(sample)).to(base.device), (group == numbers[:, None]) * signs
        threat, moves = sample.threat[rows], moves.to(base)
        points = threat.project(threat.x + threat.radius * moves / threat.norm.size(moves)[:, None])
        change = sample.oracle.logits(points, sample.rows[rows]) - base[rows]
        changes.append(change / threat.distance(points)[:, None])
    jacobian = torch.cat(changes).nan_to_num(0, 0, 0).T
    labels, places = problem.goal.labels.unique(return_inverse=True)
    slopes = torch.cdist(jacobian[labels], jacobian, DUAL_ORDER[problem.threat.norm.name])[places]
    return slopes + 1e-3 * slopes.mean() + TINY


def by_differences(problem: Problem, start: Closest, rounds: int) -> Closest:
    """Measures the Jacobian entry by entry, and steps to the nearest rival's linear boundary."""
    best = start[problem.all_rows()]
    for row in problem.all_rows()[:, None]:
        one, u = problem[row], problem.x[row]
        for done in range(rounds):
            one.count_step()
            logits, jacobian = differences(one, u)
            w = (jacobian.gather(1, one.goal.labels.expand(len(jacobian), 1)) - jacobian).T
            # Each rival's best point by its linear model, and the logits that this promises.
            every = one.repeated(len(w))
            ends = every.threat.project(full_step(every, w))
            promised = leads_left(one, logits - ((ends - u) * w).sum(1))
            u = u.lerp(ends[promised.argmin(1)], 2 / (done + 2))
            best.offer(row, judged(one, u))
            if best.lead[row] < 0:
                break
    return best


def differences(one: Problem, u: Tensor) -> tuple[Tensor, Tensor]:
    """The logits at one point, and their slope along each entry: (entries, classes)."""
    threat, entries = one.threat, u.shape[1]
    # Two levels of an 8-bit image pass any rounding. Each step goes to the side that has room.
    step = threat.span / 128 if threat.bounds else threat.radius / 8
    steps = step * (torch.where(u > sum(threat.bounds) / 2, -1, 1) if threat.bounds else 1 + 0 * u)
    points = torch.cat([u, u + steps[0].diag().to(u)])
    logits = one.oracle.logits(points, one.rows.expand(entries + 1))
    return logits[:1], ((logits[1:] - logits[:1]) / steps.T).nan_to_num(0, 0, 0)
