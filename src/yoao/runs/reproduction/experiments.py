"""The paper's measurements, by the conventions of its authors' code.

A success is a changed prediction, so labels play no part. Norms are in the model's normalised
units, and the mean L2 counts a failure as 0.
"""

import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core import intervals
from yoao.core.errors import AttackWarning
from yoao.core.network import Model
from yoao.core.result import Result
from yoao.runs.api import attack
from yoao.tasks.classification.classifier import Classifier

# The authors' code runs these on normalised images, and never clips them.
UNCLIPPED = "deepfool", "yoao", "yoao-released"
ONE_STEP = (*UNCLIPPED, "once")
MAX_ITERS = 1, 2, 4, 8  # the points of Figures 6 and 7
# Every step of the table's, and every class's gradient, as in the paper.
OPTIONS: dict[str, dict[str, Any]] = {
    "pgd": {"early_stop": False},
    "deepfool": {"exhaustive": True},
}

# Table 1 as printed: success rate, L2, steps and seconds.
PRINTED = {
    "cifar10": {
        "pgd": (0.725, 41.25, 10, 0.005), "fgsm": (0.635, 41.26, 1, 0.003),
        "bim": (0.552, 17.49, 10, 0.004), "ffgsm": (0.721, 41.25, 1, 0.003),
        "apgd": (0.5819, 10.42, 10, 0.004), "sparsefool": (0.91, 54.18, 10, 1.962),
        "onepixel": (0.479, 2.58, 10, 0.076), "pixle": (0.529, 12.66, 10, 0.129),
        "pifgsmpp": (0.823, 0.05, 10, 0.003), "deepfool": (0.2315, 0.05, 1, 0.056),
        "yoao": (0.9381, 3.83, 1, 0.062),
    },
    "mnist": {
        "pgd": (0.035, 0.61, 10, 0.003), "fgsm": (0.035, 0.65, 1, 0.003),
        "bim": (0.041, 0.63, 10, 0.003), "ffgsm": (0.034, 0.64, 1, 0.003),
        "apgd": (0.041, 0.02, 10, 0.003), "onepixel": (0.017, 0.16, 10, 0.616),
        "pixle": (0.899, 6.04, 10, 0.723), "deepfool": (0.302, 1.53, 1, 0.04),
        "yoao": (0.665, 9.01, 1, 0.091),
    },
}  # fmt: skip


class OnNormalized(nn.Module):
    """A model of pixels as a model of normalised images."""

    def __init__(self, model: Model, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.model, self.mean, self.std = model, mean, std

    def forward(self, images: Tensor) -> Any:
        return self.model(images * self.std + self.mean)


@dataclass(frozen=True)
class Subject:
    """A model of pixels in [0, 1], its test images, and the units of its norms."""

    title: str
    model: Model
    images: Tensor
    labels: Tensor | None
    mean: Tensor
    std: Tensor
    seed: int

    def classes(self, images: Tensor) -> Tensor:
        classifier = Classifier(self.model, None, images.device)
        with classifier.borrowed(self.seed):
            return torch.cat([classifier(batch).argmax(1) for batch in images.split(64)])

    def accuracy(self, images: Tensor) -> float:
        assert self.labels is not None
        return float((self.classes(images) == self.labels).float().mean())

    def fool(
        self, method: str, steps: int | None, count: int | None = None
    ) -> tuple[Result, Tensor]:
        """The result, and its examples in pixel units."""
        options: dict[str, Any] = {"steps": steps, "seed": self.seed, "progress": False}
        options |= OPTIONS.get(method, {})
        model, images = self.model, self.images[:count]
        with warnings.catch_warnings(action="ignore", category=AttackWarning):
            if method not in UNCLIPPED:
                # `once` runs as it ships, on valid 8-bit images.
                options["levels"] = "auto" if method == "once" else None
                result = attack(model, images, method=method, **options)
                return result, result.adversarial
            model, images = (
                OnNormalized(model, self.mean, self.std),
                (images - self.mean) / self.std,
            )
            result = attack(model, images, method=method, bounds=None, **options)
        return result, result.adversarial * self.std + self.mean

    def measure(self, method: str, steps: int | None) -> dict[str, Any]:
        self.fool(method, 1, count=2)  # warms up
        start = time.perf_counter()
        result, examples = self.fool(method, steps)
        count, seconds = len(result), time.perf_counter() - start
        delta = (examples - self.images)[result.success]
        rate, low, high = intervals.of_share(len(delta), count)
        return {
            "success_rate": rate, "success_low": low, "success_high": high,
            "l2": float((delta / self.std).flatten(1).norm(dim=1).sum()) / count,
            "steps": float(result.steps.float().mean()),
            "seconds": seconds / count,
            "backwards": float(result.backwards.float().mean()),
            "pixel_l2_per_success": intervals.of_mean(delta.flatten(1).norm(dim=1).tolist())[0],
            "error_rate": 1 - self.accuracy(examples),
        }  # fmt: skip

    def clamp_alone(self) -> dict[str, float]:
        """What an attack does before its first step, if it clamps normalised images to [0, 1]."""
        normalized = (self.images - self.mean) / self.std
        clamped = normalized.clamp(0, 1)
        return {
            "l2": float((clamped - normalized).flatten(1).norm(dim=1).mean()),
            "error_rate": 1 - self.accuracy(clamped * self.std + self.mean),
            "largest_l2": float((8 / 255 / self.std).expand_as(self.images[0]).norm()),
        }


def table_line(data: str, method: str, measured: dict[str, Any]) -> dict[str, Any]:
    """Each of the paper's figures stands beside ours. Both readings of YOAO get its row."""
    printed = PRINTED[data].get(method.removesuffix("-released"), (None,) * 4)
    line: dict[str, Any] = {"data": data, "method": method}
    for key, value in zip(("success_rate", "l2", "steps", "seconds"), printed, strict=True):
        line |= {key: measured[key], f"paper_{key}": value}
    return line | measured
