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
from yoao.cli.job import J, Job, model_settings, started
from yoao.cli.options import TrainOptions
from yoao.cli.scene_job import SceneJob
from yoao.cli.terminal import say
from yoao.data.indexed import Indexed
from yoao.errors import InputError
from yoao.evaluation.plan import Plan
from yoao.findings import Findings
from yoao.progress import progress_bar
from yoao.report.training import write_training_report
from yoao.store.run_folder import CHECKPOINT, WEIGHTS, RunFolder
from yoao.store.tensors import read_tensors, write_tensors
from yoao.team import Workers
from yoao.training.checkpoints import restore_checkpoint, save_checkpoint
from yoao.training.course import Course
from yoao.training.detectors import STEPS_JUDGED, DetectorTrainer
from yoao.training.trainer import Trainer

SECONDS_BETWEEN_CHECKPOINTS = 300  # and one at the end of each epoch
EPOCH = "Epoch {}: loss {:.3f}, clean {:.1%}, robust {:.1%}"


def run_train(options: TrainOptions) -> None:
    threat, detects = model_settings(options), options.annotations is not None
    plain = "epochs", "batch_size", "learning_rate", "weight_decay", "augment", "held_out"
    course = Course.resolve(
        options.recipe, options.norm, options.eps, values.parse_options(options.options), threat,
        detects, **{name: getattr(options, name) for name in plain},
    )  # fmt: skip
    course = replace(course, new_head=bool(options.classes) and not options.from_scratch)
    if bool(options.test_annotations) != bool(detects and options.test):
        raise InputError("For a detector, --test and --test-annotations go together.")
    with started(options, "train", SceneJob if detects else Job) as job:
        folder, team, inner = job.folder, job.team, RunFolder(job.folder.path / "evaluation")
        trainer, testing, evaluate = prepared(job, course, options)
        if team.leads:
            settings = {
                "method": course.recipe, "norm": course.threat.norm.name, "eps": course.eps,
                "options": course.options, **threat,
                "training": {name: getattr(course, name) for name in plain},
            }  # fmt: skip
            manifest = job.manifest(trainer.classifier, settings)
            manifest["identity"]["test data"] = testing.data_digest
            folder.open(manifest, options.overwrite)
        if not team.share(lambda: folder.finished):
            train(job, trainer)
            evaluate(inner)
            if team.leads:
                folder.write_table("history.csv", trainer.record.history)
                folder.finish(summary_of(job, trainer, inner.summary()))
                (folder.path / CHECKPOINT).unlink(missing_ok=True)
        if team.leads:
            write_training_report(folder)
            (print_detection if detects else print_evaluation)(inner, folder)
            say(f"Weights: {folder.path / WEIGHTS}")


def prepared(
    job: Job, course: Course, options: TrainOptions
) -> tuple[Trainer, Job, Callable[[RunFolder], None]]:
    """The trainer, the test data, and the closing evaluation on that."""

    def test_data(trainer: Trainer, job: J) -> J:
        given = options.test and job.on(options.test, options.test_annotations)
        return given or job.on_rows(trainer.held_out)

    place = job.team.rank, job.team.size
    if isinstance(job, SceneJob):
        tuner = DetectorTrainer(job.model, job.data, job.annotations, course, *place)
        scenes = test_data(tuner, job)
        assert scenes.annotations
        scenes.annotations = scenes.annotations.labelled_for(*tuner.known_classes)
        runner = tuner.attack(scenes.data, scenes.annotations, STEPS_JUDGED)
        return tuner, scenes, lambda inner: detect_into(inner, scenes, runner, False, [])
    trainer = Trainer(job.model, Indexed.of(job.data, None), course, *place)
    if (testing := test_data(trainer, job)).data.labels is None:
        raise InputError(f"{options.test} has no labels; give class folders, a table or a .npz.")
    threat = model_settings(options)
    plan = Plan.resolve(options.norm, course.eps, 1, None, None, levels=None, **threat)
    return trainer, testing, lambda inner: evaluate_into(inner, testing, plan, overwrite=False)


def train(job: Job, trainer: Trainer) -> None:
    folder, team, steps = job.folder, job.team, trainer.loop.schedule.steps
    if team.share(lambda: folder.resumed and (folder.path / CHECKPOINT).exists()):
        restore_checkpoint(trainer, folder.path / CHECKPOINT)
    saved, show = time.monotonic(), job.options.progress if team.leads else False
    with progress_bar("Training", steps, show, trainer.loop.done) as advance, process_group(job):

        def progressed(count: int) -> None:
            nonlocal saved
            advance(count)
            epoch_ended = not trainer.loop.done % trainer.steps_per_epoch
            if team.leads and (
                epoch_ended or time.monotonic() > saved + SECONDS_BETWEEN_CHECKPOINTS
            ):
                folder.begin()
                if trainer.record.history:
                    write_tensors(folder.path / WEIGHTS, trainer.best)
                save_checkpoint(trainer, folder.path / CHECKPOINT)
                saved = time.monotonic()
            if team.leads and epoch_ended:
                say(EPOCH.format(*trainer.record.history[-1].values()), stderr=True)
            team.check()

        trainer.run(progressed)
    team.meet()
    trainer.network.load_state_dict(read_tensors(folder.path / WEIGHTS)[0])


@contextmanager
def process_group(job: Job) -> Iterator[None]:
    if not isinstance(team := job.team, Workers):
        yield
        return
    backend = "nccl" if job.device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=team.store, rank=team.rank, world_size=team.size)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def summary_of(job: Job, trainer: Trainer, evaluation: dict[str, Any]) -> dict[str, Any]:
    record, shared = trainer.record, ("count", "clean_accuracy", *trainer.figures, "verdict")
    named = Findings(unreadable=dict(job.data.unreadable)).of_inputs()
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
