"""Verified adversarial examples for PyTorch classifiers and detectors, from one gradient."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yoao.core.errors import AttackWarning, InputError

if TYPE_CHECKING:
    from yoao import losses
    from yoao.core.result import Result
    from yoao.data.load import load_data
    from yoao.detection.result import Detection
    from yoao.evaluation.verdict import Evaluation
    from yoao.models.load import load_model
    from yoao.runs.api import attack, detect, evaluate, train, universal
    from yoao.training.trainer import Training
    from yoao.training.universal import Universal

__all__ = [
    "AttackWarning", "Detection", "Evaluation", "InputError", "Result", "Training", "Universal",
    "attack", "detect", "evaluate", "load_data", "load_model", "losses", "train", "universal",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `yoao --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'yoao' has no attribute {name!r}")
    if name == "losses":
        return import_module("yoao.losses")
    homes = {"load_data": "yoao.data.load", "load_model": "yoao.models.load"}
    return getattr(import_module(homes.get(name, "yoao.runs.api")), name)


def __dir__() -> list[str]:
    return __all__
