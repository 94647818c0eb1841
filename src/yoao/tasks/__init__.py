"""What a model is for: how its output is read, and what counts as fooling it."""

from importlib import import_module
from typing import Any

# Where each lives, by the name that `--task` takes.
TASKS = {
    "classification": "classification.task.Classification",
    "multilabel": "multilabel.Multilabel",
    "regression": "regression.Regression",
    "segmentation": "segmentation.task.Segmentation",
    "embedding": "embedding.Embedding",
    "verification": "embedding.Verification",
    "custom": "custom.Custom",
}
_HOMES = {"Goal": "yoao.core.goals", "Request": "yoao.core.task", "Task": "yoao.core.task"} | {
    place.rpartition(".")[2]: f"yoao.tasks.{place.rpartition('.')[0]}" for place in TASKS.values()
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    """Imports on first use, since the attacks import the tasks' own files."""
    if name not in _HOMES:
        raise AttributeError(f"module 'yoao.tasks' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
