"""From a chunk of samples and the settings to a Problem: the checks and the clean pass."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.config import AttackConfig
from yoao.core.errors import InputError
from yoao.core.goals import Goal, Output
from yoao.core.network import VOTES
from yoao.core.oracle import Oracle, Passes
from yoao.core.problem import Cache, FirstGradient, Problem, Verdicts, cached
from yoao.core.rows import where
from yoao.core.samples import Samples, as_tensor, row_digests
from yoao.core.task import Request, Task
from yoao.core.threat import GRID_TOLERANCE, Threat
from yoao.tasks.classification.task import Classification

# A search sees a noisy mean, and has to end so many deviations past the boundary to win the vote.
NOISE_ALLOWANCE = 1.5
# Above the budgets that papers give for a range of 0 to 1, and under any that they give in levels.
LEAST_GREY_LEVELS = {"linf": 0.5, "l2": 5, "l1": 100}


def make_threat(x: Tensor, mask: Tensor | None, settings: AttackConfig) -> Threat:
    bounds = settings.bounds and (float(settings.bounds[0]), float(settings.bounds[1]))
    threat = Threat(x, settings.norm, settings.eps, bounds, None, mask)
    if bounds is None:
        return threat
    finite = check_range(threat)
    if settings.levels is None:
        return threat
    levels = settings.stored_levels if settings.levels == "auto" else settings.levels
    grid = replace(threat, levels=levels)
    error = float(grid.snap(finite).sub_(finite).abs_().max())
    on_grid = error <= GRID_TOLERANCE * grid.level
    if settings.levels == "auto" and not on_grid:
        return threat
    if mask is not None and not on_grid:
        raise InputError(
            "The inputs are off the grid, so the masked entries cannot both stay and lie on it; "
            "round the inputs first, or set levels=None."
        )
    if settings.eps and settings.norm.name != "l0" and settings.eps < grid.level * (1 - 1e-6):
        raise InputError(
            f"A {settings.norm.name} budget of {settings.eps:.4g} is under one grey level "
            f"({grid.level:.4g}), so no saved image can differ; raise eps, or set levels=None."
        )
    return replace(grid, nearly_on_grid=on_grid and error > 0)


def rows_on_grid(threat: Threat, settings: AttackConfig) -> tuple[Threat | None, Tensor]:
    """Where levels="auto" has met inputs off the grid: the threat for any others, and which."""
    on_grid = torch.zeros_like(threat.x[:, 0], dtype=torch.bool)
    if settings.levels != "auto" or threat.levels or not threat.bounds:
        return None, on_grid
    grid = replace(threat, levels=settings.stored_levels, nearly_on_grid=True)
    if threat.eps is None or threat.eps >= grid.level * (1 - 1e-6):
        on_grid = grid.snap(threat.x).sub_(threat.x).abs_().amax(1) <= GRID_TOLERANCE * grid.level
    return grid if on_grid.any() else None, on_grid


def units_warning(threat: Threat) -> str | None:
    """Where the range is 0 to 255, but the inputs or the budget are meant for 0 to 1."""
    if not threat.bounds or threat.span not in (255, 256):
        return None
    values = threat.x.nan_to_num(0)
    if values.min() >= 0 and 0 < values.max() <= 1:
        return (
            f"The inputs lie between 0 and 1, but the bounds are {threat.bounds}; "
            "leave the bounds out, or multiply the inputs by 255."
        )
    if threat.eps and threat.eps < LEAST_GREY_LEVELS.get(threat.norm.name, 0):
        return (
            f"With the bounds {threat.bounds}, a budget counts grey levels, and {threat.eps:.4g} "
            f"is next to nothing; if it is a share of the range, write {255 * threat.eps:.4g}."
        )
    return None


def check_images(method: str, shape: torch.Size) -> None:
    """For the methods that work on pixels and windows."""
    if len(shape) != 3:
        raise InputError(
            f"{method} needs images, but an input has shape {tuple(shape)}; "
            "pass (channels, height, width), or choose a method such as once or pgd."
        )
    if shape[2] in (1, 3, 4) and shape[0] > 4:
        raise InputError(
            f"{method} needs images with the channels first, but an input has shape "
            f"{tuple(shape)}; pass images.permute(0, 3, 1, 2), and permute them back in the model."
        )


def check_range(threat: Threat) -> Tensor:
    """Returns the inputs with any values that are not finite replaced; their rows are invalid."""
    x, bounds = threat.x, threat.bounds
    if bounds is None:
        return x
    finite = x if x.sum().isfinite() else x.nan_to_num(*[bounds[0]] * 3)
    low, high = (float(value) for value in finite.aminmax())
    if low < bounds[0] - 1e-6 * threat.span or high > bounds[1] + 1e-6 * threat.span:
        raise InputError(
            f"The inputs span {low:.4g} to {high:.4g}, outside bounds={bounds}; "
            "if they are normalised, pass plain pixels and declare normalize=(mean, std), "
            "or else give their range as bounds, or each feature's as bounds=(lows, highs)."
        )
    return finite


def chunk_mask(mask: Any, shape: torch.Size, places: slice, count: int | None) -> Tensor | None:
    """`places` says where this chunk's rows stand among all `count` inputs."""
    if mask is None:
        return None
    whole = as_tensor(mask, "mask's entries")
    if not ((whole == 0) | (whole == 1)).all():
        raise InputError("The mask must hold only True and False, or 1 and 0.")
    part = (
        whole[places]
        if whole.ndim > len(shape) and 1 < len(whole) == (count or len(whole))
        else whole
    )
    try:
        return part.bool().expand(places.stop - places.start, *shape).flatten(1)
    except RuntimeError as error:
        raise InputError(
            f"A mask of shape {tuple(whole.shape)} does not fit inputs of shape {tuple(shape)}; "
            "give one that broadcasts to an input, or one for each input."
        ) from error


def task_of(settings: AttackConfig) -> Task:
    return settings.task or Classification(assumed=True)


def all_targets(settings: AttackConfig) -> Tensor | None:
    """A row for each input, or one for all."""
    if settings.targets is None:
        return None
    return task_of(settings).checked(as_tensor(settings.targets, "targets"), "targets")


def request_for(
    samples: Samples, settings: AttackConfig, count: int | None, device: torch.device
) -> Request:
    truth = None if samples.labels is None else task_of(settings).read_truth(samples.labels)
    labels, targets = (
        None if values is None else on_device(values, device)
        for values in (truth, chunk_targets(settings, samples.places, count))
    )
    places = torch.arange(samples.start, samples.places.stop, device=device)
    return Request(places, labels, targets, settings.confidence)


def on_device(values: Tensor, device: torch.device) -> Tensor:
    single = device.type == "mps" and values.dtype == torch.float64
    return values.to(device, torch.float32 if single else values.dtype, copy=True)


def chunk_targets(settings: AttackConfig, places: slice, count: int | None) -> Tensor | None:
    if (targets := all_targets(settings)) is None:
        return None
    if len(targets) == 1:
        return targets.expand(places.stop - places.start, *targets.shape[1:])
    if len(targets) < places.stop or len(targets) != (count or len(targets)):
        raise InputError(
            f"There are {len(targets)} targets for {count or 'more'} inputs; "
            "give one for all, or one for each input."
        )
    return targets[places]


def build_problem(
    oracle: Oracle, threat: Threat, task: Task, request: Request,
    first: FirstGradient | None = None, cache: Cache | None = None,
) -> Problem:  # fmt: skip
    """Runs the clean pass, which also takes the method's `first` gradient where it has one."""
    x, rows = threat.x, torch.arange(len(threat.x), device=threat.x.device)
    request, finite = replace(request, network=oracle.network), x.sum(1).isfinite()
    x = x if finite.all() else x.nan_to_num(0, 0, 0)

    def with_gradient(first: FirstGradient, rows: Tensor) -> Passes:
        def loss(output: Output, part: slice) -> Tensor:
            return first.loss(task.goal(output.detach(), request[rows[part]]), output)

        clean, gradient = oracle.differentiate(x[rows], rows, loss, first.smoothing)
        if not (doubt := oracle.source.doubt):
            return clean, gradient
        if not task.classifies:  # Its figures, and any truth that it takes from it, must be exact.
            return oracle.outputs(x[rows], rows), gradient
        # The tuned view is believed only where it is clearly right; the rest go to the model.
        guess = task.goal(clean, request[rows])
        if len(unsure := where(~(lead(guess, clean) > 2 * doubt * guess.scale(clean)))):
            clean[unsure] = oracle.outputs(x[rows[unsure]], rows[unsure])
        if request.labels is None and len(changed := where(lead(guess, clean) <= 0)):
            goal, again = task.goal(clean[changed], request[rows[changed]]), rows[changed]
            gradient[changed] = oracle.differentiate(
                x[again], again, lambda z, part: first.loss(goal[part], z), first.smoothing
            )[1]
        return clean, gradient

    unset, gradient = torch.full_like(rows, -1), None
    if first:
        question = f"{first.name} {first.smoothing} {request.confidence}"
        asked = [
            unset if values is None else values for values in (request.labels, request.targets)
        ]
        if not task.classifies:
            asked = [row_digests([values]) if cache else unset for values in asked]
        key = torch.stack(asked, 1)
        clean, gradient = cached(cache, question, x, key, partial(with_gradient, first))
    else:
        clean, _ = cached(cache, "clean", x, unset, lambda r: (oracle.outputs(x[r], r), x[r, :0]))
    noise: Tensor | float = 0.0
    if oracle.network.randomised:
        draws = oracle.draws(x, rows, VOTES)
        clean = torch.stack(draws).mean(0) if isinstance(clean, Tensor) else clean
        goal = task.goal(clean, request)
        noise = NOISE_ALLOWANCE * torch.stack([lead(goal, z) for z in draws]).std(0)
    clean[where(~finite)] = torch.nan
    goal = replace(task.goal(clean, request), guard=oracle.network.guard(clean) + noise)
    return Problem(oracle, goal, threat, clean, gradient, rows, Verdicts.none(x, clean), cache)


def lead(goal: Goal, output: Output) -> Tensor:
    """How far the output is from the nearest boundary, whatever the target."""
    return -goal.gaps(output).amax(1)
