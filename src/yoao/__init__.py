"""Verified adversarial examples for PyTorch classifiers, from one gradient."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yoao.errors import AttackWarning, InputError

if TYPE_CHECKING:
    from yoao.api import attack, evaluate
    from yoao.core.result import Result
    from yoao.data.load import load_data
    from yoao.evaluation.verdict import Evaluation
    from yoao.models.load import load_model

__all__ = [
    "AttackWarning",
    "Evaluation",
    "InputError",
    "Result",
    "attack",
    "evaluate",
    "load_data",
    "load_model",
]

# Imported on first use, so that `yoao --help` does not wait for torch.
_HOMES = {
    "attack": "yoao.api",
    "evaluate": "yoao.api",
    "Evaluation": "yoao.evaluation.verdict",
    "Result": "yoao.core.result",
    "load_data": "yoao.data.load",
    "load_model": "yoao.models.load",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'yoao' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
