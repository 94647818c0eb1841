"""Quick tests, on a few inputs, that a model gives class scores, and of the steps behind them."""

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.oracle import Oracle
from yoao.core.repeatability import REPEATS, ROWS, check_repeatable
from yoao.tasks.classification.classifier import Classifier
from yoao.tasks.classification.heads import Taps, Unsquash, find_head

FEWEST_FEATURES = 32  # Under that, a row of unit length is more likely a cosine classifier's.
FEWEST_RECTIFIED = 256  # So many logits always have a negative one among them.
FEWEST_VALUES, LARGEST_LOGIT = 4, 25
HEAD_NOTE = (
    "The model ends in a step that keeps the order of its scores, so the search read the scores "
    "before it. Every verdict is from the model's own output."
)


def allow_for_quirks(
    oracle: Oracle, x: Tensor, labelled: bool, find_heads: bool, thorough: bool
) -> None:
    classifier, x = oracle.network, x[: min(ROWS, oracle.batch_size)]
    assert isinstance(classifier, Classifier)
    rows = torch.arange(len(x), device=x.device)

    def answer(x: Tensor) -> Tensor:
        oracle.cost.charge(rows)
        return classifier.answer(oracle.batch(x))

    with Taps((len(x),)) as taps:
        first = oracle.draw(x, rows)
    if not classifier.single_score and not classifier.head:
        if not labelled:
            refuse_other_tasks(first, taps)
        if find_heads and not classifier.opaque:
            classifier.head = find_head(answer, x, first, taps)
            if classifier.is_scripted and not (classifier.head or classifier.gives_probabilities):
                classifier.head = Unsquash.of(first)
        if classifier.head:
            classifier.notes[HEAD_NOTE], first = None, oracle.draw(x, rows)
    if not classifier.randomised:
        check_repeatable(oracle, x, first, REPEATS * thorough)


def refuse_other_tasks(scores: Tensor, taps: Taps) -> None:
    """For inputs without labels, where only the output can show that its rows are no classes."""
    sigmoids = (z.sigmoid().to(scores) for name, z in taps.found if name == "sigmoid")
    if any(p.shape == scores.shape and p.allclose(scores, equal_nan=True) for p in sigmoids):
        raise InputError(
            "Each of the model's outputs is a probability of its own, as in a multi-label model, "
            "so say what it is: task=Multilabel() (--task multilabel), or if it is a classifier "
            "all the same, give labels or task=Classification()."
        )
    unit_length = ((scores.norm(dim=1) - 1).abs() < 1e-2).all() and scores.min() < 0
    if scores.shape[1] >= FEWEST_FEATURES and unit_length:
        raise InputError(
            "The model returns rows of unit length, as an embedding model does, so say what it is: "
            "task=Embedding() (--task embedding), or if they are class scores all the same, give "
            "labels or task=Classification()."
        )
    rectified = scores.min() >= 0 and (scores != scores.round()).any()
    if scores.shape[1] >= FEWEST_RECTIFIED and rectified:
        raise InputError(
            f"None of the model's {scores.shape[1]} outputs is negative, as with features after a "
            "ReLU, so say what it is: task=Embedding() (--task embedding), or if they are class "
            "scores all the same, give labels or task=Classification()."
        )


def refuse_values(scores: Tensor) -> None:
    """For one score for each input, without labels. A logit would come near 0, or pass it."""
    scores = scores[scores.isfinite()]
    if len(scores) < FEWEST_VALUES or not (scores.min() > 2 or scores.max() < -2):
        return
    if scores.abs().median() > min(LARGEST_LOGIT, 4 * float(scores.std())):
        raise InputError(
            f"The model's one output runs from {scores.min():.4g} to {scores.max():.4g}, like a "
            "value rather than a logit, so say what it is: task=Regression(tolerance) (--task "
            "regression), or give labels or task=Classification()."
        )
