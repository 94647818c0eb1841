"""Classification as a task, and its goal."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.errors import InputError
from yoao.core.goals import ALREADY_WRONG, INVALID, Goal, column, soft_maximum
from yoao.core.network import Model, Normalize
from yoao.core.oracle import Oracle
from yoao.core.outcome import Outcome
from yoao.core.outputs import spread
from yoao.core.problem import Problem
from yoao.core.result import Result
from yoao.core.samples import as_classes
from yoao.core.task import Request, Task
from yoao.tasks.classification.classifier import Classifier
from yoao.tasks.classification.labels import of_labels
from yoao.tasks.classification.normalization import better_normalization
from yoao.tasks.classification.quirks import allow_for_quirks, refuse_values

REGRESSOR = ", or if they are values, give task=Regression(tolerance) (--task regression)"
USUAL_ACCURACY = 0.7  # Under it, other normalisations are worth their passes in any job.
SURE_LOG_ODDS = -35  # Beyond this, the gradient of the cross-entropy rounds to 0.


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -math.inf)


@dataclass(frozen=True)
class ClassGoal(Goal):
    """Leave the class `labels`, or if `targets` is set, arrive at that class.

    `confidence` is a floor on the new class's probability.
    """

    labels: Tensor
    targets: Tensor | None = None
    confidence: float | None = None

    @property
    def targeted(self) -> bool:
        return self.targets is not None

    def gaps(self, output: Tensor) -> Tensor:
        """z_k − z_y for each class k, whatever the target. The label has no boundary."""
        return without(output - self.own_score(output)[:, None], self.labels)

    def own_score(self, output: Tensor) -> Tensor:
        return column(output, self.labels)

    def margin(self, output: Tensor, temperature: Tensor | None = None) -> Tensor:
        own = self.labels if self.targets is None else self.targets
        rivals = without(output, own)
        margin = column(output, own) - soft_maximum(rivals, temperature)
        margin = margin if self.targets is None else -margin
        if self.confidence:
            new = rivals.argmax(1) if self.targets is None else self.targets
            log_odds = column(output, new) - without(output, new).logsumexp(1)
            floor = math.log(self.confidence / (1 - self.confidence))
            margin = torch.maximum(margin, floor - log_odds)
        return self.guarded(margin)

    def loss(self, output: Tensor) -> Tensor:
        """The cross-entropy, or on very confident logits the log-odds, which point the same way."""
        if self.targets is not None:
            return -F.cross_entropy(output, self.targets, reduction="none")
        log_odds = without(output, self.labels).logsumexp(1) - self.own_score(output)
        cross_entropy = F.cross_entropy(output, self.labels, reduction="none")
        return cross_entropy.where(log_odds > SURE_LOG_ODDS, log_odds)

    def scale(self, clean: Tensor) -> Tensor:
        return spread(clean)

    def status(self, clean: Tensor) -> Tensor:
        """An input that is in its target class already is invalid."""
        wrong = clean.argmax(1) != self.labels
        valid = self.valid(clean)
        valid = valid if self.targets is None else valid & (wrong | (self.labels != self.targets))
        return (ALREADY_WRONG * wrong).where(valid, INVALID)

    def answers(self, clean: Tensor, final: Tensor) -> dict[str, Tensor]:
        before, after = (z.argmax(1).where(self.valid(clean), -1) for z in (clean, final))
        return {"label": self.labels, "clean_class": before, "predicted": after} | confidences(
            clean, final
        )

    def cache_key(self) -> Tensor:
        return self.labels


@dataclass(frozen=True)
class Classification(Task):
    """Without labels, the model's own classes serve."""

    classifies = True
    assumed: bool = False  # It was not named, so a model that looks otherwise is refused.

    def describe(self, targeted: bool) -> str:
        return "the target class" if targeted else "any other class"

    def checked(self, values: Tensor, role: str) -> Tensor:
        return as_classes(values, role)

    def goal(self, clean: Tensor, request: Request) -> ClassGoal:
        check_classes("label", request.labels, clean.shape[1])
        check_classes("target", request.targets, clean.shape[1])
        labels = clean.argmax(1) if request.labels is None else request.labels
        return ClassGoal(labels, request.targets, request.confidence)

    def network(
        self, model: Model, normalize: Normalize | None, device: torch.device
    ) -> Classifier:
        return Classifier(model, normalize, device)

    def examine(self, oracle: Oracle, x: Tensor, request: Request, thorough: bool) -> None:
        # A floor on confidence is a demand on the model's own output.
        known = request.labels is not None or not self.assumed
        try:
            allow_for_quirks(oracle, x, known, not request.confidence, thorough)
        except InputError as error:
            if self.assumed and str(error).startswith("The model returned ["):
                error.args = (f"{str(error)[:-1]}; if it is no classifier, name its `task`.",)
            raise

    def complete(self, outcome: Outcome, chunk: Problem, final: Tensor, thorough: bool) -> Outcome:
        samples, result, found = outcome.samples, outcome.result, outcome.diagnostics
        classifier, offset = chunk.oracle.network, result.clean_class - result.label
        assert isinstance(classifier, Classifier)
        classifier.check_single_score(chunk.clean)
        unknown = self.assumed and samples.labels is None and not classifier.gives_probabilities
        if unknown and classifier.single_score and not samples.start:
            refuse_values(chunk.clean[:, 1])
        for key, by in ("right", 0), ("right with -1", -1), ("right with 1", 1):
            found.add(key, int(((result.clean_class >= 0) & (offset == by)).sum()))
        found.add("is target", at_target := found["right"] - len(chunk.attackable()))
        found.add("not finite", -at_target)
        found.add("labelled", 0 if samples.labels is None else len(samples))
        found.classes = chunk.clean.shape[1]
        if classifier.labels_only:
            return of_labels(outcome)
        # Other normalisations make invalid images, and cost queries.
        if not samples.start and samples.labels is not None and not classifier.opaque:
            poor = found["right"] < len(samples) * (1 if thorough else USUAL_ACCURACY)
            found.tell("normalization", better_normalization(chunk, result.label) if poor else None)
        if not classifier.head:
            return outcome

        def output_at(x: Tensor) -> Tensor:
            with classifier.reading_its_own_output():
                return chunk.oracle.outputs(
                    x.nan_to_num(0, 0, 0).flatten(1).to(chunk.x), chunk.rows
                )

        def corrected(result: Result) -> Result:
            """The search read earlier scores, but a confidence is of the model's own output."""
            own: dict[str, Any] = confidences(clean, output_at(result.adversarial))
            return replace(result, **own).to(result.adversarial.device)

        clean = output_at(chunk.x)
        return replace(
            outcome, result=corrected(result), saved=outcome.saved and corrected(outcome.saved)
        )


def confidences(clean: Tensor, final: Tensor) -> dict[str, Tensor]:
    return {"clean_confidence": clean.softmax(1).amax(1), "confidence": final.softmax(1).amax(1)}


def check_classes(name: str, classes: Tensor | None, count: int) -> None:
    if classes is not None and len(classes) and int(classes.max()) >= count:
        raise InputError(
            f"There is a {name} {int(classes.max())}, but the model has {count} classes; "
            f"number them from 0 to {count - 1}{REGRESSOR * (count == 2)}."
        )
