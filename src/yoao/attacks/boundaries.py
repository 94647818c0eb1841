"""`tight` where each of many outputs has boundaries of its own, as tags and values have.

Classes compete in one unit, so the strongest rival is mostly the nearest. Separate outputs do not:
the one with the least gap may be the hardest to move. Each gap is therefore weighed by its slope.
"""

import math
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.crossing import find_crossing
from yoao.attacks.descent import TOLERANCE
from yoao.attacks.tight import tight
from yoao.core.goals import DerivedGoal, Output
from yoao.core.norms import DUAL_ORDER, TINY
from yoao.core.problem import Problem
from yoao.core.ray import Ray

# A row gets the gradients of so many boundaries: of all, if they are cheap or few.
OWN_GRADIENTS, CHEAP_ENTRIES, MOST_IF_CHEAP = 3, 1024, 16
# One row gets those of many, whose slopes rank them for all: so many for each row, within limits.
SHARED_A_ROW, SHARED_RANGE, AT_ONCE = 4, (24, 256), 16


@dataclass(frozen=True)
class Weighed(DerivedGoal):
    """The same boundaries, with each gap in proportion to the distance that it stands for."""

    weights: Tensor

    def gaps(self, output: Output) -> Tensor:
        return -self.goal.guarded(-self.goal.gaps(output).T).T * self.weights

    def scale(self, clean: Output) -> Tensor:
        return self.goal.scale(clean) * self.weights.amax(1)


@wraps(tight)
def tight_by_slopes(problem: Problem, **options: Any) -> Tensor:
    """The nearer of two: the crossing of the linear model's nearest boundary, and `tight`'s."""
    gaps = -problem.goal.guarded(-problem.goal.gaps(problem.clean).T).T
    if problem.goal.targeted or gaps.shape[1] == 1:
        return tight(problem, **options)
    own = MOST_IF_CHEAP if problem.x.shape[1] <= CHEAP_ENTRIES else OWN_GRADIENTS
    slopes = shared_slopes(problem, gaps) if gaps.shape[1] > own else torch.ones_like(gaps)
    rivals = (gaps / slopes).topk(min(own, gaps.shape[1])).indices
    w, needed = problem.gaps(problem.x, rivals)[1], -gaps.gather(1, rivals)
    slopes = slopes.scatter(1, rivals, slopes_of(problem, w))

    # Within the range, a boundary can be further than its slope says, or out of reach.
    pairs = zip(w.unbind(1), needed.unbind(1), strict=True)
    nearest = torch.stack([linear_distance(problem, *pair) for pair in pairs], 1).argmin(1)
    chosen = problem.all_rows(), nearest
    gradient, gain = w[chosen], needed[chosen].nan_to_num(1, 1)
    weights = slopes[chosen[0], rivals[chosen]][:, None] / slopes
    weighed = replace(problem, goal=Weighed(problem.goal, weights), first_gradient=-gradient)
    ray = Ray.up(gradient, problem.threat)
    straight, found = find_crossing(weighed, ray, gain, 1.001 * gain, tolerance=TOLERANCE)
    points = tight(weighed, **options)
    distance = problem.threat.distance(points).where(problem.confirms(points), math.inf)
    return straight.where((found & (problem.threat.distance(straight) < distance))[:, None], points)


def slopes_of(problem: Problem, w: Tensor) -> Tensor:
    """A boundary without a gradient counts as far away."""
    slopes = torch.linalg.vector_norm(w, DUAL_ORDER[problem.threat.norm.name], dim=2)
    return slopes.maximum(1e-6 * slopes.amax(1, True)).clamp(min=TINY**0.5)


def shared_slopes(problem: Problem, gaps: Tensor) -> Tensor:
    """From the first row, for the boundaries that are nearest to any. The rest get the median."""
    fewest, most = SHARED_RANGE
    count = min(max(SHARED_A_ROW * len(problem), fewest), most, gaps.shape[1])
    places = (gaps / gaps.amax(1, True)).amin(0).argsort(stable=True)[None, :count]
    first = problem[problem.all_rows()[:1]]
    parts = [slopes_of(first, first.gaps(first.x, part)[1]) for part in places.split(AT_ONCE, 1)]
    measured = torch.cat(parts, 1)[0]
    usual = measured.median()
    measured = measured.where(measured > 1e-4 * measured.max(), usual)
    return usual.repeat(gaps.shape[1]).scatter(0, places[0], measured).expand_as(gaps)


def linear_distance(problem: Problem, w: Tensor, gain: Tensor) -> Tensor:
    ray = Ray.up(w, problem.threat)
    t, gained = ray.reach(gain.nan_to_num(1, 1))
    return ray.length(t).where(gained >= gain, math.inf)
