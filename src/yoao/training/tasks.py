"""The trainer, for tags, regression, segmentation and encoders."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.adam import adam_pgd
from yoao.core.errors import InputError
from yoao.core.goals import NOT_FOOLED
from yoao.core.network import Network, set_mode
from yoao.core.oracle import Cost, Oracle
from yoao.core.problem import Problem, Verdicts
from yoao.core.samples import Samples, working_dtype
from yoao.core.task import Task
from yoao.core.threat import Threat
from yoao.data.indexed import Indexed
from yoao.losses.learner import Learner, for_task, request_of
from yoao.tasks.embedding import Embedding
from yoao.tasks.regression import Regression
from yoao.tasks.segmentation.task import Segmentation
from yoao.training import augment
from yoao.training.config import TrainingConfig
from yoao.training.trainer import Trainer

MAP_BATCH_SIZE = 16  # Each pixel is an example, and has its own logits.
STEPS_WATCHED = 10  # of the attack after each epoch
# A model has been trained if its loss is under this share of that with other inputs' truths.
TRAINED_SHARE, ROWS_TRIED = 0.75, 32


class TaskTrainer(Trainer):
    """Its accuracy is the task's own, or else the share of the inputs that are not fooled."""

    watched: str | None = None  # the metric that stands as accuracy

    def __init__(
        self, model: Any, data: Indexed, config: TrainingConfig, task: Task, rank: int = 0,
        size: int = 1,
    ) -> None:  # fmt: skip
        self.task, self.watched = task, self.watched or task.accuracy
        super().__init__(model, data, config, rank, size)
        self.half &= not isinstance(task, Regression)  # bfloat16 holds a value to three digits.

    def read_through(self, model: Any) -> tuple[Network, Learner]:
        network = self.task.network(model, self.config.threat.normalize, torch.device("cpu"))
        self.learner = for_task(network, self.task)
        return network, self.learner

    def is_trained(self, clean: float) -> bool:
        own = others = 0.0
        with self.classifier.borrowed(int(self.config.threat.seed)):
            for problem, truth in self._problems(self.training[:ROWS_TRIED]):
                own += float(self.learner.loss(problem.clean, truth).sum())
                others += float(self.learner.loss(problem.clean, truth.roll(1, 0)).sum())
        return own < TRAINED_SHARE * others

    def measure(self, attack: bool) -> tuple[float, float]:
        before, after = Counter[str](), Counter[str]()
        with self.classifier.borrowed(int(self.config.threat.seed)):
            for problem, _ in self._problems(self.held_out):
                output = problem.clean
                before.update(self._tally(problem, output))
                if attack and self.config.eps > 0:
                    points = adam_pgd(problem, steps=STEPS_WATCHED, early_stop=not self.watched)
                    output = problem.recall(points)
                after.update(self._tally(problem, output))
        return self._accuracy(before), self._accuracy(after)

    def check_labels(self, labels: Tensor) -> None:
        """The task does so, in each loss."""

    def _tally(self, problem: Problem, output: Tensor) -> dict[str, Any]:
        if self.watched:
            return self.task.tally(problem.goal, output)
        holds = (problem.goal.status(problem.clean) == NOT_FOOLED) & ~problem.goal.reached(output)
        return {"holding": holds.sum()}

    def _accuracy(self, totals: Any) -> float:
        if self.watched:
            return self.task.metrics(totals)[self.watched]
        return float(totals["holding"]) / len(self.held_out)

    def _problems(self, rows: list[int]) -> Iterator[tuple[Problem, Tensor]]:
        """For each batch of those rows, with its truth."""
        settings = self.config.threat
        for batch in torch.tensor(rows).split(self.config.batch_size):
            samples = self._read(batch.tolist())
            truth = self.learner.truth(samples.inputs, self.labels_of(samples))
            x, request = samples.inputs.flatten(1), request_of(truth)
            oracle = Oracle(self.classifier, samples.inputs.shape[1:], len(x))
            oracle.cost = Cost.zero(len(x), x.device)
            clean = oracle.outputs(x, request.places)
            goal = self.task.goal(clean, request)
            threat = Threat(x, settings.norm, self.config.eps, settings.bounds)
            verdicts = Verdicts.none(x, clean)
            yield Problem(oracle, goal, threat, clean, None, request.places, verdicts), truth

    def labels_of(self, samples: Samples) -> Tensor | None:
        return samples.labels


class MapTrainer(TaskTrainer):
    def augmented(self, samples: Samples) -> Samples:
        """The maps move with their images."""
        images, maps = samples.inputs, samples.labels
        if self.augment == "none" or maps is None:
            return samples
        maps = self.learner.truth(images, maps).view(len(images), 1, *images.shape[2:])
        both = augment.augmented(torch.cat([images, maps.to(images)], 1), self.augment)
        return Samples(both[:, :-1], both[:, -1].long())


class EncoderTrainer(TaskTrainer):
    """Each input's truth is its clean embedding by the model as it was given."""

    figures, watched = ("clean_cosine", "robust_cosine"), "cosine"

    def read_through(self, model: Any) -> tuple[Network, Learner]:
        normalize, cpu = self.config.threat.normalize, torch.device("cpu")
        self.original = self.task.network(deepcopy(model), normalize, cpu)
        return super().read_through(model)

    def is_trained(self, clean: float) -> bool:
        return True

    def labels_of(self, samples: Samples) -> Tensor:
        return self._embedded(self.in_own_units(samples.inputs) if self._ranged else samples.inputs)

    def _embedded(self, inputs: Tensor) -> Tensor:
        with self.original.borrowed(seed=0):
            return self.original(inputs.to(self.device, working_dtype(inputs)))

    def originals(self, data: Indexed) -> Tensor:
        batches = torch.arange(data.count).split(self.config.batch_size)
        return torch.cat(
            [self._embedded(data.read(rows.tolist()).inputs).cpu() for rows in batches]
        )

    def augmented(self, samples: Samples) -> Samples:
        samples = super().augmented(samples)
        return replace(samples, labels=self.labels_of(samples))

    def _samples(self, rows: list[int]) -> Samples:
        """The labels only hold the rows' places."""
        samples = self.data.read(rows)
        if samples.labels is not None:
            raise InputError("An encoder is held to its own embeddings; leave the labels out.")
        return Samples(samples.inputs, torch.tensor(rows))

    @contextmanager
    def _training(self) -> Iterator[None]:
        """In evaluation mode, as dropout and a batch's statistics would move the embeddings."""
        with super()._training():
            set_mode(self.model, False)
            yield


TRAINERS: dict[type[Task], type[TaskTrainer]] = {
    Segmentation: MapTrainer,
    Embedding: EncoderTrainer,
}


def suited(config: TrainingConfig, task: Task | None) -> TrainingConfig:
    """With the task's own defaults."""
    if isinstance(task, Regression) and config.augment == "auto":
        return replace(config, augment="none")  # A value may be a place or a direction.
    if isinstance(task, Segmentation) and config.usual_batch:
        return replace(config, batch_size=MAP_BATCH_SIZE)
    return config


def trainer_for(
    model: Any, data: Indexed, config: TrainingConfig, task: Task | None, rank: int, size: int
) -> Trainer:
    if task is None or task.classifies:
        return Trainer(model, data, config, rank, size)
    kinds = (kind for known, kind in TRAINERS.items() if isinstance(task, known))
    return next(kinds, TaskTrainer)(model, data, config, task, rank, size)
