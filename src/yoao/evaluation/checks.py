"""The self-checks, in words, and when each counts as triggered.

After Carlini et al. 2019, Athalye et al. 2018, Tramèr et al. 2020, Pintor et al. 2022, and
AutoAttack's flags. model_checks.py and escalation.py take the measurements.
"""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.figures import budget_text, metric_text

# What a triggered check means for the figure: it stands, it may be too high, or it is void.
Weight = Literal["handled", "doubt", "void"]
MASKED_SHARE = 0.25
ONE_ANSWER_SHARE = 0.95
NO_SURVIVOR = "no input was left to try it on"
NO_GRADIENT_TEST = "there is no gradient, the model is randomised, or no input was left"


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "triggered", "not run"]
    message: str
    weight: Weight
    inputs: Sequence[str] = ()  # the ids of the first few that it concerns
    eps: float | None = None  # the budget at which it was triggered, if not at all of them

    @property
    def triggered(self) -> bool:
        return self.status == "triggered"


@dataclass(frozen=True)
class Rule:
    name: str
    weight: Weight
    fault: str  # completes "3 of 64 inputs ..."
    remedy: str
    tolerated: float = 0.0  # the share of the inputs tried that may fail
    skipped: str = NO_SURVIVOR
    of_attack: bool = True  # Such a doubt is settled where no input holds.


ADAPTIVE = "Give a differentiable `substitute`, or try a higher effort."
RULES = {
    "normalization": Rule(
        "Normalisation", "doubt", "", "", of_attack=False,
        skipped="there are no labels, or the model is only queried",
    ),
    "units": Rule("Units", "void", "", "", of_attack=False),
    "invalid": Rule(
        "Valid examples", "doubt", "fooled the model during the search, but not on a fresh pass",
        "They do not count as broken. The model's answers are not repeatable; remove any state "
        "from it.", 0.01, "no input was broken, or the model is randomised",
    ),
    "randomised": Rule(
        "Randomness", "handled", "got different answers on repeated passes",
        "Gradients were averaged over draws, and each verdict is the majority's of 33 fresh ones.",
    ),
    "coupled": Rule(
        "Batch coupling", "doubt", "got quite other logits alone than in a batch",
        "The figure holds for inputs that are passed alone. The likely cause is a batch norm "
        "without running statistics; give it some.", skipped="the model is randomised",
        of_attack=False,
    ),
    "probabilities": Rule(
        "Squashed scores", "handled", "got probabilities, or scores that a last step had bent",
        "The search read the scores before that step, or else the logarithms.",
    ),
    "bypassed": Rule(
        "Missing gradient", "handled", "had no gradient, or a zero or non-finite one",
        "A stand-in took the place of the step without one in the backward pass (BPDA), and a "
        "search without gradients was added.",
    ),
    "inexact": Rule(
        "Inexact stand-in", "doubt",
        "met a step without a gradient that no linear map imitates well",
        "The nearest map was used, and a search without gradients. Give a `substitute` with a "
        "differentiable form of that step.", skipped="no step needed a stand-in",
    ),
    "no gradient": Rule(
        "No gradient at all", "doubt", "gave no gradient, even through a substitute backward pass",
        "Only searches without gradients ran, which are weaker; give a differentiable "
        "`substitute` of the model.",
    ),
    "active": Rule(
        "Optimisation inside the model", "void",
        "made the model compute gradients or change its own state",
        "Such a defence needs an attack designed for it.",
    ),
    "misleading": Rule(
        "Misleading gradient", "doubt", "did not lose the margin that their gradient promised",
        "No stand-in did better. " + ADAPTIVE, MASKED_SHARE, NO_GRADIENT_TEST,
    ),
    "unstable": Rule(
        "Unstable loss", "doubt", "had their margin moved by over a tenth by a tiny change",
        "Gradients were averaged over nearby points. " + ADAPTIVE, MASKED_SHARE, NO_GRADIENT_TEST,
    ),
    "masked": Rule(
        "Black box beats white box", "doubt",
        "lost more margin to a random search than to all the gradient attacks",
        "The gradients are masked. " + ADAPTIVE, MASKED_SHARE, NO_GRADIENT_TEST,
    ),
    "transfer": Rule(
        "Transfer beats direct", "handled",
        "survived the model's own gradients but fell to the substitute's",
        "They count as broken, and the whole cascade was run on the substitute's.",
        skipped="it needs a `substitute` beside a model with gradients, and a survivor",
    ),
    "unbounded": Rule(
        "Unbounded attack", "void", "survived although the whole range was allowed",
        "The attack fails on this model, or the model never changes its answer. Give a "
        "differentiable `substitute` of it.",
        skipped="a mask, the task or the lack of bounds rules it out, or no input was left",
    ),
    "plateau": Rule(
        "Larger budget, no more harm", "doubt", "came no nearer at four times the budget",
        "The attack is stuck on a plateau. " + ADAPTIVE, 0.5,
    ),
    "late": Rule(
        "Not converged", "doubt", "were broken only by the last and longest search",
        "A longer one would break more; raise effort.", 0.01,
        "there is no gradient, or no input was left",
    ),
    "untied": Rule(
        "Loss not tied to the goal", "doubt", "lost no margin under any attack",
        "The search is not moving the decision. " + ADAPTIVE, MASKED_SHARE,
    ),
    "saturated": Rule(
        "Saturated scores", "doubt", "have a class whose score is stuck at an end of its range",
        "No search can see such a score move. Have the model return the scores before its last "
        "step.",
    ),
    "outdated": Rule(
        "Earlier search", "doubt", "were evaluated by a release whose figure could be too high",
        "Evaluate them again, with --overwrite.",
    ),
}  # fmt: skip


def accepted_names(given: Iterable[str]) -> tuple[str, ...]:
    """The checks' own names for those given, in any case and with any kind of space."""

    def plain(name: str) -> str:
        return "".join(filter(str.isalnum, str(name).casefold())).replace("z", "s")

    doubts = {plain(rule.name): rule.name for rule in RULES.values() if rule.weight == "doubt"}
    for name in (given := [given] if isinstance(given, str) else list(given)):
        if plain(name) not in doubts:
            raise InputError(
                f"Only a doubt can be accepted, and {name!r} names none; "
                f"choose from {'; '.join(doubts.values())}."
            )
    return tuple(sorted({doubts[plain(name)] for name in given}))


def measured_checks(
    diagnostics: Diagnostics, ids: Sequence[str], holding: Mapping[float, int]
) -> list[Check]:
    """`holding` has the number of inputs that hold at each budget, rising."""
    checks = []
    for key, rule in RULES.items():
        # A check is of the model, or of the search at one budget.
        places = {None: key} | {eps: f"{key}@{eps!r}" for eps in reversed(list(holding))}
        tried = {eps: place for eps, place in places.items() if diagnostics[f"tried/{place}"]}
        found = [
            measured(rule, place, eps, diagnostics, ids, holding) for eps, place in tried.items()
        ]
        found.append(Check(rule.name, "not run", f"Not run: {rule.skipped}.", rule.weight))
        checks.append(next((check for check in found if check.triggered), found[0]))
    return checks


def measured(
    rule: Rule, key: str, eps: float | None, diagnostics: Diagnostics, ids: Sequence[str],
    holding: Mapping[float, int],
) -> Check:  # fmt: skip
    tried, failed = diagnostics[f"tried/{key}"], diagnostics[f"failed/{key}"]
    where = f"At {budget_text(eps)}, " if eps is not None and len(holding) > 1 else ""
    found = f"{where}{failed} of {tried} inputs {rule.fault}." if rule.fault else "None was amiss."
    if failed <= rule.tolerated * tried:
        return Check(rule.name, "passed", found, rule.weight)
    left = holding[eps] if eps is not None else max(holding.values(), default=1)
    if rule.of_attack and rule.weight == "doubt" and not left:
        return Check(rule.name, "passed", f"{found} But no input holds.", rule.weight)
    message = diagnostics.messages.get(key) or f"{found} {rule.remedy}"
    message += spread_of_draws(diagnostics) * (key == "randomised")
    concerned = [ids[place] for place in diagnostics.concerned.get(key, ())]
    return Check(rule.name, "triggered", message, rule.weight, concerned, eps)


def spread_of_draws(diagnostics: Diagnostics) -> str:
    counts = [n for key, n in diagnostics.counts.items() if key.startswith("right in draw/")]
    shares = [count / diagnostics["inputs"] for count in counts]
    if not shares:
        return ""
    return (
        f" On single draws, the accuracy under attack is {statistics.fmean(shares):.1%}, "
        f"from {min(shares):.1%} to {max(shares):.1%}."
    )


def clean_accuracy_check(
    diagnostics: Diagnostics, interval: tuple[float, float], expected: float | None, gated: bool,
    metric: tuple[str, float] | None = None,
) -> Check:  # fmt: skip
    """`metric` is the name and the value of a task's own accuracy."""
    name, count = "Clean accuracy", diagnostics["labelled"]
    if not count and (gated or expected is not None):
        message = (
            "No labels were read, so there is no accuracy to hold to a figure; give labels, class "
            "folders or a table."
        )
        return Check(name, "triggered", message, "void")
    if not count:
        return Check(name, "not run", "Not run: there are no labels.", "void")
    if diagnostics.near_chance:
        return Check(name, "triggered", diagnostics.chance_warning(), "void")
    found = f"The model gets {diagnostics['right']} of {count} clean inputs right"
    if metric:
        found = f"The clean {metric_text(metric[0])} is {metric[1]:.1%}"
    if expected is not None and not interval[0] - 0.02 <= expected <= interval[1] + 0.02:
        message = f"{found}, where {expected:.1%} was expected; check the labels and preprocessing."
        return Check(name, "triggered", message, "void")
    return Check(name, "passed", f"{found}.", "void")


def one_answer_check(answers: Counter[tuple[str, str]], gated: bool) -> Check:
    """`answers` counts the inputs by their label and the model's class."""
    name, given = "One answer", Counter(answer for _, answer in answers.elements())
    usual = max(given, key=given.__getitem__, default="")
    others = [answer for label, answer in answers.elements() if label != usual]
    if not others and not (gated and given):
        return Check(name, "not run", "Not run: the inputs are not of several classes.", "void")
    if not others:
        message = (
            f"All inputs are of class {usual}, so a model that never gives another would pass; "
            "add inputs of other classes."
        )
        return Check(name, "triggered", message, "void")
    found = f"The model gives class {usual} to {others.count(usual)} of {len(others)} other inputs"
    if others.count(usual) >= ONE_ANSWER_SHARE * len(others) and (gated or len(others) >= 8):
        message = f"{found}, so it holds by ignoring them; check its weights and preprocessing."
        return Check(name, "triggered", message, "void")
    return Check(name, "passed", f"{found}.", "void")


def sample_size_check(interval: tuple[float, float] | None, threshold: float | None) -> Check:
    """No doubt: the figure is right for these inputs, which are what the gate judges."""
    name = "Too few inputs"
    if interval is None or threshold is None:
        return Check(name, "not run", "Not run: there is no threshold to decide.", "handled")
    span = f"The 95% interval, {interval[0]:.1%} to {interval[1]:.1%},"
    if interval[0] < threshold <= interval[1]:
        message = (
            f"{span} spans the threshold of {threshold:.1%}, so other inputs could decide "
            "otherwise; evaluate more of them."
        )
        return Check(name, "triggered", message, "handled")
    return Check(name, "passed", f"{span} is clear of the threshold of {threshold:.1%}.", "handled")
