"""A segmenter as a function to logits at the input's own size, whatever it returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.core.errors import InputError
from yoao.core.network import Network
from yoao.core.norms import TINY
from yoao.core.outputs import are_probabilities
from yoao.tasks.classification.softmax import LastSquash

ENLARGEMENTS = {1: "linear", 2: "bilinear", 3: "trilinear"}  # by the number of spatial axes
RULED_OUT = -1e4  # in place of a logit of −∞


class Segmenter(Network):
    """Its output is (rows, classes × pixels). One score for each pixel is taken as two classes."""

    _gives_probabilities: bool | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        size = inputs.shape[2:]
        if len(size) not in ENLARGEMENTS:
            raise InputError(
                f"The inputs have shape {tuple(inputs.shape)}; to segment, pass (batch, channels, "
                "height, width)."
            )
        logits = self._logits(inputs).to(inputs.dtype)
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if logits.shape[2:] != size:
            logits = F.interpolate(logits, size, mode=ENLARGEMENTS[len(size)])
        return logits.flatten(1)

    def read(self, inputs: Tensor) -> Tensor:
        return find_maps(self.model(inputs), inputs.shape)

    def _logits(self, inputs: Tensor) -> Tensor:
        if self._gives_probabilities is False:
            return self.answer(inputs)
        with LastSquash() as squash:
            scores = self.answer(inputs)
        if self._gives_probabilities is None:
            self._learn(scores, inputs.shape[2:])
        if not self._gives_probabilities:
            return scores
        if squash.last and squash.last[1].shape == scores.shape and squash.last[1].equal(scores):
            return squash.last[0].clamp(min=RULED_OUT)
        return scores.logit(1e-7) if scores.shape[1] == 1 else scores.clamp(min=TINY).log()

    def _learn(self, scores: Tensor, size: torch.Size) -> None:
        single = scores.shape[1] == 1
        within = bool(((scores >= 0) & (scores <= 1)).all())
        summing = are_probabilities(scores.movedim(1, -1).flatten(0, -2))
        self._gives_probabilities = within and (single or summing)
        if single:
            split = "a probability of 0.5" if within else "zero"
            self.notes[f"The model has one output, taken as two classes split at {split}."] = None
        if scores.shape[2:] != size:
            theirs, ours = (" x ".join(map(str, sides)) for sides in (scores.shape[2:], size))
            self.notes[f"The model's maps are {theirs}, and were interpolated to {ours}."] = None


def find_maps(output: Any, shape: torch.Size) -> Tensor:
    """The (rows, classes, height, width) tensor in what a model returned for inputs of `shape`."""
    if isinstance(output, Mapping):  # transformers' name, and torchvision's
        named = [output[name] for name in ("logits", "out") if name in output]
        parts = named or [part for name, part in output.items() if "aux" not in str(name)]
    else:  # Of several, the first is the main head's, and the others are auxiliary.
        output = getattr(output, "logits", output)
        parts = list(output[:1]) if isinstance(output, tuple | list) else [output]
    if len(parts) == 1 and isinstance(maps := parts[0], Tensor) and maps.is_floating_point():
        size = shape[2:]
        if maps.shape[1:] == size:
            maps = maps[:, None]
        elif maps.shape[1:-1] == size != maps.shape[2:]:
            maps = maps.movedim(-1, 1)
        if maps.ndim == len(shape) and len(maps) == shape[0] and maps.shape[2:].numel() > 1:
            return maps
    seen = [tuple(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts]
    raise InputError(
        f"The model returned {seen} for inputs of shape {tuple(shape)}; to segment, it must return "
        "one tensor of scores, of shape (batch, classes, height, width)."
    )
