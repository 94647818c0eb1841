"""Networks that tell of themselves that their outputs are not the scores of exclusive classes."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from yoao.core.errors import InputError

FEATURES = (
    "gives features, not classes; choose a classifier, put a trained head on it, or give "
    "task=Embedding()"
)
PROBLEM_TYPES = {
    "multi_label_classification": (
        "is multi-label, by its config's problem_type, so its highest score is no decision; "
        "give task=Multilabel()"
    ),
    "regression": (
        "does regression, by its config's problem_type, so it has no classes; give "
        "task=Regression(tolerance)"
    ),
}
TASK_NAMES = dict(
    zip((FEATURES, *PROBLEM_TYPES.values()), ("embedding", "multilabel", "regression"), strict=True)
)


def task_named_by(module: Any) -> str | None:
    return TASK_NAMES.get(other_task(module) or "")


def other_task(module: Any) -> str | None:
    """What the module does in place of classifying, and the remedy."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    if "transformers" in libraries and hasattr(module, "base_model"):
        if module.base_model is module and type(module).__name__.endswith("Model"):
            return FEATURES
        return PROBLEM_TYPES.get(getattr(module.config, "problem_type", None) or "")
    if "timm" in libraries and hasattr(module, "get_classifier"):
        try:
            return FEATURES if isinstance(module.get_classifier(), nn.Identity) else None
        except AttributeError:  # Its owner has replaced the block that held the classifier.
            return None
    if "torchvision" in libraries:
        heads = (getattr(module, name, None) for name in ("fc", "classifier", "heads", "head"))
        return FEATURES if any(isinstance(head, nn.Identity) for head in heads) else None
    return None


def tensors_in(output: Any) -> list[Tensor]:
    parts = output.values() if isinstance(output, Mapping) else output
    parts = [parts] if isinstance(parts, Tensor) or not hasattr(parts, "__iter__") else parts
    return [part for part in parts if isinstance(part, Tensor) and part.ndim > 1]


def is_unchanged(scores: Tensor, source: Tensor) -> bool:
    """Whether `scores` are `source`, or a view with all of its columns, such as the first token."""
    owners = [tensor if tensor._base is None else tensor._base for tensor in (scores, source)]
    return owners[0] is owners[1] and scores.shape[-1] == source.shape[-1]


def call_as_classifier(model: Callable[[Tensor], Any], inputs: Tensor) -> Any:
    """`model(inputs)`, refused if it passes on what such a network returned.

    A model that builds its own scores on those outputs is a classifier.
    """
    doubtful: list[tuple[str, list[Tensor]]] = []

    def watch(module: nn.Module, _inputs: Any, output: Any) -> None:
        if task := other_task(module):
            doubtful.append((task, tensors_in(output)))

    with ExitStack() as hooks:
        if isinstance(model, nn.Module):
            for module in filter(other_task, model.modules()):
                hooks.enter_context(module.register_forward_hook(watch))
        else:  # A plain function does not show its modules until it calls them.
            hooks.enter_context(nn.modules.module.register_module_forward_hook(watch))
        output = model(inputs)
    for task, sources in doubtful:
        named = isinstance(output, Mapping) and "logits" in output
        returned = tensors_in(output["logits"] if named else output)
        passed_on = [any(is_unchanged(part, source) for source in sources) for part in returned]
        if passed_on and all(passed_on):
            raise InputError(f"The model {task}.")
    return output
