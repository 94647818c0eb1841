"""`yoao train`: adversarial training into a run folder, ending with an evaluation."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import distributed

from yoao.cli import values
from yoao.cli.detect import detect_into, print_detection
from yoao.cli.evaluate import evaluate_into, print_evaluation
from yoao.cli.job import Job, model_settings, started
from yoao.cli.options import TrainOptions
from yoao.cli.scene_job import SceneJob
from yoao.cli.terminal import say
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.progress import progress_bar
from yoao.data.indexed import Indexed
from yoao.data.outputs import CHECKPOINT, WEIGHTS
from yoao.data.overlap import without_copies
from yoao.data.scenes import Scenes, scenes_for_training
from yoao.data.splits import for_training
from yoao.evaluation.config import EvaluationConfig
from yoao.models.weights import Checkpoint
from yoao.report.pages import write_report
from yoao.runs.distributed import Workers
from yoao.store.run_folder import RunFolder
from yoao.training.checkpoints import restore_checkpoint, save_checkpoint, save_weights
from yoao.training.config import TrainingConfig
from yoao.training.detectors import STEPS_JUDGED, DetectorTrainer
from yoao.training.trainer import Trainer

SECONDS_BETWEEN_CHECKPOINTS = 300  # and one at the end of each epoch
EPOCH = "Epoch {}: loss {:.3f}, clean {:.1%}, robust {:.1%}"


def run_train(options: TrainOptions) -> None:
    threat, detects = model_settings(options), options.annotations is not None
    plain = "epochs", "batch_size", "learning_rate", "weight_decay", "augment", "held_out"
    config = TrainingConfig.resolve(
        options.recipe, options.norm, options.eps, values.parse_options(options.options), threat,
        detects, **{name: getattr(options, name) for name in plain},
    )  # fmt: skip
    config = replace(config, new_head=bool(options.classes) and not options.from_scratch)
    if bool(options.test_annotations) != bool(detects and options.test):
        raise InputError("For a detector, --test and --test-annotations go together.")
    with started(options, "train", SceneJob if detects else Job) as job:
        job, given = separated(job, options)
        folder, group, inner = job.folder, job.group, job.folder.part("evaluation")
        trainer, testing, evaluate = prepared(job, given, config, options)

        def manifest() -> dict[str, Any]:
            settings = {
                "method": config.recipe, "norm": config.threat.norm.name, "eps": config.eps,
                "options": config.options, **threat,
                "training": {name: getattr(config, name) for name in plain},
            }  # fmt: skip
            own = job.manifest(trainer.classifier, settings)
            own["identity"]["test data"] = testing.data_digest
            if isinstance(testing, SceneJob) and options.test:
                own["identity"]["test annotation file"] = testing.annotation_digest
            return own

        if not job.open(manifest):
            train(job, trainer)
            evaluate(inner)
            if group.leads:
                folder.write_table("history.csv", trainer.record.history)
                folder.finish(summary_of(job, trainer, inner.summary()))
                (folder.path / CHECKPOINT).unlink(missing_ok=True)
        if group.leads:
            write_report(folder)
            data, count = folder.manifest()["data"], folder.summary()["training_count"]
            say(f"Trained on {count} inputs of {data}")
            (print_detection if detects else print_evaluation)(inner, folder)
            say(f"Weights: {folder.path / WEIGHTS}")


def separated(job: Job, options: TrainOptions) -> tuple[Job, Job | None]:
    """The job on the images to learn from, and on those to judge on unless they are held out."""
    if isinstance(job, SceneJob):
        learned, judged = scenes_for_training((job.data, job.annotations), options.annotations)
        test = on_scenes(job, judged) if judged else None
        job = on_scenes(job, learned)
    else:
        data, held = for_training(job.data)
        labelled = held is not None and held.labels is not None
        job, test = job.with_data(data), job.with_data(held) if held and labelled else None
    if options.test:
        test = job.on(options.test, options.test_annotations)
        if test.data.labels is None and not isinstance(job, SceneJob):
            raise InputError(
                f"{options.test} has no labels; give class folders, a table or a .npz."
            )
    if test is None:
        return job, None
    data, rows = without_copies(job.data, test.data)
    if isinstance(job, SceneJob) and job.annotations:
        return on_scenes(job, (data, job.annotations.subset(rows))), test
    return job.with_data(data), test


def on_scenes(job: SceneJob, scenes: Scenes) -> Job:
    other = job.with_data(scenes[0])
    other.annotations = scenes[1]
    return other


def prepared(
    job: Job, given: Job | None, config: TrainingConfig, options: TrainOptions
) -> tuple[Trainer, Job, Callable[[RunFolder], None]]:
    """The trainer, the test data, and the closing evaluation on that."""
    place = job.group.rank, job.group.size
    if isinstance(job, SceneJob):
        tuner = DetectorTrainer(job.model, job.data, job.annotations, config, *place)
        scenes = given or job.on_rows(tuner.held_out)
        assert isinstance(scenes, SceneJob) and scenes.annotations
        scenes.annotations = scenes.annotations.labelled_for(*tuner.known_classes)
        runner = tuner.attack(scenes.data, scenes.annotations, STEPS_JUDGED)
        return tuner, scenes, lambda inner: detect_into(inner, scenes, runner, False, [])
    trainer = Trainer(job.model, Indexed.of(job.data, None), config, *place)
    testing = given or job.on_rows(trainer.held_out)
    threat = model_settings(options)
    plan = EvaluationConfig.resolve(options.norm, config.eps, 1, None, None, levels=None, **threat)
    return trainer, testing, lambda inner: evaluate_into(inner, testing, plan, overwrite=False)


def train(job: Job, trainer: Trainer) -> None:
    folder, group, steps = job.folder, job.group, trainer.loop.schedule.steps
    if group.share(lambda: folder.resumed and (folder.path / CHECKPOINT).exists()):
        restore_checkpoint(trainer, folder.path / CHECKPOINT)
    saved, show = time.monotonic(), job.options.progress if group.leads else False
    with progress_bar("Training", steps, show, trainer.loop.done) as advance, process_group(job):

        def progressed(count: int) -> None:
            nonlocal saved
            advance(count)
            epoch_ended = not trainer.loop.done % trainer.steps_per_epoch
            if group.leads and (
                epoch_ended or time.monotonic() > saved + SECONDS_BETWEEN_CHECKPOINTS
            ):
                folder.begin()
                if trainer.record.history:
                    save_weights(trainer, folder.path / WEIGHTS, job.names)
                save_checkpoint(trainer, folder.path / CHECKPOINT)
                saved = time.monotonic()
            if group.leads and epoch_ended:
                say(EPOCH.format(*trainer.record.history[-1].values()), stderr=True)
            group.check()

        trainer.run(progressed)
    if group.leads:  # A run that resumes after its last step has saved nothing yet.
        save_weights(trainer, folder.path / WEIGHTS, job.names)
    group.meet()
    Checkpoint(folder.path / WEIGHTS).load_into(trainer.network)


@contextmanager
def process_group(job: Job) -> Iterator[None]:
    if not isinstance(group := job.group, Workers):
        yield
        return
    backend = "nccl" if job.device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, store=group.store, rank=group.rank, world_size=group.size
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()


def summary_of(job: Job, trainer: Trainer, evaluation: dict[str, Any]) -> dict[str, Any]:
    record, shared = trainer.record, ("count", "clean_accuracy", *trainer.figures, "verdict")
    named = Diagnostics(unreadable=dict(job.data.unreadable)).of_inputs()
    return {
        **{key: evaluation[key] for key in shared if key in evaluation},
        "training_count": len(trainer.training),
        "augment": trainer.augment,
        "learning_rate": record.learning_rate,
        "best_epoch": record.best_epoch,
        "seconds": record.seconds,
        "history": record.history,
        "notes": list(dict.fromkeys(trainer.notes() + named + evaluation["notes"])),
    }
