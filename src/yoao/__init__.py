"""Verified adversarial examples for PyTorch classifiers and detectors, from one gradient."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yoao.core.errors import AttackWarning, InputError

if TYPE_CHECKING:
    from yoao import losses, tasks
    from yoao.data.load import load_data
    from yoao.models.load import load_model
    from yoao.runs.api import attack, compare, detect, evaluate, report, train, universal
    from yoao.runs.load import load_run
    from yoao.runs.results import Comparison, Detection, Evaluation, Result, Training, Universal

__all__ = [
    "AttackWarning", "Comparison", "Detection", "Evaluation", "InputError", "Result", "Training",
    "Universal", "attack", "compare", "detect", "evaluate", "load_data", "load_model", "load_run",
    "losses", "report", "tasks", "train", "universal",
]  # fmt: skip
_HOMES = {"load_data": "data.load", "load_model": "models.load", "load_run": "runs.load"}

# `yoao.report` is the function. A package takes its name only at its first import, which is this.
import_module("yoao.report")
globals().pop("report", None)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `yoao --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'yoao' has no attribute {name!r}")
    if name in ("losses", "tasks"):
        return import_module(f"yoao.{name}")
    return getattr(import_module(f"yoao.{_HOMES.get(name, 'runs.api')}"), name)


def __dir__() -> list[str]:
    return __all__
