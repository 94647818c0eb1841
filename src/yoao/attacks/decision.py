"""`decision`: the nearest example, from labels alone.

It believes that the boundary is a plane, and asks about points near the plane's nearest one, each
moved aside in one random direction. Either answer says which way the plane tilts along that
direction, so every query turns the plane a little. The update is assumed-density filtering of a
probit model (Opper 1998). Probes are about half as long as the perturbation, so they survive the
rounding to 8 bits, and directions.py learns which kinds of direction tell the most.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.attacks.boundary import Search, rounded_at_random
from yoao.attacks.directions import Directions, Responses, random_signs
from yoao.attacks.method import Method, free
from yoao.core.goals import Output
from yoao.core.ledger import queries_left
from yoao.core.norms import TINY, Linf, dot, unit
from yoao.core.problem import Problem
from yoao.core.rows import Rows, where

# Shares of the lead at x are the unit of these. They were chosen on CIFAR-10 networks.
SWAY = 0.05  # by which a probe is meant to move the margin
UNEXPLAINED = 0.02  # in each answer, from rounding and from the boundary's bends
FIRST_DOUBT, DRIFT, MOST_DOUBT = (
    0.05,
    0.005,
    0.3,
)  # of the plane's distance: at first, a query, ever

SHORTEST_PROBE, LONGEST_PROBE = 0.35, 4.0  # in lengths of the perturbation
# Slopes, against the plane's own: a first guess after a start from noise or from a substitute,
# and the steepest that is believed.
FIRST_SLOPE, FIRST_GUIDED_SLOPE, STEEPEST = 0.3, 0.06, 0.6
# A probe lies so many deviations off the plane, at first and after a quarter of the search. On the
# plane it would say most of the tilt, but nothing of how steep its kind of direction is.
OFFSETS = 0.7, 0.4
# The share of each turn that is taken. A boundary is no plane, least of all a network's on photos.
TRUST, TRUST_ON_PHOTOS = 0.8, 0.6
# Surprises that lean one way, by over the second, mean that the plane is lost, not that it tilts.
BIAS_RATE, BIAS_LIMIT, LOST_DOUBT = 0.12, 0.3, 0.1
SOFT_SIGN = 2.0  # In Linf, entries of the normal under so many times its mean move only in part.

# The plane's nearest point is itself looked for, at growing intervals and at the end.
FIRST_HARVEST, HARVEST_SPACING, HARVEST_QUERIES, LAST_QUERIES = 24, 1.6, 4, 7
# On photos that is along the mean normal of the last 1/RECENCY of the search, where bends cancel.
RECENCY, FOCUS = 8, 0.25  # the second, a power of the normal's energy around each pixel
# So many queries settle a plane. Any more go to fresh starts, which may find a nearer boundary.
FEWEST_A_START, QUERIES_AN_ENTRY = 100, 7


@dataclass
class Plane(Rows):
    """A belief about the boundary: x + δ reaches the goal where ⟨normal, δ⟩ > 1."""

    normal: Tensor
    variance: Tensor  # of a factor on the normal
    bias: Tensor  # a running mean of the surprises
    gain: Tensor  # ⟨normal, δ⟩ where the way straight up the normal last crossed
    output: Output  # of the last probe that reached the goal


def decision(problem: Problem) -> Tensor:
    """Runs until the queries are spent, or with a budget until an example lies within it."""
    search, directions = Search(problem), Directions(problem)
    settled = FEWEST_A_START + QUERIES_AN_ENTRY * problem.x.shape[1]
    rows, again = problem.all_rows(), False
    while len(rows := rows[search.open(rows)]):
        if len(started := search.start(rows, directions, again)):
            left = int(queries_left(problem[started]).max())
            guided = bool(directions.substitutes) and not again
            descend(search, directions, started, left // max(left // settled, 1), guided)
        again = True
    return search.best.points


def descend(
    search: Search, directions: Directions, started: Tensor, queries: int, guided: bool
) -> None:
    problem, rows, harvest = search.problem, started, FIRST_HARVEST
    way, length = unit(search.latest.points - problem.x)
    zero, normal = torch.zeros_like(length), way / length[:, None]
    gain = search.narrow(rows, normal[rows], 0.8 + zero[rows], 0.2, 2 if guided else 5)
    normal[rows] /= gain[:, None]
    plane = Plane(normal, zero + FIRST_DOUBT**2, zero, zero + 1, search.latest.output.clone())
    slopes = (FIRST_GUIDED_SLOPE if guided else FIRST_SLOPE) * unit(normal)[1]
    responses = Responses(directions, slopes, problem.x.shape[1])
    mean = normal.clone()

    def harvested(rows: Tensor, step: float, queries: int) -> Tensor:
        way = plane.normal[rows]
        if directions.is_photo:
            way = focused(mean[rows], problem.oracle.shape)
        way *= (dot(way, plane.normal[rows]) / dot(way, way).clamp(min=TINY))[:, None]
        return search.narrow(rows, way, plane.gain[rows], step, queries)

    for asked in range(queries):
        rows = rows[search.open(rows)]
        left = queries_left(problem[rows])
        if not len(rows := rows[left > LAST_QUERIES]):
            break
        if asked == harvest and left.max() > 3 * LAST_QUERIES:
            plane.gain[rows] = harvested(rows, 0.1, HARVEST_QUERIES)
            harvest = math.ceil(HARVEST_SPACING * harvest)
            if not search.is_repeatable(rows):
                return
        else:
            offset = OFFSETS[0] + (OFFSETS[1] - OFFSETS[0]) * min(4 * asked / queries, 1)
            plane[rows] = probe(search, directions, responses, rows, plane[rows], offset)
            mean[rows] = mean[rows].lerp(plane.normal[rows], min(RECENCY / (asked + 1), 1))
    harvested(started, 0.06, LAST_QUERIES)


def focused(normal: Tensor, shape: torch.Size) -> Tensor:
    """In a photo, the normal is more likely to be right where it has grown large."""
    images = unit(normal)[0].view(-1, *shape)
    energy = F.avg_pool2d(images.square().sum(1, True), 5, 1, 2, count_include_pad=False)
    return (images * (energy / energy.amax((2, 3), True).clamp(min=TINY)) ** FOCUS).flatten(1)


def probe(
    search: Search, directions: Directions, responses: Responses, rows: Tensor, plane: Plane,
    offset: float,
) -> Plane:  # fmt: skip
    """Asks about one point of each row, and gives the plane that follows from the answer."""
    problem, normal = search.problem[rows], plane.normal
    threat, x, delta = problem.threat, problem.x, nearest_on(plane, problem)
    kinds, slope = responses.choose(rows)
    z, distance = directions.across(problem, kinds, normal, delta, plane.output), unit(delta)[1]
    slope = slope.minimum(STEEPEST / distance).clamp(min=TINY)
    length = (SWAY / slope).clamp(SHORTEST_PROBE * distance, LONGEST_PROBE * distance)
    aside, doubt = x + length[:, None] * z, plane.variance + UNEXPLAINED**2
    t = wanted = 1 + offset * random_signs(slope) * ((slope * length) ** 2 + doubt).sqrt()
    for _ in range(2 if threat.bounds else 0):  # The range may cut the way short.
        got = dot(normal, (aside + t[:, None] * delta).clamp_(*threat.range).sub_(x))
        t = t * (wanted / got.clamp(min=TINY)).clamp(0.5, 3)
    points = rounded_at_random(threat, aside + t[:, None] * delta)
    reached, output = search.ask(rows, points)
    plane.output[where(reached)] = output[where(reached)]

    # The answer is the sign of ⟨normal, δ⟩ − 1 plus two unknown terms, each taken to be normal:
    # the error of the plane's distance, and its tilt times the move along z.
    moved = dot(points - threat.continuous.project(x + t[:, None] * delta), z)
    sway, answer = (slope * moved) ** 2, 2 * reached.to(x) - 1
    deviation = (sway + doubt).sqrt()
    expected = (answer * (dot(normal, points - x) - 1) / deviation).clamp(-3, 3)
    surprise = inverse_mills(expected)
    bias = plane.bias.lerp(answer * surprise, BIAS_RATE)
    lost = ((bias / BIAS_LIMIT) ** 2 - 1).clamp(0, 3)

    leverage = expected * sway / deviation**2 / (1 + 3 * lost)
    information = surprise * inverse_mills(-expected) * leverage**2
    responses.learn(rows, kinds, -surprise * leverage, information)
    step = answer * surprise / deviation
    tilt, trust = step * slope**2 * moved, TRUST_ON_PHOTOS if directions.is_photo else TRUST
    normal = (
        normal * (step * plane.variance).exp()[:, None] + (trust * tilt / (1 + lost))[:, None] * z
    )
    settled = plane.variance / deviation**2 * surprise * (surprise + expected)
    added = DRIFT**2 + (tilt / unit(normal)[1]) ** 4 + LOST_DOUBT * lost * deviation**2
    variance = (plane.variance * (1 - settled) + added).clamp(max=MOST_DOUBT**2)
    # A plane that no answer confirms must not drift off to where numbers overflow.
    normal = normal.where(unit(normal)[1].log().abs()[:, None] < 30, plane.normal)
    return Plane(normal, variance, bias, plane.gain, plane.output)


def nearest_on(plane: Plane, problem: Problem) -> Tensor:
    """The perturbation of least norm on the plane, the range aside."""
    way = plane.normal
    if isinstance(problem.threat.norm, Linf):
        way = (way / (SOFT_SIGN * way.abs().mean(1, True)).clamp(min=TINY)).clamp_(-1, 1)
    return way / dot(way, plane.normal).clamp(min=TINY)[:, None]


def inverse_mills(h: Tensor) -> Tensor:
    """φ(h)/Φ(h): the mean of a standard normal draw, given that it is over −h."""
    return (-h * h / 2 - torch.special.log_ndtr(h)).exp() / math.sqrt(2 * math.pi)


METHODS = {"decision": Method(decision, free("l2", "linf"), 0, needs="labels", queries=1000)}
