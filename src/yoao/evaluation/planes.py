"""Linear pieces of the model that no input lies on, and that no gradient near one shows.

A class can be low at an input, and yet have a steep piece that begins within the budget. Tangent
planes at distant random points find such pieces, and each plane is then held against every input.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yoao.core.goals import logit
from yoao.core.norms import TINY, dot
from yoao.core.outputs import spread
from yoao.core.problem import Problem
from yoao.evaluation.black_box import DUAL_ORDER
from yoao.evaluation.search import noise

# At √entries budgets, noise moves a plane as far as the worst change within the budget does.
DISTANCE = 2
TOLERANCE = 0.01  # of the spread of the logits


@dataclass(frozen=True)
class Planes:
    """Each is w·u + b, for the logit of one of `classes` less that of a common reference class."""

    classes: Tensor
    w: Tensor
    b: Tensor

    @classmethod
    def at(cls, problem: Problem, points: Tensor, classes: Tensor, reference: Tensor) -> "Planes":
        def gap(z: Tensor, part: slice) -> Tensor:
            return logit(z, classes[part]) - z[:, reference]

        logits, w = problem.oracle.differentiate(points, problem.rows, gap)
        return cls(classes, w, gap(logits, slice(None)) - dot(w, points))

    @classmethod
    def far_from(cls, problem: Problem, classes: Tensor, reference: Tensor) -> "Planes":
        some = problem.taken(torch.randint(len(problem), classes.shape).to(classes))
        points = some.x + DISTANCE * math.sqrt(some.x.shape[1]) * noise(some)
        anywhere = replace(some.threat, eps=None, radii=None)
        return cls.at(some, anywhere.project(points), classes, reference)

    def are_pieces_of(self, problem: Problem, reference: Tensor) -> bool:
        """Whether they lie under the model at the inputs, and some on it. No deep model's do."""
        real = problem.clean[:, self.classes] - problem.clean[:, reference, None]
        above = (problem.x @ self.w.T + self.b - real) / spread(problem.clean)[:, None]
        under, on = above < TOLERANCE, (above.abs() < TOLERANCE)[:, self.classes != reference]
        return bool(under.float().mean() > 0.95 and on.float().mean() > 0.1)

    def leads_of(self, own: "Planes", problem: Problem) -> Tensor:
        """The lead that each row's `own` plane keeps over each of these: (rows, planes)."""
        threat, labels = problem.threat, problem.goal.labels[:, None]
        gaps = (dot(own.w, problem.x) + own.b)[:, None] - (problem.x @ self.w.T + self.b)
        slopes = torch.cdist(threat.masked(own.w), self.w, DUAL_ORDER[threat.norm.name])
        at_first = problem.clean.gather(1, labels) - problem.clean[:, self.classes]
        leads = (gaps - threat.radius * slopes) / at_first.clamp(min=TINY)
        return leads.nan_to_num(math.inf).where(self.classes != labels, math.inf)
