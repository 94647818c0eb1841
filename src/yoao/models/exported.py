"""A program that torch.export saved."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core.errors import InputError, brief
from yoao.core.outputs import find_scores


def from_export(path: Path) -> nn.Module:
    if not path.is_file():
        raise InputError(f"There is no file {path}; check the path.")
    try:
        program = torch.export.load(path)
    except Exception as error:
        raise InputError(
            f"{path} cannot be loaded ({brief(error)}); write it with torch.export.save."
        ) from error
    return Exported(program)


class Exported(nn.Module):
    """Takes batches of any size, whatever sizes the program was exported for."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        inputs = program.graph_signature.user_inputs
        if len(inputs) != 1:
            raise InputError(f"The program takes {len(inputs)} inputs; export one that takes one.")
        for node in program.graph.nodes:
            schema = getattr(node.target, "_schema", None)
            given = (
                dict(zip((a.name for a in schema.arguments), node.args, strict=False))
                if schema
                else {}
            )
            if True in (given.get("train"), given.get("training")):
                raise InputError("The program was exported in training mode; export model.eval().")
        example = next(node for node in program.graph.nodes if node.name == inputs[0])
        batch, *shape = example.meta["val"].shape
        self.input_shape = tuple(shape) if all(isinstance(n, int) for n in shape) else None
        self.least, self.most = batch, batch
        if not isinstance(batch, int):
            limits: Any = program.range_constraints[batch.node.expr]
            self.least, self.most = int(limits.lower), int(min(float(limits.upper), 2**31))
        self.program, self.module = program, program.module()

    def on(self, device: torch.device) -> "Exported":
        """A graph can name the device that it was exported on, which `to` would leave."""
        from torch.export.passes import move_to_device_pass

        tensors = self.state_dict()  # perhaps other weights than the program's
        (moved := Exported(move_to_device_pass(self.program, device))).load_state_dict(tensors)
        return moved

    def forward(self, inputs: Tensor) -> Tensor:
        scores = []
        for part in inputs.contiguous().split(self.most):
            copies = math.ceil(self.least / len(part))
            full = torch.cat([part] * copies)[: max(self.least, len(part))]
            scores.append(find_scores(self.module(full), len(full))[: len(part)])
        return torch.cat(scores)
