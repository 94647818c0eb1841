"""From the text of an option to its value."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.config import Levels
from yoao.core.classifier import Normalize
from yoao.core.errors import InputError, brief
from yoao.data.classes import is_index, look_up
from yoao.data.depth import SHALLOW
from yoao.data.pictures import as_shares, open_picture, with_channels


def numbers(text: str, option: str, example: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.split(","))
    except ValueError:
        raise InputError(f"{option} cannot be read from {text!r}; write it as {example}.") from None


def parse_bounds(text: str) -> Any:
    return numbers(text, "--bounds", "0,255")


def parse_normalize(text: str | None) -> Normalize | None:
    if text is None:
        return None
    mean, _, std = text.partition(":")
    example = "0.485,0.456,0.406:0.229,0.224,0.225"
    return numbers(mean, "--normalize", example), numbers(std, "--normalize", example)


def parse_levels(text: str) -> Levels:
    """`Job.on_grid` replaces "auto" by the levels of the data's files."""
    choices: dict[str, Levels] = {"auto": "auto", "256": SHALLOW, "none": None}
    if text.lower() not in choices:
        raise InputError(
            f"--levels must be auto, as in the data's files, 256 or none; not {text!r}."
        )
    return choices[text.lower()]


def parse_target(text: str | None, names: Sequence[str], ids: Sequence[str] | None) -> int | None:
    if text is None:
        return None
    for table in names, ids or ():
        if index := look_up([text], table):
            return index[text]
    if is_index(text):
        return int(text)
    raise InputError(f"The model has no single class named {text!r}; give the target's index.")


def parse_options(pairs: Sequence[str] | None) -> dict[str, Any]:
    options = {}
    for pair in pairs or ():
        name, _, value = pair.lower().partition("=")
        try:
            options[name.replace("-", "_")] = json.loads(value)
        except ValueError:  # a word or a fraction
            options[name.replace("-", "_")] = value
    return options


def parse_device(text: str | None) -> torch.device:
    try:
        device = torch.device(text or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device == torch.device("cuda") and torch.cuda.is_available():  # a GPU for each worker
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        (trial := torch.zeros(1, device=device)).cpu()  # The meta device holds no values.
        return trial.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device {text!r} cannot be used ({brief(error)}); try cpu."
        ) from error


def read_mask(path: Path | None) -> Tensor | None:
    return None if path is None else as_shares(with_channels(open_picture(path), 1)) > 0.5
