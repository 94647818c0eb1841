"""The least norm, for goals that are too far from linear for `tight`'s planes.

A search within a ball, whose radius falls while the goal is reached and rises while it is not, as
in DDN (Rony et al. 2019). The perturbation is scaled with the ball, and the steps are Adam's.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yoao.core.adam import Moments
from yoao.core.best import Best
from yoao.core.norms import L0, TINY
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.rows import Rows, where
from yoao.core.threat import Threat

USUAL_STEPS = 100
# These were tuned as the goals' own constants were. A pair is for the first step and the last.
STEP_SIZES = {
    "linf": (0.5, 0.03),
    "l2": (0.35, 0.025),
    "l1": (0.5, 0.05),
    "l0": (1.0, 0.1),
}  # radii
WARMTHS = 0.1, 0.012  # of the margin, as shares of the goal's scale
# Changes of the radius's logarithm. It falls by the rate after a success, and by more the further
# that was past the boundary. After a failure it rises by half the rate.
RATES, GAIN, MOST_FALL = (0.03, 0.008), 0.3, 0.2
GROWTH, MOST_GROWTH = 0.03, 0.15  # until the first success; it is the faster the longer that takes
SHORTER, LONGER = 0.7, 1.05  # factors on the stride
LEAST_STRIDE = 0.7  # Steps stay at least this share of what they would be in the first ball.
SLACK = 2.0  # the most that the radius may be over the distance
LATE = 0.7  # the progress from which the model is asked where the tuned view is unsure
SMOOTHING = 0.5  # at first


@dataclass
class Search(Rows):
    rows: Tensor
    u: Tensor
    radius: Tensor
    seen: Tensor  # whether the goal has been reached
    margin: Tensor  # at the last step
    stride: Tensor  # a factor on the step size
    first: Tensor  # radius


def shrinking(problem: Problem, *, steps: int | None = None) -> Tensor:
    """It has the options of `tight`, whose place it takes. A failure keeps its last point."""
    steps, best, moments = steps or USUAL_STEPS, Best.none(problem.x), Moments.zero(problem.x)
    norm, whole = problem.threat.norm, problem.threat.has_whole_distances
    grain = 1.0 if isinstance(norm, L0) else problem.threat.level
    live, points = problem, problem.x.clone()
    far = best.score.clone()
    search = Search(problem.all_rows(), problem.x, far, far < 0, far, torch.ones_like(far), far)
    for number in range(steps):
        progress, scale = number / max(steps - 1, 1), live.goal.scale(live.clean)
        points[search.rows] = point = live.threat.project(search.u)
        live.count_step()
        # A row that has not yet found its way to the goal cools later.
        late = between(WARMTHS, max(2 * progress - 1, 0))
        temperature = scale * torch.where(search.seen, between(WARMTHS, progress), late)
        output, gradient = live.margin_gradient(point, temperature, SMOOTHING * (1 - progress))
        gradient = live.threat.masked(-gradient)
        margin, distance = live.goal.margin(output), live.threat.distance(point)
        sure, nearer = margin + live.doubt() < 0, distance < best.score[search.rows]
        if (whole or progress > LATE) and len(rows := where((margin < 0) & ~sure & nearer)):
            margin[rows] = live[rows].goal.margin(live[rows].judge(point[rows]))
            sure[rows] = margin[rows] < 0
        best.offer(search.rows, Best(point, distance.where(sure, torch.inf)))
        search.seen = search.seen | (margin < 0)
        # Steps that are too long also keep the goal off, and would grow with the ball for ever.
        stalled, search.margin = ~search.seen & (margin >= search.margin), margin
        search.stride = search.stride * torch.where(stalled, SHORTER, LONGER)

        if not number:
            search.first = first_radius(live.threat, margin, gradient).clamp(min=grain)
            search.radius = search.first
        else:  # A ball that the point does not fill need not be so large.
            search.radius = search.radius.minimum(SLACK * distance + grain).clamp(min=TINY)
        radius = search.radius * radius_change(margin / scale, search.seen, progress).exp()
        radius = radius.minimum(widest(live.threat)).clamp(min=grain)
        if whole:  # Only a whole level or entry less is any better.
            radius = radius.minimum(best.score[search.rows] - grain)
        search.stride = search.stride.maximum(LEAST_STRIDE * search.first / radius).clamp(max=1)
        length = between(STEP_SIZES[norm.name], progress) * search.stride
        move = moments.step(gradient, number, live.threat, search.u, radius[:, None])
        # Stretching a point that has never reached the goal would stretch its faults too.
        stretch = (radius / search.radius).where(search.seen & (not isinstance(norm, L0)), 1)
        u = live.x + stretch[:, None] * (search.u - live.x) + length[:, None] * move
        search.u, search.radius = within(live.threat, u, radius), radius
        if len(left := where(radius > grain / 2)) < len(radius):
            if not len(left):
                break
            live, search, moments = live[left], search[left], moments[left]
    return best.points.where(best.score.isfinite()[:, None], points)


def between(ends: tuple[float, float], progress: float) -> float:
    return ends[0] * (ends[1] / ends[0]) ** progress


def radius_change(margin: Tensor, seen: Tensor, progress: float) -> Tensor:
    rate, growth = between(RATES, progress), min(GROWTH + progress**3, MOST_GROWTH)
    fall = rate - (GAIN * margin).clamp(min=-MOST_FALL)
    return torch.where(margin < 0, -fall, torch.where(seen, rate / 2, growth))


def first_radius(threat: Threat, margin: Tensor, gradient: Tensor) -> Tensor:
    """Where the margin's linear model reaches 0."""
    ray = Ray.up(gradient, threat.continuous)
    return ray.length(ray.reach(margin.clamp(min=TINY), tolerance=0.05)[0]).clamp(min=TINY)


def widest(threat: Threat) -> Tensor:
    """The distance between opposite corners of the range."""
    span = threat.span if threat.bounds else torch.inf
    return threat.norm.size(torch.full_like(threat.x[:1], span))


def within(threat: Threat, points: Tensor, radii: Tensor) -> Tensor:
    """Near `points`, in each row's own ball, and off the grid."""
    free = threat.continuous
    if not isinstance(threat.norm, L0):
        return replace(free, eps=float(radii.max()), radii=radii).nearest(points)
    points = free.project(points)
    order = (points - threat.x).abs().argsort(descending=True)
    kept = torch.arange(order.shape[1], device=order.device) < radii.round()[:, None]
    return points.where(kept.scatter(1, order, kept), threat.x)
