"""The attacks that need classes: the steep ones, and their pieces that no input lies on.

A class can be low at an input, and yet have a steep piece that begins within the budget. Tangent
planes at distant random points find such pieces, and each plane is then held against every input.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yoao.attacks.margin_pgd import noise
from yoao.core.goals import column
from yoao.core.norms import DUAL_ORDER, TINY, dot
from yoao.core.outputs import spread
from yoao.core.problem import Problem
from yoao.tasks.classification.task import ClassGoal

# At √entries budgets, noise moves a plane as far as the worst change within the budget does.
DISTANCE, L1_DISTANCE = 2, 16  # In L1 the worst change rests on one entry, and noise on all.
TOLERANCE = 0.01  # of the spread of the logits
SLOPE_ROWS = 8
# Probes for the classes' slopes: so many for each class, up to a limit.
PROBES_A_CLASS, MOST_PROBES = 8, 256


def labels_of(problem: Problem) -> Tensor:
    assert isinstance(problem.goal, ClassGoal)
    return problem.goal.labels


def class_slopes(problem: Problem) -> Tensor:
    """For each row and rival, how fast the gap between them can fall, up to a common factor.

    Each probe moves its own group of entries, so together they are a coarse Jacobian for all the
    classes at once. It is taken over a few inputs, and serves all of them.
    """
    (count, entries), classes = problem.x.shape, problem.clean.shape[1]
    of_classes = isinstance(problem.goal, ClassGoal)
    probes = min(entries, PROBES_A_CLASS * classes, MOST_PROBES)
    sample = problem[problem.all_rows()[:: -(-count // SLOPE_ROWS)]]
    group, signs = torch.randperm(entries) % probes, (torch.rand(entries) - 0.5).sign()
    base, changes = sample.oracle.outputs(sample.x, sample.rows), []
    for numbers in torch.arange(probes).split(sample.oracle.batch_size):
        rows, moves = (numbers % len(sample)).to(base.device), (group == numbers[:, None]) * signs
        threat, moves = sample.threat[rows], moves.to(base)
        points = threat.project(threat.x + threat.radius * moves / threat.norm.size(moves)[:, None])
        after, before = sample.oracle.outputs(points, sample.rows[rows]), base[rows]
        gaps = sample.goal[rows].gaps
        change = after - before if of_classes else gaps(after) - gaps(before)
        changes.append(change / threat.distance(points)[:, None])
    jacobian = torch.cat(changes).nan_to_num(0, 0, 0).T
    order = DUAL_ORDER[problem.threat.norm.name]
    if of_classes:
        labels, places = labels_of(problem).unique(return_inverse=True)
        slopes = torch.cdist(jacobian[labels], jacobian, order)[places]
    else:
        slopes = torch.linalg.vector_norm(jacobian, order, dim=1).expand(count, -1)
    return slopes + 1e-3 * slopes.mean() + TINY


@dataclass(frozen=True)
class Planes:
    """Each is w·u + b, for the logit of one of `classes` less that of a common reference class."""

    classes: Tensor
    w: Tensor
    b: Tensor

    @classmethod
    def at(cls, problem: Problem, points: Tensor, classes: Tensor, reference: Tensor) -> "Planes":
        def gap(z: Tensor, part: slice) -> Tensor:
            return column(z, classes[part]) - z[:, reference]

        logits, w = problem.oracle.differentiate(points, problem.rows, gap)
        return cls(classes, w, gap(logits, slice(None)) - dot(w, points))

    @classmethod
    def far_from(cls, problem: Problem, classes: Tensor, reference: Tensor) -> "Planes":
        some = problem.taken(torch.randint(len(problem), classes.shape).to(classes))
        distance = L1_DISTANCE if some.threat.norm.name == "l1" else DISTANCE
        points = some.x + distance * math.sqrt(some.x.shape[1]) * noise(some)
        anywhere = replace(some.threat, eps=None, radii=None)
        return cls.at(some, anywhere.project(points), classes, reference)

    def are_pieces_of(self, problem: Problem, reference: Tensor) -> bool:
        """Whether they lie under the model at the inputs, and some on it. No deep model's do."""
        real = problem.clean[:, self.classes] - problem.clean[:, reference, None]
        above = (problem.x @ self.w.T + self.b - real) / spread(problem.clean)[:, None]
        under, on = above < TOLERANCE, (above.abs() < TOLERANCE)[:, self.classes != reference]
        return bool(under.float().mean() > 0.9 and on.float().mean() > 0.1)

    def leads_of(self, own: "Planes", problem: Problem) -> Tensor:
        """The lead that each row's `own` plane keeps over each of these: (rows, planes)."""
        threat, labels = problem.threat, labels_of(problem)[:, None]
        gaps = (dot(own.w, problem.x) + own.b)[:, None] - (problem.x @ self.w.T + self.b)
        slopes = torch.cdist(threat.masked(own.w), self.w, DUAL_ORDER[threat.norm.name])
        at_first = problem.clean.gather(1, labels) - problem.clean[:, self.classes]
        leads = (gaps - threat.radius * slopes) / at_first.clamp(min=TINY)
        return leads.nan_to_num(math.inf).where(self.classes != labels, math.inf)
