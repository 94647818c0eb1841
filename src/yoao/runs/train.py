"""The training job: adversarial training, ending with an evaluation."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import distributed

from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.progress import progress_bar
from yoao.data.imageset import ImageSet, Truth
from yoao.data.outputs import CHECKPOINT, WEIGHTS
from yoao.data.overlap import without_copies
from yoao.data.scenes import scenes_for_training
from yoao.data.splits import for_training
from yoao.evaluation.config import EvaluationConfig
from yoao.models.weights import Checkpoint, with_weights
from yoao.runs.chunks import Done
from yoao.runs.detect import run_detection
from yoao.runs.distributed import LONGEST_WAIT, Workers, backend_for
from yoao.runs.evaluate import run_evaluation
from yoao.runs.job import Job
from yoao.runs.manifest import annotation_digest, manifest
from yoao.store.finished import Run
from yoao.tasks.embedding import Embedding
from yoao.training.checkpoints import restore_checkpoint, save_checkpoint, save_weights
from yoao.training.config import TrainingConfig
from yoao.training.detectors import STEPS_JUDGED, DetectorTrainer
from yoao.training.tasks import EncoderTrainer, suited, trainer_for
from yoao.training.trainer import Trainer

SECONDS_BETWEEN_CHECKPOINTS = 300  # and one at the end of each epoch
SCHEDULE = "epochs", "batch_size", "learning_rate", "weight_decay", "augment", "held_out"
MODEL_SETTINGS = "bounds", "normalize", "precision", "seed"
EpochEnded = Callable[[dict[str, float]], None]


def run_training(
    job: Job, config: TrainingConfig, test: Job | None, ended: EpochEnded = lambda epoch: None
) -> Done:
    """The model ends with its best weights, also where the folder's run was finished already."""
    given, (job, test) = test, separated(job, test)
    folder, group, config = job.folder, job.group, suited(config, job.task)
    threat = {name: getattr(config.threat, name) for name in MODEL_SETTINGS}
    resolved = job.resolved(config.threat)
    if resolved.extras:
        raise InputError("Training takes no further inputs; make them features of the model.")
    config = replace(config, threat=replace(config.threat, features=resolved.features))
    if ranges := resolved.features and resolved.features.ranges:
        threat["bounds"] = tuple(end.tolist() for end in ranges)
    trainer, testing, evaluate = prepared(job, test, config, threat)

    def identity() -> dict[str, Any]:
        annotated = job.config.detects and given
        own = {"test annotation file": annotation_digest(testing)} if annotated else {}
        return {"test data": testing.data_digest} | own

    settings = {
        "method": config.recipe, "norm": config.threat.norm.name, "eps": config.eps,
        "options": config.options, **threat,
        "training": {name: getattr(config, name) for name in SCHEDULE},
    }  # fmt: skip
    described = partial(manifest, job, trainer.classifier, settings, identity)
    if not folder:
        train(job, trainer, ended)
        summary = summary_of(job, trainer, (judged := evaluate()).run.summary)
        return replace(judged, held=Run(described(), summary, parts={"evaluation": judged.run}))
    if job.open(described):
        if not job.config.files:  # The command has no more use for its model.
            Checkpoint(folder.path / WEIGHTS).load_into(trainer.network)
        return Done(folder, testing.data)
    with undone_on_failure(trainer):
        train(job, trainer, ended)
        Checkpoint(folder.path / WEIGHTS).load_into(trainer.network)
        judged = evaluate()
        if group.leads:
            folder.write_table("history.csv", trainer.record.history)
            folder.finish(summary_of(job, trainer, folder.part("evaluation").summary()))
            (folder.path / CHECKPOINT).unlink(missing_ok=True)
    return replace(judged, folder=folder)


@contextmanager
def undone_on_failure(trainer: Trainer) -> Iterator[None]:
    """A stored run knows its model by the first weights, so only those can go on with it."""
    first = trainer.weights()
    try:
        yield
    except BaseException:
        with_weights(trainer.network, first)
        raise


def separated(job: Job, test: Job | None) -> tuple[Job, Job | None]:
    """The job on the images to learn from, and on those to judge on unless they are held out."""

    def can_judge(data: ImageSet) -> bool:
        return isinstance(job.task, Embedding) or data.labels is not None or bool(data.truth)

    if job.config.detects:
        learned, judged = scenes_for_training((job.data, job.annotations), job.label_source)
        job, test = job.with_data(*learned), test or (job.with_data(*judged) if judged else None)
    elif test and not can_judge(test.data):
        raise InputError(f"{test.data_title} has no labels; give class folders, a table or a .npz.")
    elif isinstance(job.data, ImageSet):
        data, held = for_training(job.data)
        own = job.with_data(held) if held and can_judge(held) else None
        job, test = job.with_data(data), test or own
    if test is None:
        return job, None
    data, rows = without_copies(job.data, test.data)
    return job.with_data(data, job.annotations and job.annotations.subset(rows)), test


def prepared(
    job: Job, test: Job | None, config: TrainingConfig, threat: dict[str, Any]
) -> tuple[Trainer, Job, Callable[[], Done]]:
    """The trainer, the job on the test data, and the closing evaluation that it runs."""
    place, inner = (job.group.rank, job.group.size), job.folder and job.folder.part("evaluation")
    if job.config.detects:
        tuner = DetectorTrainer(job.model, job.data, job.annotations, config, *place)
        scenes = (test or job.on_rows(tuner.held_out)).part("detect", inner)
        if not scenes.annotations:
            raise InputError("A detector's test data needs annotations; give them with it.")
        scenes.annotations = scenes.annotations.labelled_for(*tuner.known_classes)
        runner = tuner.attack(scenes.data, scenes.annotations, STEPS_JUDGED)
        return tuner, scenes, partial(run_detection, scenes, runner.settings, runner.task)
    trainer = trainer_for(job.model, job.indexed, config, job.task, *place)
    testing = test or job.on_rows(trainer.held_out)
    if isinstance(trainer, EncoderTrainer):
        testing = held_to_original(testing, trainer)
    testing, norm = testing.part("evaluate", inner), config.threat.norm.name
    plan = EvaluationConfig.resolve(
        norm, config.eps, 1, None, None, levels=None, task=job.task, **threat
    )
    return trainer, testing, partial(run_evaluation, testing, plan)


def held_to_original(test: Job, trainer: EncoderTrainer) -> Job:
    """By its own embeddings, an encoder that gives one for everything would be robust."""
    embeddings = trainer.originals(data := test.indexed)
    if isinstance(test.data, ImageSet):
        # They follow from the model and the images, which identify the run already.
        truth = replace(Truth.of(embeddings), source=lambda row: b"")
        return test.with_data(replace(test.data, labels=None, truth=truth))
    other = test.on(data.read(range(data.count)).inputs, embeddings)
    other.data_title = test.data_title
    return other


def train(job: Job, trainer: Trainer, ended: EpochEnded) -> None:
    folder, group, loop = job.folder, job.group, trainer.loop
    if folder and group.share(lambda: folder.resumed and (folder.path / CHECKPOINT).exists()):
        restore_checkpoint(trainer, folder.path / CHECKPOINT)
    saved, bar = (
        time.monotonic(),
        progress_bar("Training", loop.schedule.steps, job.progress, loop.done),
    )
    with bar as advance, process_group(job):

        def progressed(count: int) -> None:
            nonlocal saved
            advance(count)
            epoch_ended = not loop.done % trainer.steps_per_epoch
            due = epoch_ended or time.monotonic() > saved + SECONDS_BETWEEN_CHECKPOINTS
            if folder and group.leads and due:
                folder.begin()
                if trainer.record.history:
                    save_weights(trainer, folder.path / WEIGHTS, job.names)
                save_checkpoint(trainer, folder.path / CHECKPOINT)
                saved = time.monotonic()
            if group.leads and epoch_ended:
                ended(trainer.record.history[-1])
            group.check()

        trainer.run(progressed)
    if folder and group.leads:  # A run that resumes after its last step has saved nothing yet.
        save_weights(trainer, folder.path / WEIGHTS, job.names)
    group.meet()


@contextmanager
def process_group(job: Job) -> Iterator[None]:
    if not isinstance(group := job.group, Workers):
        yield
        return
    distributed.init_process_group(
        backend_for(job.device), store=group.store, rank=group.rank, world_size=group.size,
        timeout=LONGEST_WAIT,
    )  # fmt: skip
    try:
        yield
    finally:
        distributed.destroy_process_group()


def summary_of(job: Job, trainer: Trainer, evaluation: Mapping[str, Any]) -> dict[str, Any]:
    record, shared = trainer.record, ("count", "clean_accuracy", *trainer.figures, "verdict")
    named = Diagnostics(unreadable=dict(getattr(job.data, "unreadable", {}))).of_inputs()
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
