"""A classifier as a function from a batch of inputs to logits, whatever it returns."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.network import Network
from yoao.core.other_tasks import call_as_classifier
from yoao.core.outputs import (
    are_probabilities,
    as_tensors,
    contenders,
    find_labels,
    find_scores,
    spread,
)
from yoao.tasks.classification.heads import Head, Unsquash
from yoao.tasks.classification.softmax import LastSquash

# A model that returns labels does not show how many there are. Room is left for so many, or for so
# many times the highest of its first answers.
LABEL_ROOM, LABEL_HEADROOM, HIGHEST_LABEL = 1024, 4, 2**16


def as_logits(scores: Tensor, dtype: torch.dtype) -> Tensor:
    # Models rule classes out with −∞.
    logits = scores.to(dtype).masked_fill(scores.isneginf(), -1e9)
    return logits if logits.shape[1] > 1 else torch.cat([torch.zeros_like(logits), logits], 1)


class Classifier(Network):
    head: Head | Unsquash | None = None
    single_score = False
    averages = False  # several softmaxes
    _label_room = 0
    _gives_probabilities: bool | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        dtype, first = inputs.dtype, self._gives_probabilities is None
        if self.head:
            return as_logits(self.head.logits(self.answer, inputs), dtype)
        if not (first or self._gives_probabilities):
            return as_logits(self.answer(inputs), dtype)
        with LastSquash() as squash:
            scores = self.answer(inputs)
        logits = squash.input_of(scores)
        if first:
            self.averages = logits is None and len(squash.members(scores.shape)) > 1
            self._learn(scores, logits is not None)
        if self._gives_probabilities:
            scores = squash.logarithms(scores.to(dtype)) if logits is None else logits
        return as_logits(scores, dtype)

    def read(self, inputs: Tensor) -> Tensor:
        given = self.model(inputs) if self.called else call_as_classifier(self.model, inputs)
        output = as_tensors(given, inputs.device)
        labels = find_labels(output, len(inputs))
        if output is not given or labels is not None:
            self.opaque = True
        return find_scores(output, len(inputs)) if labels is None else self._one_hot(labels)

    def _one_hot(self, labels: Tensor) -> Tensor:
        """Logits of 1 for the class that the model gave, and of 0 for the others."""
        least, most = (int(label) for label in labels.aminmax())
        if not self.labels_only:
            named = len(getattr(self.model, "class_names", None) or ())
            room = max(LABEL_ROOM, LABEL_HEADROOM * min(most, HIGHEST_LABEL))
            self.labels_only, self._label_room = True, max(named, 2) if named else room
        if least < 0 or most >= self._label_room:
            raise InputError(
                f"The model returned the label {least if least < 0 else most}; number its classes "
                "from 0, with one of them for any refusal, and if there are over a thousand, list "
                "them all in its attribute `class_names`."
            )
        return torch.nn.functional.one_hot(labels, self._label_room).float()

    @contextmanager
    def reading_its_own_output(self) -> Iterator[None]:
        head, self.head = self.head, None
        yield
        self.head = head

    def guard(self, clean: Tensor) -> Tensor:
        eps = torch.finfo(self._output_dtype).eps
        # Nearer logits than this can give equal probabilities.
        floor = 4 * eps if self._gives_probabilities else 0
        rounding = self.resolution * spread(clean) + 2 * eps * contenders(clean)
        return self.rounding * rounding + floor

    @property
    def gives_probabilities(self) -> bool:
        return bool(self._gives_probabilities)

    def check_single_score(self, clean: Tensor) -> None:
        scores = clean[clean.isfinite().all(1), 1]
        unclear = self.single_score and not self._gives_probabilities and len(scores) >= 8
        if unclear and scores.min() >= 0 and scores.max() <= 1:
            raise InputError(
                "The model's one output is always between 0 and 1, so it may be a probability or "
                "a logit; wrap it to return two logits, such as torch.cat([0 * z, z], dim=1)."
            )

    def _learn(self, scores: Tensor, squashed: bool) -> None:
        if self.labels_only:
            self._gives_probabilities = False
            return
        self.single_score = scores.shape[1] == 1
        exact = torch.finfo(scores.dtype).bits >= 32  # In half precision, any large logit is whole.
        whole = self.single_score and exact and (scores == scores.round().abs()).all()
        if whole and scores.max() > 1:
            raise InputError(
                "The model's one output is a whole number, so it may be a class or a logit; return "
                "classes as integers, or two logits, such as torch.cat([0 * z, z], dim=1)."
            )
        if self.averages:  # An ensemble may give the sum of its members' shares, or percentages.
            scores = scores / scores.detach().sum(1).nanmedian().abs()
        self._gives_probabilities = are_probabilities(scores) or (self.single_score and squashed)
        if self.single_score:
            split = "a probability of 0.5" if squashed else "zero"
            self.notes[f"The model has one output, taken as two classes split at {split}."] = None
        elif self._gives_probabilities:
            used = (
                "the logits before its softmax were used."
                if squashed
                else "their logarithms were used; return logits if confident inputs are not fooled."
            )
            self.notes[f"The model returns probabilities, so {used}"] = None
