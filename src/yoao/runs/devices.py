"""The device that a job runs on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from yoao.core.errors import InputError, brief
from yoao.core.network import Model
from yoao.models.load import on_device

Device = str | torch.device | None


def usable_device(name: Device) -> torch.device:
    """By default a GPU, if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device == torch.device("cuda") and "LOCAL_RANK" in os.environ:  # a GPU for each worker
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % max(torch.cuda.device_count(), 1))
        (trial := torch.zeros(1, device=device)).cpu()  # The meta device holds no values.
        return trial.device
    except (RuntimeError, AssertionError, ImportError, TypeError, AttributeError) as error:
        raise InputError(
            f"The device {name!r} cannot be used ({brief(error)}); try cpu."
        ) from error


def devices_of(model: Model) -> set[torch.device]:
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return {tensor.device for tensor in tensors}


@contextmanager
def visiting(model: Model, device: torch.device | None) -> Iterator[Model]:
    """The caller's model on `device`. It goes back afterwards, with what training did to it."""
    if device is None or (homes := devices_of(model)) <= {device}:
        yield model
        return
    if len(homes) > 1:
        raise InputError("The model lies on several devices, so it is not moved; leave device out.")
    assert isinstance(model, nn.Module)
    moved: Model = model
    try:
        yield (moved := on_device(model, device))
    finally:
        if moved is not model and isinstance(moved, nn.Module):  # An exported graph is copied.
            model.load_state_dict(moved.state_dict())
        model.to(homes.pop())
