"""A run of consecutive inputs."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from yoao.core.errors import InputError, brief

ReadTruth = Callable[[Any], Tensor]  # checks a batch of labels, as some task has them


@dataclass(frozen=True)
class Samples:
    inputs: Tensor
    labels: Tensor | None  # class indices, or another task's truth
    start: int = 0  # the first one's place among all the inputs

    @classmethod
    def checked(cls, inputs: Any, labels: Any, truth: ReadTruth | None = None) -> "Samples":
        inputs = as_tensor(inputs, "inputs")
        if not inputs.is_floating_point():
            raise InputError(
                f"The inputs are {inputs.dtype}, which cannot hold a perturbation; "
                "pass floating-point pixels, such as images / 255, or features.float()."
            )
        if inputs.ndim < 2 or not inputs.numel():
            raise InputError(
                f"The inputs have shape {tuple(inputs.shape)}; pass a batch of at least one input."
            )
        if labels is None:
            return cls(inputs, None)
        labels = truth(labels) if truth else as_classes(labels, "labels")
        if len(labels) != len(inputs):
            raise InputError(
                f"There are {len(labels)} labels for inputs of shape {tuple(inputs.shape)}; "
                "pass one for each input, with the batch as the first axis."
            )
        return cls(inputs, labels)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def places(self) -> slice:
        return slice(self.start, self.start + len(self))

    def __getitem__(self, rows: slice | list[int]) -> "Samples":
        return Samples(self.inputs[rows], None if self.labels is None else self.labels[rows])

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        if len(parts) == 1:
            return parts[0]
        labels = [part.labels for part in parts if part.labels is not None]
        return cls(
            torch.cat([part.inputs for part in parts]), torch.cat(labels) if labels else None
        )


def working_dtype(inputs: Tensor) -> torch.dtype:
    """At least single precision, since half would swallow small steps."""
    return torch.promote_types(inputs.dtype, torch.float32)


def precise(values: Tensor) -> Tensor:
    """In double precision, except on Apple's GPUs, which have none."""
    return values.float() if values.is_mps else values.double()


def as_tensor(values: Any, name: str) -> Tensor:
    try:
        if hasattr(values, "to_numpy"):  # pandas, whose own indices need not count from 0
            values = values.to_numpy()
            values = values.tolist() if values.dtype == object else values  # of mixed columns
        return values.detach() if isinstance(values, Tensor) else torch.tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The {name} are not a tensor ({brief(error)}); convert them.") from error


def as_classes(values: Any, name: str) -> Tensor:
    classes = as_tensor(values, name)
    if classes.ndim > 1 and classes.numel() != len(classes):
        raise InputError(
            f"The {name} have shape {tuple(classes.shape)}; pass one class index for each input, "
            "such as the argmax of one-hot rows, or name the task, such as task=Multilabel() "
            "(--task multilabel) for a multi-label model."
        )
    whole = classes.real.long() if classes.is_complex() else classes.long()
    fractional = classes.is_complex() or (classes.is_floating_point() and (whole != classes).any())
    if fractional or (whole < 0).any():
        raise InputError(
            f"The {name} must be class indices: whole numbers from 0; for a regressor, give "
            "task=Regression(tolerance) (--task regression)."
        )
    return whole.reshape(-1)


def row_digests(tensors: Sequence[Tensor]) -> Tensor:
    """A whole number for each row, which changes with that row of any of the tensors."""

    def digest(rows: Sequence[Tensor]) -> int:
        content = b"".join(row.reshape(-1).view(torch.uint8).numpy().tobytes() for row in rows)
        return int.from_bytes(hashlib.sha256(content).digest()[:7])

    each = zip(*(values.detach().cpu().contiguous() for values in tensors), strict=True)
    return torch.tensor([digest(rows) for rows in each], device=tensors[0].device)
