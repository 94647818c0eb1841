"""From --task and its options to a task."""

import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from yoao.attacks.config import parse_length
from yoao.core.errors import InputError, brief
from yoao.core.task import Task
from yoao.data.tables import read_text
from yoao.models.load import run_file
from yoao.tasks.choice import class_named, with_settings


def parse_task(name: str | None, pairs: Sequence[str] | None) -> Task | None:
    if name is None:
        if pairs:
            raise InputError("--task-option needs a --task.")
        return None
    kind = named_in_code(name) if ":" in name else class_named(name)
    if isinstance(kind, Task) and not pairs:
        return kind
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise InputError(f"{name} is no subclass of yoao.tasks.Task; name one.")
    known, settings = inspect.signature(kind, eval_str=True).parameters, {}
    for pair in pairs or ():
        setting, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--task-option {pair} has no value; write it as NAME=VALUE.")
        setting = setting.strip().lower().replace("-", "_")
        hint = known[setting].annotation if setting in known else str
        settings[setting] = parse_setting(setting, text.strip(), hint)
    return with_settings(kind, settings)


def named_in_code(spec: str) -> Any:
    """What FILE.py:NAME or MODULE:NAME names. Like a script, it can import its neighbours."""
    place, _, name = spec.rpartition(":")
    path = Path(place).expanduser()
    if not place or (path.suffix == ".py" and not path.is_file()):
        raise InputError(f"{spec!r} names nothing; write FILE.py:NAME, of a file that exists.")
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        return attrgetter(name)(run_file(path) if path.suffix == ".py" else import_module(place))
    except (Exception, SystemExit) as error:
        raise InputError(f"{spec} failed ({brief(error)}); fix that code.") from error
    finally:
        sys.path.remove(folder)


def parse_setting(name: str, text: str, hint: Any) -> Any:
    """By the annotation of the task's field."""
    parts = (hint, *typing.get_args(hint))
    kinds = {typing.get_origin(part) or part for part in parts if not isinstance(part, list)}
    kinds |= {
        inner for part in parts[1:] for inner in typing.get_args(part) if inner in (int, float)
    }
    if Callable in kinds:
        return named_in_code(text)
    if type(None) in kinds and text.lower() == "none":
        return None
    if bool in kinds:
        if text.lower() not in ("true", "false"):
            raise InputError(f"{name} must be true or false, not {text!r}.")
        return text.lower() == "true"
    several = bool(kinds & {Sequence, list, tuple})
    words = text.split(",") if several else [text]
    if Path in kinds:
        return Path(text).expanduser()
    values = [
        number(name, word, float in kinds) if kinds & {int, float} else word for word in words
    ]
    return values[0] if len(values) == 1 and {int, float, str} & set(parts) else tuple(values)


def number(name: str, text: str, fractional: bool) -> float:
    if not fractional and not text.lstrip("-").isdecimal():
        raise InputError(f"{name} must be a whole number, not {text!r}.")
    size = parse_length(name, text.removeprefix("-"))
    return (float if fractional else int)(-size if text.startswith("-") else size)


def parse_names(text: str | None) -> list[str] | None:
    """Names with commas between them, or a file with one on each line."""
    if text is None:
        return None
    if text.lower().endswith(".txt"):
        lines = read_text(Path(text).expanduser()).splitlines()
    else:
        lines = [] if text.lower() == "none" else text.split(",")
    return [name for name in map(str.strip, lines) if name]
