"""A model in an ONNX file, run by ONNX Runtime on the CPU. It has no gradient."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yoao.core.errors import InputError, brief

INPUT_TYPES = {
    "tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16,
    "tensor(uint8)": np.uint8,
}  # fmt: skip
CHANNELS = 1, 3, 4
ERRORS_ONLY = 3  # ONNX Runtime's level of logging


class OnnxModel(nn.Module):
    """Takes batches of any size with the channels first, whatever the file takes.

    A file that takes bytes gets 255 times the inputs.
    """

    opaque = True

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.is_file():
            raise InputError(f"There is no file {path}; check the path.")
        self.session = open_session(path)
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in INPUT_TYPES:
            raise InputError(
                f"{path} takes {', '.join(given.type for given in inputs) or 'nothing'}; export a "
                "model that takes one tensor of floats or bytes, or wrap it in a function."
            )
        self.input_name, self.input_type = inputs[0].name, INPUT_TYPES[inputs[0].type]
        sizes = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        self.batch, *self.own_shape = sizes or [None]
        shape = self.own_shape
        self.channels_last = len(shape) == 3 and shape[2] in CHANNELS and shape[0] not in CHANNELS
        shape = [shape[2], *shape[:2]] if self.channels_last else shape
        self.input_shape = tuple(shape) if shape and None not in shape else None
        with path.open("rb") as file:  # A run folder knows a model by its tensors.
            self.digest = torch.tensor(list(hashlib.file_digest(file, "sha256").digest()))

    def forward(self, inputs: Tensor) -> Any:
        values = inputs.detach().cpu()
        # The caller's own inputs may have the channels last already.
        if self.channels_last and values.ndim == 4 and values.shape[1] == self.own_shape[2]:
            values = values.permute(0, 2, 3, 1)
        if self.input_type is np.uint8:
            if values.min() < 0 or values.max() > 1:
                raise InputError("This ONNX file takes bytes; pass plain pixels from 0 to 1.")
            values = (255 * values).round()
        parts = [self._run(part) for part in values.split(self.batch or len(values))]
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def _run(self, values: Tensor) -> dict[str, Any]:
        count, size = len(values), self.batch or len(values)
        # A fixed batch is filled up with copies, which are as valid as the inputs.
        full = values[torch.arange(size) % count].numpy().astype(self.input_type, order="C")
        found = self.session.run(None, {self.input_name: full})
        names = (output.name for output in self.session.get_outputs())
        return {name: as_rows(rows, size)[:count] for name, rows in zip(names, found, strict=True)}


def as_rows(output: Any, size: int) -> Any:
    if isinstance(output, list) and output and isinstance(output[0], dict):
        output = [list(row.values()) for row in output]  # scikit-learn's probabilities by class
    output = np.asarray(output)
    return output if output.shape[:1] == (size,) else output.reshape(size, -1)


def open_session(path: Path) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise InputError("An ONNX file needs ONNX Runtime; pip install 'yoao[onnx]'.") from error
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = ERRORS_ONLY, torch.get_num_threads()
    # Its threads would otherwise spin on the cores that torch needs between queries.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(f"{path} cannot be loaded ({brief(error)}); export it again.") from error
