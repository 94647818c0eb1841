"""From the text of an option to its value."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yoao.attacks.config import Levels
from yoao.core.errors import InputError
from yoao.core.network import Normalize
from yoao.runs.reading import paths_in


def numbers(text: str, option: str, example: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.split(","))
    except ValueError:
        raise InputError(f"{option} cannot be read from {text!r}; write it as {example}.") from None


def parse_normalize(text: str | None) -> Normalize | None:
    if text is None:
        return None
    mean, _, std = text.partition(":")
    example = "0.485,0.456,0.406:0.229,0.224,0.225"
    return numbers(mean, "--normalize", example), numbers(std, "--normalize", example)


def parse_levels(text: str) -> Levels:
    choices: dict[str, Levels] = {"auto": "auto", "256": 256, "none": None}
    if text.lower() not in choices:
        raise InputError(f"--levels must be auto (the files' grid), 256 or none; not {text!r}.")
    return choices[text.lower()]


def parse_budgets(text: str | None) -> list[str]:
    if "0" in (budgets := text.split(",") if text else [])[:-1]:
        raise InputError(f"--eps {text} could be a list or hold a decimal comma; write a point.")
    return budgets


def parse_options(pairs: Sequence[str] | None) -> dict[str, Any]:
    options = {}
    for pair in pairs or ():
        name, _, value = pair.lower().partition("=")
        try:
            options[name.replace("-", "_")] = json.loads(value)
        except ValueError:  # a word or a fraction
            options[name.replace("-", "_")] = value
    return options


def by_method(pairs: Sequence[str] | None, methods: Sequence[str]) -> dict[str, dict[str, Any]]:
    options: dict[str, dict[str, Any]] = {name: {} for name in methods}
    for key, value in parse_options(pairs).items():
        method, _, option = key.rpartition(".")
        if (method := method.replace("_", "-")) not in options:
            raise InputError(f"--option {key} names none of --methods; write it as pgd.steps=40.")
        options[method][option] = value
    return options


def named_paths(options: Any) -> list[Path]:
    own = vars(options)
    specs = own["model"], *(own.get("substitute") or ()), *(own.get("transfer") or ())
    specs += own.get("task"), *(pair.partition("=")[2] for pair in own.get("task_options") or ())
    paths = [v.expanduser() for name, v in own.items() if isinstance(v, Path) and name != "out"]
    return paths + [path for spec in specs if spec for path in paths_in(spec)]
