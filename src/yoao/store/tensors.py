"""Weights and checkpoints, as safetensors files that carry a version."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.store.files import write_whole

FORMAT_VERSION = 1


def raw(tensor: Tensor) -> memoryview:
    """Its bytes. One that is not yet filled has none."""
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return memoryview(b"")
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: str) -> None:
    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_whole(path, save(plain, {"format_version": str(FORMAT_VERSION), **notes}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            names, notes = file.keys(), file.metadata()
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise InputError(
            f"{path} is damaged ({brief(error)}); delete it, and run again."
        ) from error
    if int(notes["format_version"]) > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer yoao; upgrade to read it.")
    return tensors, notes
