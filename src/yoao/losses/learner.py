"""A model with a task other than classification, as the recipes take it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.errors import InputError
from yoao.core.network import Model, Network
from yoao.core.norms import TINY, dot
from yoao.core.oracle import Cost, Oracle
from yoao.core.samples import Samples, working_dtype
from yoao.core.task import Request, Task
from yoao.tasks.embedding import Embedding
from yoao.tasks.multilabel import Multilabel
from yoao.tasks.own_loss import HigherLoss
from yoao.tasks.regression import Regression
from yoao.tasks.segmentation.goal import IGNORED, by_class
from yoao.tasks.segmentation.task import Segmentation


@dataclass(frozen=True)
class Learner(ABC):
    """A network, and its task's loss for each row."""

    network: Network
    task: Task

    def __call__(self, images: Tensor) -> Tensor:
        return self.network(images.to(working_dtype(images)))

    def truth(self, images: Tensor, labels: Any) -> Tensor:
        """The labels, checked and in the form that the task's goals take."""
        if (truth := Samples.checked(images, labels, self.task.read_truth).labels) is None:
            raise InputError(f"A loss for {self.task.title} needs each input's truth; pass it.")
        oracle = Oracle(self.network, images.shape[1:], len(images))
        oracle.cost = Cost.zero(len(images), images.device)
        prepared = self.task.prepared(oracle, request_of(truth.to(images.device, copy=True))).labels
        assert prepared is not None
        return prepared

    @abstractmethod
    def loss(self, output: Tensor, truth: Tensor) -> Tensor: ...

    @abstractmethod
    def divergence(self, output: Tensor, other: Tensor, truth: Tensor) -> Tensor:
        """How far the `other` output has moved, for TRADES."""


class TagLearner(Learner):
    """The mean binary cross-entropy of the tags that are known."""

    def loss(self, output: Tensor, truth: Tensor) -> Tensor:
        known, tags = fitting(output, truth)
        return mean_of(F.binary_cross_entropy_with_logits(output, tags, reduction="none"), known)

    def divergence(self, output: Tensor, other: Tensor, truth: Tensor) -> Tensor:
        p, q = (torch.stack([torch.zeros_like(z), z], 1) for z in (output, other))
        return divergence(p, q).mean(1)


class ValueLearner(Learner):
    """The mean squared error of the values that are known."""

    def loss(self, output: Tensor, truth: Tensor) -> Tensor:
        known, values = fitting(output, truth)
        return mean_of((output - values).square(), known)

    def divergence(self, output: Tensor, other: Tensor, truth: Tensor) -> Tensor:
        return (other - output).square().mean(1)


class MapLearner(Learner):
    """The mean cross-entropy of the pixels that count."""

    def loss(self, output: Tensor, truth: Tensor) -> Tensor:
        logits = by_class(output, truth)
        Segmentation.check_classes("label", truth, logits.shape[1])
        return mean_of(
            F.cross_entropy(logits, truth, ignore_index=IGNORED, reduction="none"), truth != IGNORED
        )

    def divergence(self, output: Tensor, other: Tensor, truth: Tensor) -> Tensor:
        apart = divergence(by_class(output, truth), by_class(other, truth))
        return mean_of(apart, truth != IGNORED)


class EmbeddingLearner(Learner):
    """FARE (Schlarmann et al. 2024): the squared distance from the original model's embedding of
    the clean input, which is the truth. Here it is a share of that embedding's squared length."""

    def truth(self, images: Tensor, labels: Any) -> Tensor:
        if getattr(labels, "ndim", None) != 2:
            raise InputError(
                "An encoder's loss needs the original model's embeddings of the clean inputs, "
                "(N, D), as its labels."
            )
        return super().truth(images, labels)

    def loss(self, output: Tensor, truth: Tensor) -> Tensor:
        return self.divergence(truth := fitting(output, truth)[1], output, truth)

    def divergence(self, output: Tensor, other: Tensor, truth: Tensor) -> Tensor:
        return dot(other - output, other - output) / dot(truth, truth).clamp(min=TINY)


LEARNERS: dict[type[Task], type[Learner]] = {
    Multilabel: TagLearner,
    Regression: ValueLearner,
    Segmentation: MapLearner,
    Embedding: EmbeddingLearner,
}


def for_task(model: Model, task: Task) -> Learner:
    """The model in the form that makes a recipe use the task's own loss.

    Example:
        >>> learner = yoao.losses.for_task(model, Segmentation())
        >>> loss = yoao.losses.once(learner, images, maps, eps=4 / 255)
    """
    kind = next((kind for known, kind in LEARNERS.items() if isinstance(task, known)), None)
    if kind is None:
        raise InputError(
            f"There is no training loss for {task!r}; choose from classification, "
            f"{', '.join(known.__name__.lower() for known in LEARNERS)}."
        )
    own = model if isinstance(model, Network) else task.network(model, None, torch.device("cpu"))
    return kind(own, task)


@dataclass(frozen=True)
class LearnersLoss(HigherLoss):
    """What a recipe's attack raises is the loss that training then lowers."""

    learner: Learner
    truth: Tensor

    def gaps(self, output: Tensor) -> Tensor:
        return super().gaps(self.loss(output)[:, None])

    def loss(self, output: Tensor) -> Tensor:
        return self.learner.loss(output, self.truth)


def request_of(truth: Tensor) -> Request:
    return Request(torch.arange(len(truth), device=truth.device), truth)


def fitting(output: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Which entries of the truth are known, and the truth with 0 for the others."""
    if truth.shape != output.shape:
        raise InputError(
            f"The labels have {truth[0].numel()} entries for each input, and the model's output "
            f"{output.shape[1]}; give one for each output."
        )
    return ~truth.isnan(), truth.nan_to_num(0).to(output)


def mean_of(values: Tensor, counted: Tensor) -> Tensor:
    return (values * counted).sum(1) / counted.sum(1).clamp(min=1)


def divergence(logits: Tensor, other: Tensor) -> Tensor:
    """Kullback and Leibler's, of the classes along the second axis."""
    p, q = logits.log_softmax(1), other.log_softmax(1)
    return F.kl_div(q, p, reduction="none", log_target=True).sum(1)
