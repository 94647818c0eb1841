"""Weights from a file, however the training framework wrapped their names."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from yoao.errors import InputError

CONTAINERS = "state_dict", "model_state_dict", "model", "net"
WRAPPERS = {"module", "_orig_mod"}  # DataParallel and DistributedDataParallel; torch.compile


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser()
        if not path.is_file():
            raise InputError(f"There is no file {path}; check the path of the weights.")
        content: Any
        try:
            if path.suffix == ".safetensors":
                content = load_file(path)
            else:
                with torch.serialization.safe_globals([Namespace]):
                    content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise InputError(
                f"{path} is damaged, or holds more than weights and could run code when loaded "
                f"({type(error).__name__}); save the model's state_dict() alone, or as safetensors."
            ) from error
        content = content if isinstance(content, Mapping) else {}
        inner = (content[key] for key in CONTAINERS if isinstance(content.get(key), Mapping))
        tensors = next(inner, content).items()
        self.tensors = {unwrapped(name): v for name, v in tensors if isinstance(v, Tensor)}
        if not self.tensors:
            raise InputError(
                f"{path} holds no weights, alone or under {', '.join(CONTAINERS)}; "
                "save the model's state_dict() alone."
            )

    def named_for(self, model: nn.Module) -> dict[str, Tensor]:
        """Without the prefix that an enclosing module, such as Lightning's, gave them."""
        own = {unwrapped(name): name for name in model.state_dict()}
        needed = [name for name in own if not name.endswith("num_batches_tracked")]
        if not needed:
            raise InputError(f"The model has no weights that {self.path} could replace.")
        return {own.get(name, name): v for name, v in self.under(self.prefix_of(needed)).items()}

    def prefix_of(self, needed: list[str]) -> str:
        ends = (name.removesuffix(needed[0]) for name in self.tensors if name.endswith(needed[0]))
        prefixes = [end for end in ends if all(end + name in self.tensors for name in needed)]
        if len(prefixes) > 1 and "" not in prefixes:
            raise InputError(
                f"{self.path} holds several such models ({', '.join(prefixes)}); save one alone."
            )
        if not prefixes:
            missing = next(name for name in needed if name not in self.tensors)
            raise InputError(
                f"{self.path} does not fit the model: it has names such as "
                f"{next(iter(self.tensors))}, and lacks {missing}; check the architecture."
            )
        return min(prefixes)

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {n.removeprefix(prefix): v for n, v in self.tensors.items() if n.startswith(prefix)}

    def load_into(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise InputError("Weights need a torch.nn.Module to go into, not a plain function.")
        try:
            model.load_state_dict(self.named_for(model))
        except RuntimeError as error:
            cause = " ".join(str(error).split("\n", 1)[-1].split())[:200]
            raise InputError(
                f"{self.path} does not fit the model ({cause}); check the architecture."
            ) from error

    def fitted(self, build: Callable[[int | None], nn.Module]) -> nn.Module:
        """`build` takes a number of classes, since a fine-tuned head has its own."""
        model = build(None)
        own, saved = model.state_dict(), self.named_for(model)
        if heads := [
            name for name in own if name in saved and own[name].shape != saved[name].shape
        ]:
            # A detector's head has several outputs for each class.
            each = len(build(3).state_dict()[heads[-1]].reshape(-1)) / 3
            model = build(max(round(saved[heads[-1]].numel() / each), 1))
        self.load_into(model)
        return model


@dataclass(frozen=True)
class Renewal:
    """Fresh weights, except for those in `tensors` that still fit."""

    classes: int | None
    tensors: Mapping[str, Tensor]

    def fitted(self, build: Callable[[int | None], nn.Module]) -> nn.Module:
        model = build(self.classes)
        own = model.state_dict()
        fitting = {n: v for n, v in self.tensors.items() if n in own and v.shape == own[n].shape}
        model.load_state_dict(own | fitting)
        return model


Weights = Checkpoint | Renewal
