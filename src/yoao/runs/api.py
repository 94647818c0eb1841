"""The Python calls."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from yoao.attacks.config import AttackConfig, Levels
from yoao.attacks.custom import AttackFunction
from yoao.attacks.runner import Runner
from yoao.core.classifier import Model, Normalize
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import AttackWarning, InputError
from yoao.core.figures import share
from yoao.core.outcome import Outcome
from yoao.core.progress import progress_bar
from yoao.core.result import Result
from yoao.core.seeds import own_random_numbers
from yoao.data.imageset import ImageSet
from yoao.data.indexed import Indexed
from yoao.data.numbering import in_models_order
from yoao.data.overlap import apart, without_copies
from yoao.data.scenes import are_annotations, scenes_for_training, scenes_of
from yoao.data.splits import for_training
from yoao.detection.aim import Aim, ClassName
from yoao.detection.goals import GoalName
from yoao.detection.precision import require_extra
from yoao.detection.result import Detection
from yoao.detection.runner import DetectionRunner, detection_settings
from yoao.evaluation.config import EvaluationConfig
from yoao.evaluation.curve import nearest_distances
from yoao.evaluation.evaluator import Evaluator
from yoao.evaluation.verdict import Evaluation, judge, standing
from yoao.models.detectors import adapted, is_detector
from yoao.training.config import TrainingConfig
from yoao.training.detectors import STEPS_JUDGED, DetectorTrainer
from yoao.training.trainer import Trainer, Training
from yoao.training.universal import Fitter, Universal, UniversalConfig, fooling_rate, split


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
    substitute: Model | None = None,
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
        substitute: A differentiable stand-in for the model, which gives the gradients.
        progress: Whether to show a bar. The default is to show it in a terminal or notebook.
        **options: The method's own options, listed in docs/methods.md.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    settings = AttackConfig.resolve(
        method, norm, eps, steps, options, targets=targets, confidence=confidence, levels=levels,
        bounds=bounds, normalize=normalize, mask=mask, precision=precision, batch_size=batch_size,
        seed=seed, cache=cache, cache_gb=cache_gb, substitute=substitute,
    )  # fmt: skip
    runner = Runner(model, in_models_order(images, model, normalize), labels, settings)
    results: list[Result] = []
    warn(watched(runner, progress, lambda outcome: results.append(outcome.result)).warnings())
    return Result.joined(results)


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    norm: str = "linf",
    eps: float | str | Sequence[float | str] | None = None,
    effort: float = 1,
    expected_accuracy: float | None = None,
    fail_under: float | None = None,
    accept: Sequence[str] = (),
    substitute: Model | None = None,
    levels: Levels = None,
    bounds: tuple[float, float] | None = (0, 1),
    normalize: Normalize | None = None,
    mask: Tensor | None = None,
    precision: Literal["auto", "full"] = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Evaluation:
    """Measure the share of the inputs that hold within a budget, and check that figure.

    The arguments that are not listed here are those of `attack`.

    Args:
        norm: "linf", "l2" or "l1".
        eps: A budget, or several. With none, the whole curve of accuracy against distance.
        effort: Roughly a factor on the time spent on the survivors.
        expected_accuracy: The clean accuracy that the model should have, as a check on the data.
        fail_under: The robust accuracy that `passed` asks for. It also asks that no doubt stands.
        accept: The names of checks whose doubts may stand.
        substitute: A differentiable stand-in, or an undefended twin, whose gradients are tried too.
        levels: None is continuous, as in the literature. 256 allows only 8-bit examples.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    plan = EvaluationConfig.resolve(
        norm, eps, effort, expected_accuracy, fail_under, accept, substitute=substitute,
        levels=levels,
        bounds=bounds, normalize=normalize, mask=mask, precision=precision, batch_size=batch_size,
        seed=seed,
    )  # fmt: skip
    records: list[Any] = []
    results: list[Result] = []
    broken: list[Tensor] = []

    def keep(outcome: Outcome) -> None:
        results.append(outcome.result)
        broken.append(outcome.samples.inputs[outcome.result.success])
        places = range(outcome.samples.start, outcome.samples.places.stop)
        records.extend(outcome.records([str(place) for place in places], ()))

    images = in_models_order(images, model, normalize)
    diagnostics = watched(Evaluator(model, images, labels, plan), progress, keep)
    result = Result.joined(results)
    nearest = cache(partial(nearest_distances, model, plan, result, torch.cat(broken)))
    report = Evaluation.of(
        judge(records, diagnostics, plan), result, nearest if plan.budgets else None
    )
    doubts = [f"{check.name}: {check.message}" for check in standing(report.checks, plan.accept)]
    # The checks tell of the rest.
    warn([" ".join([report.verdict, *doubts])] * bool(doubts) + diagnostics.of_inputs())
    return report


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
    levels: Levels = "auto",
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Detection:
    """Attack an object detector, confirm each success on its final output, and measure its mAP.

    The arguments that are not listed here are those of `attack`.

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
    settings = detection_settings(goal, method, norm, eps, steps, options, levels=levels, seed=seed)
    detector = adapted(model)
    data, truth = scenes_of(images, annotations, detector)
    names = getattr(detector, "class_names", None)
    aim = Aim.resolve(goal, threshold, classes, targets, box, names, len(data))
    if isinstance(mask, list | tuple) and len(mask) != len(data):
        raise InputError(f"There are {len(mask)} masks for {len(data)} images; pass one for each.")
    masks: Any = mask.__getitem__ if isinstance(mask, list | tuple) else mask
    return detected(DetectionRunner(detector, data, truth, settings, aim, masks), progress)


def train(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    recipe: str = "once",
    norm: str = "linf",
    eps: float | str | None = None,
    epochs: int = 10,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float = 0.01,
    augment: str = "auto",
    held_out: int | None = None,
    bounds: tuple[float, float] | None = (0, 1),
    normalize: Normalize | None = None,
    precision: Literal["auto", "full"] = "auto",
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Training:
    """Train `model` in place to be robust within `eps`, and evaluate it on held-out inputs.

    The arguments that are not listed here are those of `attack`.

    Args:
        recipe: A name from docs/training.md, which also lists each recipe's own `options`.
        norm: "linf" or "l2".
        labels: For a detector, its annotations, as `detect` takes them.
        batch_size: 128 by default, and 8 for a detector.
        learning_rate: The peak. The default is lower for a model that is accurate already.
        augment: "shift-flip", "shift" or "none". "auto" takes the first for colour images.
        held_out: How many inputs to watch, and not to train on: by default a tenth, up to 1,000.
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
    detects = is_detector(model) or are_annotations(labels)
    config = TrainingConfig.resolve(
        recipe, norm, eps, options, threat, detects, epochs=epochs, batch_size=batch_size,
        learning_rate=learning_rate, weight_decay=weight_decay, augment=augment, held_out=held_out,
    )  # fmt: skip
    with torch.inference_mode(False), own_random_numbers(seed, torch.device("cpu")):
        trainer: Trainer
        test: Any = None
        if detects:
            (scenes, truth), test = scenes_for_training(scenes_of(images, labels, model), labels)
            if test and truth:
                scenes, rows = without_copies(scenes, test[0])
                truth = truth.subset(rows)
            trainer = DetectorTrainer(adapted(model), scenes, truth, config)
        else:
            if isinstance(images := in_models_order(images, model, normalize), ImageSet):
                images, test = for_training(images)
                if test := test if test and test.labels is not None else None:
                    images, _ = without_copies(images, test)
            trainer = Trainer(model, Indexed.of(images, labels), config)
        with progress_bar("Training", trainer.loop.schedule.steps, progress) as advance:
            trainer.run(advance)
        held = None if detects or test else trainer.data.read(trainer.held_out)
    warn(trainer.notes())
    report: Evaluation | Detection
    if isinstance(trainer, DetectorTrainer):
        scenes, truth = test or trainer.held_out_scenes
        report = detected(trainer.attack(scenes, truth, STEPS_JUDGED), progress)
    else:
        judged = (held.inputs, held.labels) if held else (test, None)
        report = evaluate(model, *judged, norm=norm, eps=config.eps, progress=progress, **threat)
    return Training(trainer.record.history, trainer.record.best_epoch, report)


def universal(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str,
    norm: str = "linf",
    method: str = "gradient",
    targets: int | None = None,
    epochs: int | None = None,
    test: Any = None,
    levels: Levels = "auto",
    bounds: tuple[float, float] | None = (0, 1),
    normalize: Normalize | None = None,
    precision: Literal["auto", "full"] = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Universal:
    """Fit one perturbation that changes the class of as many inputs as it can.

    Labels play no part. The arguments that are not listed here are those of `attack`.

    Args:
        norm: "linf" or "l2".
        method: "gradient", or a minimum-norm method as the step of the 2017 construction.
        targets: The one class to arrive at.
        epochs: Passes over the inputs. docs/universal.md gives the defaults.
        test: Inputs to score on. Without them, a fifth of `images` is held out.

    Raises:
        InputError: The model, data or settings cannot be used. The message names the remedy.
    """
    config = UniversalConfig.resolve(
        method, norm, eps, epochs, targets=targets, levels=levels, bounds=bounds,
        normalize=normalize, precision=precision, batch_size=batch_size, seed=seed,
    )  # fmt: skip
    with torch.inference_mode(False), own_random_numbers(seed, torch.device("cpu")):
        if isinstance(images, ImageSet):
            config = replace(config, settings=replace(config.settings, stored_levels=images.levels))
            images, own = for_training(images)
            test = own if test is None else test
        data = Indexed.of(images, labels)
        if test is None:
            rows, held_out = split(data.count, seed)
            scored = data.inputs(held_out)
        else:
            rows = apart(data, other := Indexed.of(test, None))
            scored = other.inputs(range(other.count))
        fitter = Fitter(model, data, rows, config)
        with progress_bar("Fitting", fitter.steps, progress) as advance:
            v = fitter.fit(advance)
    (fooled, count), (by_noise, _) = (
        fooling_rate(model, scored, config.settings, tried) for tried in (v, fitter.noise())
    )
    warn(fitter.classifier.notes)
    v = v.to(images.device) if isinstance(images, Tensor) else v
    return Universal(v, share(fooled, count), share(by_noise, count), count, bounds)


def detected(runner: DetectionRunner, progress: bool | None) -> Detection:
    outcomes: list[Any] = []
    warn(watched(runner, progress, outcomes.append).warnings(), depth=2)
    return Detection.of(outcomes, runner.annotations, runner.scene.aim.threshold)


def watched(runner: Runner, progress: bool | None, keep: Callable[[Outcome], None]) -> Diagnostics:
    diagnostics = []
    with progress_bar(runner.settings.name, runner.count, progress) as advance:

        def receive(outcome: Outcome) -> None:
            diagnostics.append(outcome.diagnostics)
            keep(outcome)
            advance(len(outcome.samples))

        runner.run(receive)
    return Diagnostics.joined(diagnostics)


def warn(notes: Iterable[str], depth: int = 1) -> None:
    """At the caller's own line, which is `depth` calls above the one that calls this."""
    for note in notes:
        warnings.warn(note, AttackWarning, stacklevel=2 + depth)
