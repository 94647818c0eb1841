"""`survive`: runs a method through some processing, and judges its examples on fresh draws."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from yoao.attacks import lasting
from yoao.attacks.custom import run_custom
from yoao.attacks.method import Method
from yoao.attacks.once import MARGIN_GRADIENT
from yoao.attacks.treated import survival_of, treating
from yoao.core.errors import InputError
from yoao.core.feed import Feed
from yoao.core.goals import Output
from yoao.core.norms import dot, unit
from yoao.core.problem import Problem
from yoao.core.ray import Ray
from yoao.core.result import Result
from yoao.core.rows import where
from yoao.core.verify import Survival, verify
from yoao.data.processing import Processing
from yoao.tasks.segmentation.goal import PixelGoal

OWN_FORMS: dict[str, Any] = {"once": lasting.once, "tight": lasting.tight, "anneal": lasting.spend}
AVERAGED = 4  # draws for each gradient of a published method, which has no memory of earlier ones
GRADIENTS = 12  # roughly, for an input
SIDEWAYS = 0.2  # the weight of a mean gradient beside a perturbation, which may have no room left
RETRIES, RETRY_GROWTH = 2, 1.25  # of a least change that misses the floor


def surviving(
    name: str, method: Method, options: dict[str, Any], queries: int | None = None
) -> tuple[Method, dict[str, Any]]:
    """The form that a method and its options take under `survive`."""
    if queries is not None:
        raise InputError("The draws of survive cannot keep to a cap; leave it or queries out.")
    if method.needs != "gradients" or method.transfers:
        raise InputError(
            f"{name} is for a model that is only queried, and survive needs gradients; choose a "
            "method such as once, with a differentiable `substitute` if the model has no gradient."
        )
    if is_custom(method):
        return method, options
    if name in OWN_FORMS:
        own = {"run": OWN_FORMS[name], "first_gradient": MARGIN_GRADIENT}
        return replace(method, **own, gradients=GRADIENTS), options
    # The first draw that is fooled says little of the others.
    options = {"early_stop": False} | options if "early_stop" in method.options else options
    return replace(method, gradients=AVERAGED * method.gradients), options


def attack_surviving(
    chunk: Problem, attacked: Tensor, processing: Processing, method: Method,
    options: dict[str, Any],
) -> tuple[Result, Output]:  # fmt: skip
    check(chunk, processing)
    points, shares = lasting_examples(chunk[attacked], processing, method, options)
    return verify(chunk, attacked, points, survival=Survival(shares, processing.floor))


def lasting_examples(
    problem: Problem, processing: Processing, method: Method, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The method's points within the threat, and their survival."""
    if not len(problem):
        return problem.x, problem.x.sum(1)
    candidates = search(problem, processing, method, options)
    points = problem.threat.project(candidates).where(candidates.isfinite(), torch.nan)
    shares = measured(problem, points, processing)
    for _ in range(RETRIES * (problem.threat.eps is None and not is_custom(method))):
        # The search's own draws were lucky. A longer change is judged on fresh ones again.
        if len(rows := where(shares < processing.floor)):
            live = problem[rows]
            direction = direction_of(treating(live, processing), points[rows])
            length = RETRY_GROWTH * dot(direction, points[rows] - live.x)
            points[rows] = lasting.point_on(Ray.up(direction, live.threat), length)
            shares[rows] = measured(live, points[rows], processing)
    return points, shares


def search(
    problem: Problem, processing: Processing, method: Method, options: dict[str, Any]
) -> Tensor:
    if is_custom(method):  # It is given the model itself, and only judged here.
        return method.run(problem, **options)
    if method.run in OWN_FORMS.values():
        return method.run(treating(problem, processing), **options)
    problem = treating(problem, processing, AVERAGED)
    if first := method.first_gradient:
        gradient = problem.gradient(problem.x, first.loss, smoothing=first.smoothing)[1]
        problem = replace(problem, first_gradient=gradient)
    if method.norms[problem.threat.norm.name] is not None:
        return method.run(problem, **options)
    # A minimum-norm method stops at the boundary, so its example only gives the direction.
    problem = problem.within(replace(problem.threat, eps=None))
    points = problem.threat.project(method.run(problem, **options).nan_to_num())
    direction = direction_of(problem, points)
    length = dot(direction, points - problem.x)
    return lasting.lengthened(problem, Ray.up(direction, problem.threat), length)


def direction_of(problem: Problem, points: Tensor) -> Tensor:
    """Onwards from the inputs through the points, as a unit vector."""
    gradient = problem.threat.masked(lasting.margin_and_gradient(problem, points)[1])
    return unit(unit(points - problem.x)[0] - SIDEWAYS * unit(gradient)[0])[0]


def measured(problem: Problem, points: Tensor, processing: Processing) -> Tensor:
    shares = torch.full_like(points[:, 0], torch.nan)
    if len(rows := where(points.sum(1).isfinite())):
        shares[rows] = survival_of(problem[rows], points[rows], processing)
    return shares


def check(chunk: Problem, processing: Processing) -> None:
    processing.check(chunk.oracle.shape, chunk.threat.bounds)
    if isinstance(getattr(chunk.oracle.network.resize, "__self__", None), Feed):
        raise InputError(
            "survive does not take features with ranges of their own, or whole numbers; give one "
            "range as bounds, or put the processing into the model."
        )
    if processing.warps and isinstance(chunk.goal, PixelGoal):
        raise InputError(
            "A crop, a turn or a change of perspective moves the pixels away from their labels, "
            "which would pass for an attack; for segmentation, leave them out of survive."
        )


def is_custom(method: Method) -> bool:
    return getattr(method.run, "func", None) is run_custom
