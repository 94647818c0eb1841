"""A run's settings, checked before any work is done."""

import inspect
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from inspect import Parameter
from numbers import Integral
from typing import Any, Literal, get_args, get_origin

from torch import Tensor

from yoao.attacks import METHODS
from yoao.attacks.boundaries import tight_by_slopes
from yoao.attacks.custom import AttackFunction, run_custom
from yoao.attacks.method import Method, free
from yoao.attacks.once import once
from yoao.attacks.survival import surviving
from yoao.attacks.tight import tight
from yoao.attacks.whole import with_whole_numbers
from yoao.core.errors import InputError
from yoao.core.features import Features, own_ranges
from yoao.core.network import Model, Normalize
from yoao.core.norms import NORMS, Norm
from yoao.core.samples import as_tensor
from yoao.core.task import Task
from yoao.core.threat import span_of
from yoao.data.processing import Processing

Levels = int | Literal["auto"] | None
MOST_COUNT = 2**24  # of steps, levels or rows in a batch
MOST_LENGTH = 1e15  # Its square must fit in single precision.


@dataclass(frozen=True)
class AttackConfig:
    """The arguments of `yoao.attack`, with every default filled in."""

    name: str
    method: Method
    norm: Norm
    eps: float | None
    options: dict[str, Any]
    targets: Any = None  # one for all inputs, or one for each
    confidence: float | None = None
    levels: Levels = "auto"
    bounds: tuple[float, float] | None = (0.0, 1.0)
    normalize: Normalize | None = None
    mask: Tensor | None = None
    precision: str = "auto"
    batch_size: int | None = None
    seed: int = 0
    cache: str | os.PathLike[str] | None = None
    cache_gb: float = 2.0
    substitute: Model | Sequence[Model] | None = None
    queries: int | None = None  # a cap on the model's passes for each input
    task: Task | None = None  # by default, classification
    features: Features | None = None  # With ranges of their own, `bounds` are those of shares.
    extras: Mapping[str, Any] | None = None
    survive: Processing | None = None  # what the examples must outlast
    stored_levels: int = 256  # the grid of the data's files, which levels="auto" looks for

    @classmethod
    def resolve(
        cls,
        method: str | AttackFunction | None,
        norm: str | None,
        eps: float | str | None,
        steps: int | None,
        options: dict[str, Any],
        **others: Any,
    ) -> "AttackConfig":
        if not isinstance(task := others.get("task"), Task | None):
            raise InputError(
                f"task must be one of yoao.tasks, such as Multilabel(), not {task!r:.60}."
            )
        if method is None:
            method = task.usual_method(eps is not None) if task else "once"
            # To arrive, several outputs must agree, which one gradient seldom brings about.
            if task and task.separate_outputs and others.get("targets") is not None:
                method = "tight"
        name, chosen = find_method(method)
        if others.get("survive") is not None:
            others["survive"] = Processing.parse(others["survive"])
            chosen, options = surviving(name, chosen, options, others.get("queries"))
        own_norm = next(iter(chosen.norms))
        if eps is not None and norm is None and own_norm != "linf":
            parse_length("eps", eps)
            raise InputError(
                f"A budget without a norm is usually meant in linf, but the norm of {name} is "
                f"{own_norm}; give the norm too ({', '.join(chosen.norms)})."
            )
        norm = own_norm if norm is None else str(norm).lower()
        if norm not in chosen.norms:
            raise InputError(f"{name} has no norm {norm!r}; choose from {', '.join(chosen.norms)}.")
        options = options if steps is None else options | {"steps": steps}
        if isinstance(method, str):
            options = checked_options(name, chosen.options, options)
        settings = cls(name, chosen, NORMS[norm], None, options, **with_features(**others))
        settings = settings.for_task(task)
        if eps is None and (usual := chosen.norms[norm]):
            eps = usual * settings.span
        return replace(settings, eps=None if eps is None else parse_length("eps", eps))

    def for_task(self, task: Task | None) -> "AttackConfig":
        own = task and task.version_of(self.name)
        if task and task.separate_outputs and self.method.run is tight:
            own = own or tight_by_slopes
        return replace(
            self, task=task, method=replace(self.method, run=own) if own else self.method
        )

    def for_features(self) -> "AttackConfig":
        """Once the features are known: `once` and `tight` choose among whole numbers."""
        run = inspect.unwrap(self.method.run)
        if not self.features or self.features.whole is None or run not in (once, tight):
            return self
        better = with_whole_numbers(self.method.run, gradients=run is tight)
        return replace(self, method=replace(self.method, run=better))

    @property
    def own_bounds(self) -> tuple[float, float] | None:
        """The one range of the inputs in their own units, if they have one."""
        return None if self.features and self.features.ranges else self.bounds

    def __post_init__(self) -> None:
        if self.task and not self.task.classifies:
            if self.confidence is not None:
                raise InputError("confidence is a class's probability; leave it out for this task.")
            if self.targets is not None and not self.task.takes_targets:
                raise InputError(f"The task {self.task.title} has no targets; leave them out.")
        if self.targets is not None and not self.method.targeted:
            able = ", ".join(name for name, method in METHODS.items() if method.targeted)
            raise InputError(f"{self.name} has no targeted form; use one of {able}.")
        if self.confidence is not None:
            self._check_confidence(self.confidence)
        if self.precision not in ("auto", "full"):
            raise InputError(f"precision must be 'auto' or 'full', not {self.precision!r}.")
        if self.batch_size is not None:
            check_whole("batch_size", self.batch_size, least=1)
        if self.queries is not None:
            check_whole("queries", self.queries, least=2)  # the clean pass, and the verdict
        check_whole("seed", self.seed, least=0, most=2**64 - 1)
        if not 0 < self.cache_gb < math.inf:
            raise InputError(f"cache_gb must be a size above 0, not {self.cache_gb!r}.")
        if self.bounds is not None and not is_range(self.bounds):
            raise InputError(
                f"bounds must be (low, high), (lows, highs) or None, not {self.bounds!r:.80}."
            )
        if self.normalize is not None and not are_statistics(self.normalize):
            raise InputError("normalize must be a pair, (mean, std), of finite numbers.")
        if self.levels not in ("auto", None):
            check_whole("levels", self.levels, least=2)
            if self.bounds is None:
                raise InputError("A grid needs a range; give bounds, or set levels=None.")
        if (self.eps or 0) > self.span and (message := self.budget_warning()):
            raise InputError(message)

    def _check_confidence(self, confidence: float) -> None:
        if not 0 <= confidence < 1:
            raise InputError(
                f"confidence is a probability below 1, such as 0.95, not {confidence}."
            )
        if not self.method.confident:
            raise InputError(f"{self.name} has no floor on confidence; use once or tight.")

    def budget_warning(self) -> str | None:
        """For a Linf budget that reaches the whole range, which is likely meant in grey levels."""
        if self.eps is None or self.bounds is None or self.norm.name != "linf":
            return None
        if self.eps < self.span:
            return None
        if self.own_bounds is None:
            return (
                f"A linf budget of {self.eps:g} covers the whole range of every feature; it is a "
                "share of each range, such as 0.05."
            )
        return (
            f"A linf budget of {self.eps:g} covers every input in {tuple(self.bounds)}; "
            f"for {self.eps:g} grey levels, write {self.eps * self.span:g}/255."
        )

    @property
    def span(self) -> float:
        return span_of(self.bounds)


def with_features(whole: Any = None, fixed: Any = None, **settings: Any) -> dict[str, Any]:
    """With `features` in place of the arguments that speak of single ones."""
    ranges = own_ranges(settings.get("bounds"))
    if not (ranges or whole is not None or fixed is not None):
        return settings
    if ranges or whole is not None:
        if settings.get("levels", "auto") not in ("auto", None):
            raise InputError(
                "levels is one grid for all entries; leave it out, and name the features that are "
                "whole numbers as `whole`."
            )
        settings |= {"levels": None} | ({"bounds": (0.0, 1.0)} if ranges else {})
    return settings | {"features": Features(ranges, whole, fixed)}


def find_method(method: str | AttackFunction) -> tuple[str, Method]:
    if callable(method):
        name = getattr(method, "__name__", type(method).__name__)
        return name, Method(partial(run_custom, method), free(*NORMS), 0, confident=True)
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}; choose from {', '.join(METHODS)}.")
    return method, METHODS[method]


def checked_options(
    name: str, known: dict[str, Parameter], given: dict[str, Any]
) -> dict[str, Any]:
    """The method's signature says which options it has, and of what kind."""
    options = {option: parameter.default for option, parameter in known.items()}
    if "steps" not in known and given.get("steps") == 1:
        given = {option: value for option, value in given.items() if option != "steps"}
    for option, value in given.items():
        if option not in known:
            raise InputError(
                f"{name} has no option {option!r}; it has {', '.join(known) or 'none'}."
            )
        kind = known[option].annotation
        if kind is bool or get_origin(kind) is Literal:
            if value not in (choices := get_args(kind) or (True, False)):
                raise InputError(f"{option} must be one of {choices}, not {value!r}.")
        elif float in (kind, *get_args(kind)):
            value = parse_length(option, value)
        else:
            check_whole(option, value, least=1)
        options[option] = value
    return options


def check_whole(name: str, value: Any, least: int, most: int = MOST_COUNT) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise InputError(f"{name} is too large; give at most {most:,}.")


def are_statistics(pair: Any) -> bool:
    return len(pair) == 2 and all(as_tensor(part, "statistics").isfinite().all() for part in pair)


def is_range(bounds: Any) -> bool:
    return len(bounds) == 2 and -MOST_LENGTH < bounds[0] < bounds[1] < MOST_LENGTH


def parse_length(name: str, given: Any) -> float:
    try:
        if isinstance(given, str):
            top, slash, bottom = given.partition("/")
            value = float(top) / float(bottom if slash else 1)
            if 0 < value < MOST_LENGTH:  # An exact fraction with a wild exponent takes hours.
                value = float(Fraction(top) / Fraction(bottom if slash else 1))
        else:
            value = float(given)
    except (ValueError, TypeError, ArithmeticError, RuntimeError):
        value = math.nan
    if not 0 <= value < MOST_LENGTH:
        raise InputError(
            f"{name} must be one number from 0 to {MOST_LENGTH:g}, such as 0.5 or 8/255, "
            f"not {given!r}."
        )
    return value
