"""From each command's options to its job."""

import json
import sys
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from yoao.attacks.config import AttackConfig
from yoao.attacks.detection import detection_settings
from yoao.cli import options as given
from yoao.cli import values
from yoao.cli.survive import parse_survive
from yoao.cli.tasks import parse_names, parse_task
from yoao.cli.terminal import print_run, say
from yoao.core.errors import InputError
from yoao.core.task import Task
from yoao.data.masks import read_mask
from yoao.data.photos import TITLE, sample_photos
from yoao.data.tables import Columns
from yoao.evaluation.config import EvaluationConfig
from yoao.runs.attack import run_attack
from yoao.runs.compare import comparison_settings, run_comparison
from yoao.runs.detect import run_detection
from yoao.runs.evaluate import run_evaluation, why_not_passed
from yoao.runs.job import Files, Job, JobConfig, started
from yoao.runs.patch import for_job
from yoao.runs.reports import rebuild_reports
from yoao.runs.train import SCHEDULE, run_training
from yoao.runs.universal import budget_of, run_universal, saved_one
from yoao.tasks.detection.precision import require_extra
from yoao.tasks.detection.task import DetectionTask
from yoao.training.config import TrainingConfig
from yoao.training.universal import UniversalConfig

DEMO_MODEL = "timm:resnet18.a1_in1k"
EPOCH = "Epoch {}: loss {:.3f}, clean {:.1%}, robust {:.1%}"


def attack(options: given.AttackOptions, data_title: str | None = None) -> None:
    shared = method_settings(options)
    shared["survive"] = parse_survive(options.survive)
    search = options.norm, options.eps, options.steps, values.parse_options(options.options)
    # What can be refused is refused before the model is fetched. That may yet choose the method.
    if options.method or options.task:
        settings = AttackConfig.resolve(options.method, *search, **shared)
    else:
        norm = options.norm or "linf"
        settings = AttackConfig.resolve("tight", norm, options.eps, None, {}, **shared)
    if options.full_size and not settings.levels:
        raise InputError("--full-size goes through an 8-bit loader; leave --levels none out.")
    with job_of("attack", options, settings.task) as job:
        job.data_title = data_title or job.data_title
        shared["task"] = job.task
        run_attack(job, AttackConfig.resolve(options.method, *search, **shared))
    show(job)


def compare(options: given.CompareOptions) -> None:
    names, transfer = [name.strip() for name in options.methods.split(",")], options.transfer or []
    every = comparison_settings(
        names, options.norm, values.parse_budgets(options.eps), options.steps,
        values.by_method(options.options, names), bool(transfer), **method_settings(options),
    )  # fmt: skip
    with job_of("compare", options, every[0].task) as job:
        run_comparison(job, every, transfer)
    show(job)


def evaluate(options: given.EvaluateOptions) -> int:
    plan = EvaluationConfig.resolve(
        options.norm, options.eps and ",".join(options.eps), options.effort,
        options.expected_accuracy, options.fail_under, options.accept or (),
        **run_settings(options), survive=parse_survive(options.survive),
    )  # fmt: skip
    with job_of("evaluate", options, plan.settings.task) as job:
        run_evaluation(job, plan)
    if not (job.folder and job.group.leads):
        return 0
    summary = job.folder.summary()
    print(json.dumps(summary, indent=2)) if options.json else show(job)
    if failed := summary["passed"] is False:
        say(why_not_passed(summary), "red", stderr=True)
    return int(failed)


def detect(options: given.DetectOptions) -> None:
    require_extra()
    settings = detection_settings(
        options.goal, options.method, options.norm, options.eps, options.steps,
        values.parse_options(options.options), levels="auto", seed=options.seed,
        survive=parse_survive(options.survive), queries=options.queries,
        precision=options.precision, batch_size=options.batch_size,
    )  # fmt: skip
    box: Any = options.box
    box = box if box in (None, "top") else values.numbers(box, "--box", "top or 40,60,200,310")
    classes = [name for part in options.classes or () for name in part.split(",")] or None
    with job_of("detect", options) as job:
        chosen = classes, options.targets, box, job.names, len(job.data)
        task = DetectionTask.resolve(options.goal, options.threshold, *chosen)
        run_detection(job, settings, task, options.mask)
    show(job)


def train(options: given.TrainOptions) -> None:
    detects, test = options.annotations is not None, options.test
    config = TrainingConfig.resolve(
        options.recipe, options.norm, options.eps, values.parse_options(options.options),
        task_settings(options), detects, **{name: getattr(options, name) for name in SCHEDULE},
    )  # fmt: skip
    config = replace(config, new_head=bool(options.classes) and not options.from_scratch)
    if bool(options.test_annotations) != bool(detects and test):
        raise InputError("For a detector, --test and --test-annotations go together.")
    with job_of("train", options, config.threat.task) as job:
        judged = job.on(test, options.test_annotations) if test else None
        run_training(job, config, judged, lambda e: say(EPOCH.format(*e.values()), stderr=True))
    show(job)


def universal(options: given.UniversalOptions) -> None:
    saved = saved_one(options.perturbation, options.patch, model_settings(options)["bounds"])
    fitting = options.test, options.epochs
    eps = budget_of(saved, options.norm, options.eps, *fitting, patch=options.patch)
    shared = options.method, options.norm, eps, options.epochs, options.patch
    resolve = partial(UniversalConfig.resolve, *shared, **model_settings(options))
    resolve()  # refuses what it can before the model is fetched
    with job_of("universal", options) as job:
        config = resolve(targets=job.class_index(options.targets))
        classes = [name for part in options.classes or () for name in part.split(",")] or None
        config = for_job(job, config, options.goal, classes, options.threshold)
        test = job.on(options.test) if options.test else None
        run_universal(job, config, test, saved, str(options.perturbation))
    show(job)


def report(options: given.ReportOptions) -> None:
    page, findings = rebuild_reports(options.folders, options.out)
    reports = [f"Report: {path.expanduser() / 'report.html'}" for path in options.folders]
    for line in reports + [*findings, f"Comparison: {page}"] * bool(findings):
        say(line)


def reproduce(options: given.ReproduceOptions) -> None:
    from yoao.runs.reproduction.run import ReproductionConfig, run_reproduction

    config = ReproductionConfig(**vars(options), arguments=sys.argv[1:])
    print_run(run_reproduction(config, values.named_paths(options)))


def demo(options: given.DemoOptions) -> None:
    names = (Path("yoao-demo" + (f"-{number}" if number > 1 else "")) for number in count(1))
    out = options.out or next(name for name in names if options.overwrite or not name.exists())
    with sample_photos() as photos:
        usual = given.AttackOptions(model=DEMO_MODEL, data=photos, out=out)
        attack(replace(usual, overwrite=options.overwrite), TITLE)


def job_of(command: str, options: Any, task: Task | None = None) -> AbstractContextManager[Job]:
    """Options go to the fields of the same name."""
    own = vars(options) | {"arguments": sys.argv[1:], "named": values.named_paths(options)}
    if isinstance(options, given.InputOptions):
        own |= model_settings(options)
        chosen = (parse_names(own.get(name)) for name in ("features", "extras"))
        of_labels = options.image_column, options.label_column, options.label_offset
        own["columns"] = Columns(*of_labels, next(chosen), next(chosen), own.get("ranges"))
        own |= {"task": task, "class_names": parse_names(options.class_names)}
    if "goal" in own:
        del own["classes"]  # A detector's are those to attack.
    own |= {"command": command, "detects": bool(own.get("goal") or own.get("annotations"))}
    own["files"] = Files(**{f.name: own[f.name] for f in fields(Files) if f.name in own})
    config = JobConfig(**{f.name: own[f.name] for f in fields(JobConfig) if f.name in own})
    return started(config, options.model, options.data, own.get("annotations") or own.get("labels"))


def show(job: Job) -> None:
    if job.folder and job.group.leads:
        print_run(job.folder)


def model_settings(options: given.InputOptions) -> dict[str, Any]:
    unbounded = options.bounds.lower() == "none"
    bounds = None if unbounded else values.numbers(options.bounds, "--bounds", "0,255")
    own = {"bounds": bounds, "normalize": values.parse_normalize(options.normalize)}
    return own | {"precision": options.precision, "seed": options.seed}


def task_settings(options: given.TaskOptions) -> dict[str, Any]:
    return model_settings(options) | {"task": parse_task(options.task, options.task_options)}


def run_settings(options: given.RunOptions) -> dict[str, Any]:
    mask, levels = options.mask and read_mask(options.mask), values.parse_levels(options.levels)
    own: dict[str, Any] = {
        "batch_size": options.batch_size,
        "substitute": options.substitute or None,
    }
    own |= {"whole": parse_names(options.whole), "fixed": parse_names(options.fixed)}
    own |= {"mask": mask, "levels": levels, "queries": options.queries}
    return task_settings(options) | own


def method_settings(options: given.MethodOptions) -> dict[str, Any]:
    names = "targets", "confidence", "cache", "cache_gb"
    return run_settings(options) | {name: getattr(options, name) for name in names}
