"""`score`: an example within a budget, from the model's scores.

Like `decision`, it holds a linear model of the margin, and corrects it by every answer. Each query
is the best allowed point for that model after a random turn, so each may itself be the example.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from yoao.attacks.directions import Directions, Responses
from yoao.attacks.guidance import guided_steps, size_of_budget
from yoao.attacks.margin_pgd import full_step
from yoao.attacks.method import LINF, Method
from yoao.attacks.queries import Queries
from yoao.core.goals import Output
from yoao.core.ledger import can_ask
from yoao.core.norms import TINY, Linf, dot, unit
from yoao.core.problem import Problem
from yoao.core.rows import Rows

GUIDED_QUERIES = 4  # on the substitutes' word alone. Later ones gain little.
# The tangent of the turn: so many times the expected slope over the normal's, within limits.
TURN, LEAST_TURN, MOST_TURN = 5.0, 0.45, 1.5
FIRST_SLOPE, FIRST_GUIDED_SLOPE = 1.0, 0.06  # against the model's own
# Variances, as shares of that which a turn causes: of the level's drift, and of the model's bends.
DRIFT, UNEXPLAINED = 0.1, 0.3
STRAIGHT = 8  # Every so many queries, there is no turn.
OUTLIER = 3  # deviations. Rounded probabilities make the margin jump.


@dataclass
class Slope(Rows):
    """A belief about the margin at x + δ: it is level − ⟨normal, δ⟩."""

    normal: Tensor
    level: Tensor
    variance: Tensor  # of the level
    output: Output  # the last answer


def score(problem: Problem) -> Tensor:
    """Runs until the goal is reached or the queries are spent. A failure keeps its best point."""
    return scored(problem).best.points


def scored(problem: Problem) -> Queries:
    queries, directions = Queries(problem), Directions(problem)
    queries.rows = can_ask(problem)
    queries.problem = problem[queries.rows]
    if not len(queries.rows):
        return queries
    slope = first_slope(queries, directions)
    guess = FIRST_GUIDED_SLOPE if directions.substitutes else FIRST_SLOPE
    slopes = torch.ones_like(problem.x[:, 0]).index_copy(0, queries.rows, unit(slope.normal)[1])
    responses, asked = Responses(directions, guess * slopes, problem.x.shape[1]), 0
    while len(queries.rows):
        slope = probe(queries, directions, responses, slope, (asked := asked + 1) % STRAIGHT > 0)
    return queries


def first_slope(queries: Queries, directions: Directions) -> Slope:
    """From attacks on the substitutes, or else from one noise. It is of the rows still open."""
    live, output = queries.problem, queries.problem.clean
    delta, way = torch.zeros_like(live.x), torch.zeros_like(live.x)
    for asked in range(GUIDED_QUERIES if directions.substitutes else 1):
        if directions.substitutes:
            rivals = output if asked else None
            delta, way = guided_steps(live, delta, way, size_of_budget(live), rivals)
        else:
            delta = full_step(live, -(way := directions.noise(live))) - live.x
        live.count_step()
        left, points, output = queries.ask(live.x + delta)
        live, delta, way = queries.problem, points - queries.problem.x, way[left]
        if not len(left):
            return Slope(way, way[:, 0], way[:, 0], output)
    # The signs of a Linf perturbation do not say which entries matter most.
    way = unit(delta)[0] + isinstance(live.threat.norm, Linf) * unit(way)[0]
    lead = live.goal.margin(live.clean)
    gain = (lead - live.goal.margin(output)).nan_to_num(0, 0, 0)
    gain = gain.where(gain.abs() > 1e-3 * lead, 1e-3 * lead)
    normal = way * (gain / dot(way, delta).clamp(min=TINY))[:, None]
    return Slope(normal, lead, (gain / 10) ** 2, output)


def probe(
    queries: Queries, directions: Directions, responses: Responses, slope: Slope, turns: bool
) -> Slope:
    """Asks about one point of each open row, and gives the belief for those still open."""
    live, rows = queries.problem, queries.rows
    axis, steepness = unit(slope.normal)
    kinds, expected = responses.choose(rows)
    delta = queries.best.points[rows] - live.x
    z = directions.across(live, kinds, axis, delta, slope.output)
    turn = turns * (TURN * expected / steepness).clamp(LEAST_TURN, MOST_TURN)
    live.count_step()
    left, points, output = queries.ask(full_step(live, -axis - turn[:, None] * z))
    if not len(left):
        return slope[left]
    live, rows, slope = queries.problem, queries.rows, slope[left]
    z, kinds, expected, delta = z[left], kinds[left], expected[left], points - live.x

    # A Kalman step shares the error between the level and the slope along z.
    moved = turns * dot(delta, z)
    usual = (LEAST_TURN * expected * unit(delta)[1]) ** 2
    sway = (expected * moved) ** 2
    total = (sway + slope.variance + UNEXPLAINED * sway.maximum(usual)).clamp(min=TINY)
    error = (slope.level - dot(slope.normal, delta) - live.goal.margin(output)).nan_to_num(0, 0, 0)
    excess = (error**2 / total).clamp(max=OUTLIER**2)
    responses.learn(rows, kinds, (excess - 1) * sway / total, 2 * (sway / total) ** 2)
    tilt = error.sign() * (excess / total).sqrt() * expected**2 * moved
    share = slope.variance / total
    variance = slope.variance * (1 - share) + DRIFT * sway.maximum(usual)
    return Slope(slope.normal + tilt[:, None] * z, slope.level - share * error, variance, output)


METHODS = {"score": Method(score, LINF | {"l2": 0.5}, 0, needs="scores", queries=1000)}
