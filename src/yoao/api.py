"""The Python calls."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from yoao.attacks.custom import AttackFunction
from yoao.core.classifier import Model, Normalize
from yoao.core.result import Result
from yoao.core.samples import Samples
from yoao.errors import AttackWarning
from yoao.progress import progress_bar
from yoao.runner import Runner
from yoao.settings import Levels, Settings


def attack(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    method: str | AttackFunction = "once",
    norm: str | None = None,
    eps: float | str | None = None,
    steps: int | None = None,
    targets: int | Sequence[int] | Tensor | None = None,
    confidence: float | None = None,
    levels: Levels = "auto",
    bounds: tuple[float, float] | None = (0, 1),
    normalize: Normalize | None = None,
    mask: Tensor | None = None,
    precision: Literal["auto", "full"] = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    cache: str | os.PathLike[str] | None = None,
    cache_gb: float = 2.0,
    progress: bool | None = None,
    **options: Any,
) -> Result:
    """Find an adversarial example for each input, and confirm it on `model`.

    The model, the tensors and the random state are left as they were found.

    Args:
        model: A module or differentiable function from a batch of inputs to logits.
        images: A batch of inputs within `bounds`, a Dataset, a DataLoader or `load_data`'s result.
        labels: One class per input. Without them, the model's own predictions serve.
        method: A name, or a function `(model, images, labels, **options) -> images`.
        norm: "l2", "linf", "l1" or "l0". The default is the method's own.
        eps: A cap on the distance, in the units of `bounds`.
        steps: The most iterations. The default is the method's own.
        targets: The class to arrive at: one for all inputs, or one for each.
        confidence: A floor on the new class's probability.
        levels: 256 keeps results on the 8-bit grid, and None is continuous. "auto" takes the grid
            if the inputs lie on it.
        bounds: The valid range of an entry, or None for unbounded features.
        normalize: The (mean, std) that the model expects. Everything else stays in pixel units.
        mask: Which entries may change; it broadcasts against the inputs.
        precision: "auto" may take gradients in bfloat16; "full" never does.
        batch_size: The most inputs in one pass. The default is fitted to the model.
        seed: For any random numbers that the method or the model draws.
        cache: A folder that keeps clean passes and first gradients for later runs.
        cache_gb: The most that the cache may hold.
        progress: Whether to show a bar. The default is to show it in a terminal or notebook.
        **options: The method's own options, listed in docs/methods.md.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    settings = Settings.resolve(
        method, norm, eps, steps, options, targets=targets, confidence=confidence, levels=levels,
        bounds=bounds, normalize=normalize, mask=mask, precision=precision, batch_size=batch_size,
        seed=seed, cache=cache, cache_gb=cache_gb,
    )  # fmt: skip
    runner = Runner(model, images, labels, settings)
    results: list[Result] = []
    with progress_bar(settings.name, runner.count, progress) as advance:

        def collect(samples: Samples, result: Result) -> None:
            results.append(result)
            advance(len(samples))

        runner.run(collect)
    for note in runner.notes():
        warnings.warn(note, AttackWarning, stacklevel=2)
    return Result.joined(results)
