"""What the universal job does otherwise for a patch, and for a detector."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.core.samples import working_dtype
from yoao.data.pictures import as_shares, open_picture
from yoao.runs.job import Job
from yoao.tasks.detection.task import DetectionTask
from yoao.training.universal import UniversalConfig


def for_job(
    job: Job, config: UniversalConfig, goal: str | None, classes: Any, threshold: float | None
) -> UniversalConfig:
    """With a detector's task, once the model is known to be one."""
    if goal not in (None, "vanish"):
        raise InputError(f"A detector's patch has one goal, vanish, and not {goal!r}.")
    if not job.config.detects:
        if classes is not None or threshold is not None:
            raise InputError(
                "classes and threshold are for a detector; leave them out, or if this model is "
                "your own adapter of one, give the goal vanish."
            )
        return config
    if not config.patch or config.settings.targets is not None:
        raise InputError(
            "For a detector, universal fits a patch that makes objects vanish; give patch, such as "
            "0.2, and leave out eps and targets."
        )
    threshold = DetectionTask.threshold if threshold is None else threshold
    task = DetectionTask.resolve("vanish", threshold, classes, None, None, job.names, len(job.data))
    return replace(config, settings=replace(config.settings, task=task))


def locator(job: Job, config: UniversalConfig) -> Callable[[Any], list[Tensor]] | None:
    """For a detector: from images to the boxes of the objects that the patch is for."""
    task, model, normalize = config.settings.task, job.model, config.settings.normalize
    if not isinstance(task, DetectionTask):
        return None

    def boxes_in(image: Tensor) -> Tensor:
        detector = task.network(model, normalize, image.device)
        with detector.borrowed(seed=0):
            found = detector(image[None].to(detector.device, working_dtype(image))).images[0].found
        return task.goal_in(found, 0).chosen.boxes

    return lambda images: [boxes_in(image) for image in images]


def read_patch(path: Path, bounds: tuple[float, float] | None) -> Tensor:
    try:
        shares = as_shares(open_picture(path.expanduser()))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is not a patch ({brief(error)}); name a run's perturbation.png."
        ) from error
    low, high = bounds or (0, 1)
    return low + (high - low) * shares


def checked_patch(patch: Tensor, bounds: tuple[float, float] | None) -> Tensor:
    low, high = bounds or (-torch.inf, torch.inf)
    shaped = patch.ndim == 3 and len(patch) in (1, 3) and patch.numel()
    if not (shaped and patch.is_floating_point() and low <= patch.min() <= patch.max() <= high):
        raise InputError(
            f"A patch is an image, (channels, height, width), within bounds={bounds}, and this is "
            f"{patch.dtype} of shape {tuple(patch.shape)}; if it is to be added, leave patch out."
        )
    return patch.float()
