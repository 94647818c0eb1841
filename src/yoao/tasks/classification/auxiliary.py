"""Auxiliary heads: further logits that a network such as GoogLeNet returns while it trains."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core.network import Model
from yoao.tasks.classification.classifier import Classifier, as_logits


def split_heads(output: Any) -> tuple[Any, list[Tensor]]:
    """The main output, and the auxiliary ones: those so named, or in a tuple, after the first."""
    named = output._asdict() if hasattr(output, "_asdict") else output
    if isinstance(named, Mapping):
        main = {name: part for name, part in named.items() if "aux" not in str(name).lower()}
        heads = flattened([part for name, part in named.items() if name not in main])
        return (main, heads) if main and heads else (output, [])
    if isinstance(output, tuple | list) and len(parts := flattened(output)) > 1:
        heads = [part for part in parts[1:] if part.shape == parts[0].shape]
        return (parts[0] if heads else output), heads
    return output, []


def flattened(parts: Any) -> list[Tensor]:
    if isinstance(parts, tuple | list):
        return [tensor for part in parts for tensor in flattened(part)]
    return [parts] if isinstance(parts, Tensor) and parts.is_floating_point() else []


class MainHead(nn.Module):
    """The model without its auxiliary heads, whose last outputs it keeps."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.others = model, list[Tensor]()

    def forward(self, inputs: Tensor) -> Any:
        main, self.others = split_heads(self.model(inputs))
        return main


def logits_of_each_head(classifier: Classifier, inputs: Tensor) -> list[Tensor]:
    """The main head's come first. The others are taken to give the same kind of score."""
    classifier.model = split = MainHead(classifier.model)
    try:
        main = classifier(inputs)
    finally:
        classifier.model = split.model
    scores = [head.reshape(len(head), -1).to(main.dtype) for head in split.others if head.ndim]
    if classifier.gives_probabilities:
        tiny = torch.finfo(main.dtype).tiny
        scores = [p.logit(1e-7) if p.shape[1] == 1 else p.clamp(min=tiny).log() for p in scores]
    others = (as_logits(head, main.dtype) for head in scores)
    return [main, *(logits for logits in others if logits.shape == main.shape)]
