"""The settings of a GPU's libraries that bear on an attack. Each is put back afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.backends import cuda, cudnn


@contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Timing the kernels anew for each batch size would also cost more than it saves."""
    with setting(cudnn, "deterministic", True), setting(cudnn, "benchmark", False):
        yield


def without_cudnn() -> Any:
    """It refuses a recurrent layer's backward pass in evaluation mode."""
    return setting(cudnn, "enabled", False)


def has_tf32(device: torch.device) -> bool:
    """TensorFloat-32 keeps ten bits. CUDA's convolutions use it by default."""
    return device.type == "cuda"


@contextmanager
def without_tf32() -> Iterator[None]:
    with ExitStack() as stack:
        for kernels in cuda.matmul, cudnn.conv, cudnn.rnn:  # type: ignore[attr-defined]
            stack.enter_context(setting(kernels, "fp32_precision", "ieee"))
        yield
