"""An evaluation's settings, checked before any work is done."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from yoao.attacks.config import AttackConfig, parse_length
from yoao.core.errors import InputError
from yoao.core.threat import span_of
from yoao.data.processing import Processing
from yoao.evaluation.checks import accepted_names

MOST_BUDGETS, MOST_EFFORT = 64, 1000
ONE_FOR_ALL = (
    "eps seems to hold a budget for each feature or channel, but one budget holds for all; give "
    "each feature's range, as bounds=(lows, highs), or if these are several budgets, write "
    "them as '0.1,0.2'."
)


@dataclass(frozen=True)
class EvaluationConfig:
    settings: AttackConfig  # whose `eps` is the largest budget
    budgets: tuple[float, ...]  # rising; none for the whole curve
    effort: float
    expected_accuracy: float | None
    fail_under: float | None
    accept: tuple[str, ...]  # the names of the doubts that may pass the gate
    listed: int  # how many budgets came in a list, if several different ones did

    @classmethod
    def resolve(
        cls,
        norm: str,
        eps: float | str | Iterable[float | str] | None,
        effort: float,
        expected_accuracy: float | None,
        fail_under: float | None,
        accept: Iterable[str] = (),
        **others: Any,
    ) -> "EvaluationConfig":
        if str(norm).lower() not in ("linf", "l2", "l1"):
            raise InputError(f"evaluate has no norm {norm!r}; choose from linf, l2, l1.")
        given: Any = () if eps is None else eps.split(",") if isinstance(eps, str) else eps
        given = given if isinstance(given, Iterable) and getattr(given, "ndim", True) else [given]
        if getattr(given, "ndim", 1) > 1:
            raise InputError(ONE_FOR_ALL)
        given = list(given)
        budgets = tuple(sorted({parse_length("eps", value) for value in given}))
        if len(budgets) > MOST_BUDGETS:
            raise InputError(f"Give at most {MOST_BUDGETS} budgets, or none for the whole curve.")
        if isinstance(eps, str) and len(budgets) > 1 and "0" in eps.split(",")[:-1]:
            raise InputError(
                f"eps={eps!r} could be a list or hold a decimal comma; write decimals with a "
                "point, and leave out the budget 0, whose figure is the clean accuracy."
            )
        if not 0 < effort <= MOST_EFFORT:
            raise InputError(f"effort must be above 0 and at most {MOST_EFFORT}, not {effort!r}.")
        for name, share in ("expected_accuracy", expected_accuracy), ("fail_under", fail_under):
            if share is not None and not 0 <= share <= 1:
                raise InputError(f"{name} is a share from 0 to 1, such as 0.6, not {share!r}.")
        if fail_under is not None and not budgets:
            raise InputError("fail_under is a floor on the accuracy at a budget; give eps too.")
        if others.get("survive") is not None:  # As for a randomised model, most draws decide.
            others["survive"] = Processing.parse(others["survive"], floor=0.5)
            # Pillow rounds to 8 bits, which could take a continuous example past its budget.
            whole = all(eps >= span_of(others.get("bounds")) / 255 for eps in budgets if eps)
            if others["survive"].ranges and whole and not others.get("levels"):
                others["levels"] = "auto"
        settings = AttackConfig.resolve(
            "tight", norm, max(budgets, default=None), None, {}, **others
        )
        method = replace(settings.method, gradients=40)
        settings = replace(settings, name="evaluate", method=method, options={})
        listed = not isinstance(eps, str) and len(budgets) > 1
        gate = expected_accuracy, fail_under, accepted_names(accept)
        return cls(settings, budgets, effort, *gate, len(given) * listed)

    def check_task(self) -> None:
        if not (task := self.settings.task) or not task.accuracy:
            return
        if self.settings.survive:
            raise InputError(f"The task {task.title} is evaluated without survive; leave it out.")
        if not self.budgets:
            raise InputError(
                f"The task {task.title} is evaluated within a budget; give eps, or for the least "
                "distances, attack with the method tight."
            )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """As many budgets as features, or as channels and nearly equal, are one for each."""
        if self.listed == shape[0] and (
            len(shape) == 1 or self.budgets[-1] < 1.2 * self.budgets[0]
        ):
            raise InputError(ONE_FOR_ALL)
