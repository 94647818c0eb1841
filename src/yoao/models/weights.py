"""Weights from a file, however the training framework wrapped their names."""

import os
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from yoao.core.errors import InputError

# By preference. timm loads its averaged weights; torchvision's scripts, which also write
# `model_ema`, load the plain ones.
CONTAINERS = "state_dict_ema", "state_dict", "model_state_dict", "model", "net", "model_ema"
TIMM_CONTAINERS = "state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict", "net"
WRAPPERS = {"module", "_orig_mod"}  # DataParallel and DistributedDataParallel; torch.compile
COUNT = "num_batches_tracked"  # which older and frozen batch norms lack


def expanded(path: str | Path) -> Path:
    """Unlike Path.expanduser, it takes a name such as ~draft.py, which is nobody's home."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def prefixes_of(name: str) -> list[str]:
    """Of "a.b.c": "", "a." and "a.b."."""
    return ["", *(name[: place + 1] for place, letter in enumerate(name) if letter == ".")]


def with_weights(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Replaces those weights, in a state that keeps the layers' versions, as MNASNet needs."""
    state = model.state_dict()
    state.update(tensors)
    model.load_state_dict(state)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path = expanded(path)
        if not path.is_file():
            raise InputError(f"There is no file {path}; check the path of the weights.")
        content: Any
        try:
            if path.suffix.lower() == ".safetensors":
                content = load_file(path)
            else:
                with torch.serialization.safe_globals([Namespace]):
                    content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise InputError(
                f"{path} is damaged, or holds more than weights and could run code when loaded "
                f"({type(error).__name__}); save the model's state_dict() alone, or as safetensors."
            ) from error
        self._content = content if isinstance(content, Mapping) else {}
        self._open(CONTAINERS)

    def _open(self, containers: Collection[str]) -> None:
        inner = (self._content.get(key) for key in containers)
        state = next((part for part in inner if isinstance(part, Mapping)), self._content)
        self._entries = {unwrapped(str(name)): value for name, value in state.items()}
        self._versions = {unwrapped(n): v for n, v in getattr(state, "_metadata", {}).items()}
        self.tensors = {n: v for n, v in self._entries.items() if isinstance(v, Tensor)}
        if not self.tensors:
            raise InputError(
                f"{self.path} holds no weights, alone or under {', '.join(containers)}; "
                "save the model's state_dict() alone."
            )

    def named_for(self, model: nn.Module) -> dict[str, Any]:
        """The state to give `model.load_state_dict`, which has the last word on what fits."""
        if any(hasattr(module, "pretrained_cfg") for module in model.modules()):
            self._open(TIMM_CONTAINERS)
        own = model.state_dict(keep_vars=True)
        names = {unwrapped(name): name for name in own}
        needed = [name for name in names if not name.endswith(COUNT)]
        if not needed:
            raise InputError(f"The model has no weights that {self.path} could replace.")
        theirs, ours = self._alignment(needed)
        state: Any = OrderedDict()
        for name, value in self._entries.items():
            plain = ours + name.removeprefix(theirs)
            if name.startswith(theirs) and (name in self.tensors or plain in names):
                state[names.get(plain, plain)] = value
        # Of weights that are tied, safetensors keeps one.
        tied = {id(own[name]): value for name, value in state.items() if name in own}
        for name in own.keys() - state.keys():
            if name.endswith(COUNT) or (isinstance(own[name], Tensor) and id(own[name]) in tied):
                state[name] = tied.get(id(own[name]), own[name])
        # A layer reads older names by its stored version. If the file has none, as no safetensors
        # file does, the layer's present version is right wherever its present names are found.
        older = {prefix for name in own.keys() - state.keys() for prefix in prefixes_of(name)}
        state._metadata = {}
        for path, version in getattr(own, "_metadata", {}).items():
            inside = f"{unwrapped(path)}.".lstrip(".")
            stored = self._versions.get((theirs + inside.removeprefix(ours))[:-1])
            present = {} if f"{path}.".lstrip(".") in older else version
            state._metadata[path] = stored if stored and inside.startswith(ours) else present
        return state

    def _alignment(self, needed: list[str]) -> tuple[str, str]:
        """The prefix that an enclosing module gave the file's names, and that of the model's."""
        for ours in prefixes_of(needed[0]):
            if all(name.startswith(ours) for name in needed):
                inner = [name.removeprefix(ours) for name in needed]
                # The model's prefix goes only for a whole network, or any layer's name would do.
                theirs = self._prefix_of(inner) if not ours or "." in inner[0] else None
                if theirs is not None:
                    return theirs, ours
        raise self._lacking(needed)

    def prefix_of(self, needed: list[str]) -> str:
        if (prefix := self._prefix_of(needed)) is None:
            raise self._lacking(needed)
        return prefix

    def _prefix_of(self, needed: list[str]) -> str | None:
        """That under which most of the names are found, if at least half of them are."""
        wanted = set(needed)
        found = Counter(
            prefix
            for name in self._entries
            for prefix in prefixes_of(name)
            if name.removeprefix(prefix) in wanted
        )
        if 2 * (most := max(found.values(), default=0)) < len(needed):
            return None
        best = [prefix for prefix, count in found.items() if count == most]
        if len(best) > 1 and "" not in best:
            raise InputError(
                f"{self.path} holds several such models ({', '.join(best)}); save one alone."
            )
        return best[0]

    def _lacking(self, needed: list[str]) -> InputError:
        missing = next(name for name in needed if name not in self._entries)
        return InputError(
            f"{self.path} does not fit the model: it has names such as "
            f"{next(iter(self.tensors))}, and lacks {missing}; check the architecture."
        )

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {n.removeprefix(prefix): v for n, v in self.tensors.items() if n.startswith(prefix)}

    def load_into(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise InputError("Weights need a torch.nn.Module to go into, not a plain function.")
        state = self.named_for(model)
        try:
            model.load_state_dict(state)
        except (RuntimeError, ValueError) as error:  # the second from a layer's own checks
            cause = " ".join(str(error).split("\n", 1)[-1].split())[:200].rstrip(". ")
            raise InputError(
                f"{self.path} does not fit the model ({cause}); check the architecture."
            ) from error

    def fitted(self, build: Callable[[int | None], nn.Module]) -> nn.Module:
        """`build` takes a number of classes, since a fine-tuned head has its own."""
        model = build(None)
        own, saved = model.state_dict(), self.named_for(model)
        if any(name not in own or own[name].shape != v.shape for name, v in saved.items()):
            # What grows with the classes is the head. A detector's has several outputs for each.
            two, three = ({n: v.numel() for n, v in build(k).state_dict().items()} for k in (2, 3))
            if heads := [name for name in three if name in saved and two[name] != three[name]]:
                each = three[heads[-1]] / 3
                count = max(round(saved[heads[-1]].numel() / each), 1)
                if heads[-1] not in own or own[heads[-1]].shape != saved[heads[-1]].shape:
                    model = build(count)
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
        with_weights(
            model, {n: v for n, v in self.tensors.items() if n in own and v.shape == own[n].shape}
        )
        return model


Weights = Checkpoint | Renewal
