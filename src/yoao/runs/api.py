"""The Python calls. Each checks its settings, and runs the job that the command runs."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from yoao.attacks.config import AttackConfig, Levels
from yoao.attacks.custom import AttackFunction
from yoao.attacks.detection import detection_settings
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import AttackWarning, InputError
from yoao.core.network import Model, Normalize
from yoao.core.task import Task
from yoao.data.processing import Survive
from yoao.data.scenes import are_annotations
from yoao.evaluation.config import EvaluationConfig
from yoao.evaluation.verdict import standing
from yoao.models.detectors import is_detector
from yoao.runs.attack import run_attack
from yoao.runs.chunks import Done
from yoao.runs.compare import comparison_settings, run_comparison
from yoao.runs.detect import run_detection
from yoao.runs.devices import Device
from yoao.runs.evaluate import run_evaluation
from yoao.runs.job import Job, JobConfig, started
from yoao.runs.patch import for_job, locator
from yoao.runs.reports import rebuild_reports
from yoao.runs.results import Comparison, Detection, Evaluation, Result, Training, Universal
from yoao.runs.train import run_training
from yoao.runs.universal import budget_of, run_universal, saved_one
from yoao.tasks.choice import shown_task
from yoao.tasks.detection.goals import GoalName
from yoao.tasks.detection.precision import require_extra
from yoao.tasks.detection.task import ClassName, DetectionTask
from yoao.training.config import TrainingConfig
from yoao.training.universal import UniversalConfig

Place = str | os.PathLike[str]
Budget = float | str
Bounds = tuple[Any, Any] | None  # two numbers, or the lows and the highs of the features
Chosen = Sequence[int] | Sequence[str] | Tensor | None  # some features


def attack(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    method: str | AttackFunction | None = None,
    task: Task | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    steps: int | None = None,
    targets: Any = None,
    confidence: float | None = None,
    survive: Survive | None = None,
    levels: Levels = "auto",
    bounds: Bounds = (0, 1),
    normalize: Normalize | None = None,
    mask: Tensor | None = None,
    whole: Chosen = None,
    fixed: Chosen = None,
    extras: Mapping[str, Any] | None = None,
    precision: Literal["auto", "full"] = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    cache: Place | None = None,
    cache_gb: float = 2.0,
    substitute: Model | Sequence[Model] | None = None,
    queries: int | None = None,
    out: Place | None = None,
    overwrite: bool = False,
    device: Device = None,
    progress: bool | None = None,
    **options: Any,
) -> Result:
    """Find an adversarial example for each input, and confirm it on `model`.

    The model, the tensors and the random state are left as they were found.

    Example:
        >>> result = yoao.attack(model, images, labels, method="pgd", eps=8 / 255)
        >>> result.success_rate, result.adversarial[result.success]

    Args:
        model: A module or differentiable function from a batch of inputs to logits.
        images: A batch of inputs within `bounds`, a Dataset, a DataLoader or `load_data`'s result.
        labels: Each input's class, or its truth for the task. Without them, the model's own
            answers serve.
        method: A name, or a function `(model, images, labels, **options) -> images`. By
            default "once", unless the task has a method of its own.
        task: What the model is for, from `yoao.tasks`; see docs/tasks.md. By default what the model
            or the labels show, or else classification.
        norm: "l2", "linf", "l1" or "l0". The default is the method's own.
        eps: A cap on the distance, in the units of `bounds`.
        steps: The most iterations. The default is the method's own.
        targets: The class to arrive at: one index or name for all inputs, or an index for each.
            For another task, what to arrive at, in the form of its labels.
        confidence: A floor on the new class's probability.
        survive: Processing that the examples must outlast, such as "jpeg:50-95,resize:0.7-1.15",
            or your own function of a batch; see docs/survival.md.
        levels: 256 keeps results on the 8-bit grid, and None is continuous. "auto" takes the grid
            if the inputs lie on it.
        bounds: The valid range of an entry, or None for unbounded features. With
            (lows, highs), a range for each feature, `eps` and distances are shares of each range.
        normalize: The (mean, std) that the model expects. Everything else stays in pixel units.
        mask: Which entries may change; it broadcasts against the inputs.
        whole: The features that stay whole numbers: indices, a table's names, or a mask.
        fixed: The features that may not change, likewise.
        extras: Further inputs, with a row for each input, which the model takes by keyword.
        precision: "auto" may take gradients in bfloat16; "full" never does.
        batch_size: The most inputs in one pass. The default is fitted to the model.
        seed: For any random numbers that the method or the model draws.
        cache: A folder that keeps clean passes and first gradients for later runs.
        cache_gb: The most that the cache may hold.
        substitute: A differentiable stand-in for the model, which gives the gradients, or several.
        queries: A hard cap on the model's passes for each input, for the methods without its
            gradients. docs/black-box.md has more.
        out: A run folder, as the command writes it. The data is then taken a chunk at a time, the
            examples are read from there when asked for, and the same call resumes a stopped run.
        overwrite: Whether to replace another run in `out`, once this one is finished.
        device: Where to run, such as "cuda". The model goes back to its own device afterwards.
        progress: Whether to show a bar. The default is to show it in a terminal or notebook.
        **options: The method's own options, listed in docs/methods.md.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    task = task or shown_task(model, images, labels)
    settings = AttackConfig.resolve(
        method, norm, eps, steps, options, targets=targets, confidence=confidence, levels=levels,
        bounds=bounds, normalize=normalize, mask=mask, precision=precision, batch_size=batch_size,
        seed=seed, cache=cache, cache_gb=cache_gb, substitute=substitute, task=task,
        queries=queries, survive=survive, whole=whole, fixed=fixed, extras=extras,
    )  # fmt: skip
    with job_of("attack", settings, model, images, labels, out, overwrite, device, progress) as job:
        done = run_attack(job, settings)
    return delivered(done, images)


def compare(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    methods: Sequence[str | AttackFunction],
    task: Task | None = None,
    norm: str | None = None,
    eps: Budget | Sequence[Budget] | None = None,
    steps: int | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    transfer: Model | Sequence[Model] = (),
    targets: Any = None,
    confidence: float | None = None,
    levels: Levels = "auto",
    bounds: Bounds = (0, 1),
    normalize: Normalize | None = None,
    mask: Tensor | None = None,
    whole: Chosen = None,
    fixed: Chosen = None,
    extras: Mapping[str, Any] | None = None,
    precision: Literal["auto", "full"] = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    cache: Place | None = None,
    cache_gb: float = 2.0,
    substitute: Model | Sequence[Model] | None = None,
    queries: int | None = None,
    out: Place | None = None,
    overwrite: bool = False,
    device: Device = None,
    progress: bool | None = None,
) -> Comparison:
    """Run several methods on the same inputs, at one or several budgets, and tabulate them.

    The arguments that are not listed here are those of `attack`.

    Example:
        >>> table = yoao.compare(model, images, labels, methods=["fgsm", "pgd"], eps=[0.01, 0.03])
        >>> table.to_pandas()

    Args:
        methods: Names, or your own functions.
        norm: One for all methods. The default is the first that they share.
        eps: A budget, or several. The default is the smallest of the methods' own.
        steps: For every method that takes steps.
        options: Each method's own, such as `{"square": {"steps": 1000}}`.
        transfer: One or several other models, on which the examples are tried too.
        queries: Take no gradient of the model, and pass each input through it at most so often.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    others = [] if transfer is None else listed(transfer)
    every = comparison_settings(
        listed(methods), norm, [] if eps is None else listed(eps), steps, options or {},
        bool(others), targets=targets, confidence=confidence, levels=levels, bounds=bounds,
        normalize=normalize, mask=mask, precision=precision, batch_size=batch_size, seed=seed,
        cache=cache, cache_gb=cache_gb, substitute=substitute, queries=queries, task=task,
        whole=whole, fixed=fixed, extras=extras,
    )  # fmt: skip
    running = out, overwrite, device, progress
    with job_of("compare", every[0], model, images, labels, *running, rereads=True) as job:
        done = run_comparison(job, every, others)
    return delivered(done, images)


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    task: Task | None = None,
    norm: str = "linf",
    eps: float | str | Sequence[float | str] | None = None,
    effort: float = 1,
    expected_accuracy: float | None = None,
    fail_under: float | None = None,
    accept: Sequence[str] = (),
    survive: Survive | None = None,
    substitute: Model | Sequence[Model] | None = None,
    queries: int | None = None,
    levels: Levels = None,
    bounds: Bounds = (0, 1),
    normalize: Normalize | None = None,
    mask: Tensor | None = None,
    whole: Chosen = None,
    fixed: Chosen = None,
    extras: Mapping[str, Any] | None = None,
    precision: Literal["auto", "full"] = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    out: Place | None = None,
    overwrite: bool = False,
    device: Device = None,
    progress: bool | None = None,
) -> Evaluation:
    """Measure the share of the inputs that hold within a budget, and check that figure.

    The arguments that are not listed here are those of `attack`.

    Example:
        >>> evaluation = yoao.evaluate(model, images, labels, eps=8 / 255)
        >>> evaluation.robust_accuracy, evaluation.verdict

    Args:
        norm: "linf", "l2" or "l1".
        eps: A budget, or several. With none, the whole curve of accuracy against distance.
        effort: Roughly a factor on the time spent on the survivors.
        expected_accuracy: The clean accuracy that the model should have, as a check on the data.
        fail_under: The robust accuracy that `passed` asks for. It also asks that no doubt stands.
        accept: The names of checks whose doubts may stand.
        substitute: A differentiable stand-in, or an undefended twin, whose gradients are tried too.
        queries: Take no gradient of the model, and pass each input through it at most so often.
        levels: None is continuous, as in the literature. 256 allows only 8-bit examples.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    plan = EvaluationConfig.resolve(
        norm, eps, effort, expected_accuracy, fail_under, accept, substitute=substitute,
        levels=levels, bounds=bounds, normalize=normalize, mask=mask, precision=precision,
        batch_size=batch_size, seed=seed, queries=queries, survive=survive, task=task,
        whole=whole, fixed=fixed, extras=extras,
    )  # fmt: skip
    running = out, overwrite, device, progress
    with job_of("evaluate", plan.settings, model, images, labels, *running) as job:
        done = run_evaluation(job, plan)
    # The checks tell of all but single inputs.
    evaluation = delivered(done, images, Diagnostics(**done.run.summary["findings"]).of_inputs())
    warn(doubts_about(evaluation, plan.accept))
    return evaluation


def detect(
    model: Any,
    images: Any,
    annotations: Any = None,
    *,
    goal: GoalName = "untargeted",
    method: str | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    steps: int | None = None,
    classes: ClassName | Sequence[ClassName] | None = None,
    box: Any = None,
    targets: ClassName | None = None,
    mask: Tensor | Sequence[Tensor] | Literal["objects"] | None = None,
    threshold: float = 0.5,
    queries: int | None = None,
    survive: Survive | None = None,
    levels: Levels = "auto",
    precision: Literal["auto", "full"] = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    out: Place | None = None,
    overwrite: bool = False,
    device: Device = None,
    progress: bool | None = None,
    **options: Any,
) -> Detection:
    """Attack an object detector, confirm each success on its final output, and measure its mAP.

    The arguments that are not listed here are those of `attack`.

    Example:
        >>> detection = yoao.detect(detector, "val2017", "instances.json", eps=4 / 255)
        >>> detection.map_clean, detection.map_attacked

    Args:
        model: A Hugging Face or torchvision detector, or an adapter as in docs/detectors.md.
        images: A folder, a batch, or a list or Dataset of images of any sizes, in [0, 1].
        annotations: A COCO file, or for each image a dictionary of `boxes` and `labels`.
        goal: "untargeted", "vanish", "mislabel" or "fabricate".
        method: By default "once", or with `eps` "anneal".
        classes: Attack only objects of these, by index or name. For fabricate, what to make.
        box: Attack one object: "top", the most confident, or the one at (left, top, right,
            bottom); one box for all images, or one for each. For fabricate, where.
        targets: For mislabel, the class to arrive at.
        mask: Which entries may change: one mask, a list with each image's, or "objects".
        threshold: The score above which a detection counts.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    require_extra()
    settings = detection_settings(
        goal, method, norm, eps, steps, options, levels=levels, seed=seed, survive=survive,
        queries=queries, precision=precision, batch_size=batch_size,
    )  # fmt: skip
    running = out, overwrite, device, progress
    with job_of("detect", settings, model, images, annotations, *running, detects=True) as job:
        task = DetectionTask.resolve(
            goal, threshold, classes, targets, box, job.names, len(job.data)
        )
        done = run_detection(job, settings, task, mask)
    return delivered(done, images)


def train(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    task: Task | None = None,
    recipe: str = "once",
    norm: str = "linf",
    eps: float | str | None = None,
    epochs: int = 10,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float = 0.01,
    augment: str = "auto",
    held_out: int | None = None,
    test: Any = None,
    bounds: tuple[float, float] | None = (0, 1),
    normalize: Normalize | None = None,
    precision: Literal["auto", "full"] = "auto",
    seed: int = 0,
    out: Place | None = None,
    overwrite: bool = False,
    device: Device = None,
    progress: bool | None = None,
    **options: Any,
) -> Training:
    """Train `model` in place to be robust within `eps`, and evaluate it on held-out inputs.

    The arguments that are not listed here are those of `attack`. With `out`, a call that is
    stopped puts the first weights back, so that the same call goes on from the checkpoint.

    Example:
        >>> training = yoao.train(model, images, labels, eps=0.3, epochs=5, out="runs/robust")
        >>> training.evaluation.robust_accuracy

    Args:
        recipe: A name from docs/training.md, which also lists each recipe's own `options`.
        norm: "linf" or "l2".
        labels: For a detector, its annotations, as `detect` takes them.
        batch_size: 128 by default, and 8 for a detector.
        learning_rate: The peak. The default is lower for a model that is accurate already.
        augment: "shift-flip", "shift" or "none". "auto" takes the first for colour images.
        held_out: How many inputs to watch, and not to train on: by default a tenth, up to 1,000.
        test: Data for the closing evaluation: a labelled Dataset, or a pair of inputs and labels.
        precision: "auto" trains in bfloat16 where the device is fast at it.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    threat: dict[str, Any] = {
        "bounds": bounds,
        "normalize": normalize,
        "precision": precision,
        "seed": seed,
    }
    threat["task"] = task
    detects = is_detector(model) or are_annotations(labels)
    config = TrainingConfig.resolve(
        recipe, norm, eps, options, threat, detects, epochs=epochs, batch_size=batch_size,
        learning_rate=learning_rate, weight_decay=weight_decay, augment=augment, held_out=held_out,
    )  # fmt: skip
    running = out, overwrite, device, progress, detects, test is not None
    with job_of("train", config.threat, model, images, labels, *running) as job:
        pair = test if isinstance(test, tuple) and len(test) == 2 else (test, None)
        done = run_training(job, config, None if test is None else job.on(*pair))
    training = delivered(done)
    warn([] if detects else doubts_about(training.evaluation))
    return training


def universal(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    method: str = "gradient",
    targets: int | None = None,
    epochs: int | None = None,
    test: Any = None,
    perturbation: Tensor | Place | None = None,
    patch: float | None = None,
    goal: Literal["vanish"] | None = None,
    classes: ClassName | Sequence[ClassName] | None = None,
    threshold: float | None = None,
    levels: Levels = "auto",
    bounds: tuple[float, float] | None = (0, 1),
    normalize: Normalize | None = None,
    precision: Literal["auto", "full"] = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    out: Place | None = None,
    overwrite: bool = False,
    device: Device = None,
    progress: bool | None = None,
) -> Universal:
    """Fit one perturbation, or one patch, that changes the class of as many inputs as it can.

    Labels play no part. The arguments that are not listed here are those of `attack`.

    Example:
        >>> fitted = yoao.universal(model, images, eps=10 / 255)
        >>> fitted.fooling_rate, fitted.apply(other_images)

    Args:
        norm: "linf" or "l2".
        method: "gradient", or a minimum-norm method as the step of the 2017 construction.
        targets: The one class to arrive at.
        epochs: Passes over the inputs. docs/universal.md gives the defaults.
        test: Inputs to score on. Without them, a fifth of `images` is held out.
        perturbation: Fit nothing, and score this one on all of `images`, in place of `eps`.
            It is a tensor, or a run's perturbation.npy, or for a patch also its PNG.
        patch: In place of `eps`, fit a patch that covers this share of each image, at a random
            place. For a detector, it covers that share of each object, to make it vanish.
        goal: "vanish" says that the model is your own adapter of a detector.
        classes: For a detector, the objects to hide, by index or name. The default is all.
        threshold: For a detector, the score above which a detection counts; 0.5 by default.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    given = saved_one(perturbation, patch, bounds)
    config = UniversalConfig.resolve(
        method, norm, budget_of(given, norm, eps, test, epochs, patch=patch), epochs, patch,
        targets=targets, levels=levels, bounds=bounds, normalize=normalize, precision=precision,
        batch_size=batch_size, seed=seed,
    )  # fmt: skip
    running = out, overwrite, device, progress, goal is not None
    with job_of("universal", config.settings, model, images, labels, *running) as job:
        config = for_job(job, config, goal, classes, threshold)
        done = run_universal(job, config, None if test is None else job.on(test), given, "Python")
    return replace(delivered(done), _locate=locator(job, config))


def report(*folders: Place, out: Place | None = None) -> Path:
    """Rebuild the reports of finished run folders, and compare several runs on the same inputs.

    Example:
        >>> yoao.report("runs/before", "runs/after", out="comparison.html")

    Args:
        folders: What `out=` or the command wrote.
        out: The page that compares them. The default is comparison.html in the first folder.

    Returns:
        The path of that page, or of the report if there is one folder.

    Raises:
        InputError: A folder holds no finished run, or the runs differ in inputs or threat.
    """
    with arguments_in_errors():
        return rebuild_reports(folders, out)[0]


@contextmanager
def job_of(
    command: str, settings: AttackConfig, model: Any, data: Any, labels: Any, out: Place | None,
    overwrite: bool, device: Device, progress: bool | None, detects: bool = False,
    rereads: bool = False,
) -> Iterator[Job]:  # fmt: skip
    config = JobConfig(
        command=command, out=out, overwrite=overwrite, device=device, progress=progress,
        seed=settings.seed, bounds=settings.own_bounds, normalize=settings.normalize,
        detects=detects, rereads=rereads, task=settings.task,
    )  # fmt: skip
    with arguments_in_errors(), started(config, model, data, labels) as job:
        yield job


@contextmanager
def arguments_in_errors() -> Iterator[None]:
    """A message about a folder names the command's options, which Python has as arguments."""
    try:
        yield
    except InputError as error:
        text = re.sub(r"(?<!\S)--out\b", "`out`", str(error))
        error.args = (re.sub(r"(?<!\S)--overwrite\b", "overwrite=True", text),)
        raise


def listed(given: Any) -> list[Any]:
    """One thing, or several. A Sequential is one model, although it can be iterated."""
    several = isinstance(given, Iterable) and getattr(given, "ndim", True)
    one = isinstance(given, str) or (callable(given) and not isinstance(given, nn.ModuleList))
    return list(given) if several and not one else [given]


def delivered(done: Done, images: Any = None, notes: Iterable[str] | None = None) -> Any:
    warn(done.run.summary["notes"] if notes is None else notes, depth=2)
    result = done.result()
    # Examples fit in memory if their inputs do.
    held = isinstance(images, Tensor | np.ndarray) and not isinstance(images, np.memmap)
    held |= hasattr(images, "to_numpy")
    return result.in_memory() if done.folder and held else result


def doubts_about(evaluation: Evaluation, accepted: Sequence[str] = ()) -> list[str]:
    doubts = [f"{check.name}: {check.message}" for check in standing(evaluation.checks, accepted)]
    return [" ".join([evaluation.verdict, *doubts])] * bool(doubts)


def warn(notes: Iterable[str], depth: int = 1) -> None:
    """At the caller's own line, which is `depth` calls above the one that calls this."""
    for note in notes:
        warnings.warn(note, AttackWarning, stacklevel=2 + depth)
