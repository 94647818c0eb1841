"""The self-checks, in words, and when each counts as triggered.

After Carlini et al. 2019, Athalye et al. 2018, Tramèr et al. 2020, Pintor et al. 2022, and
AutoAttack's flags. probes.py and cascade.py take the measurements.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from yoao.findings import Findings

# What a triggered check means for the figure: it stands, it may be too high, or it is void.
Weight = Literal["handled", "doubt", "void"]
MASKED_SHARE = 0.25
NO_SURVIVOR = "no input was left to try it on"


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "triggered", "not run"]
    message: str
    weight: Weight
    inputs: Sequence[str] = ()  # the ids of the first few that it concerns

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

    def applies(self, key: str, findings: Findings) -> bool:
        return findings[f"failed/{key}"] > self.tolerated * findings[f"tried/{key}"]


ADAPTIVE = "Try a higher effort, and an attack designed for this defence."
RULES = {
    "zero budget": Rule(
        "Zero budget", "void", "changed class on a second pass, with no perturbation",
        "The model's answer depends on more than its input; remove any state from it.",
        skipped="the model is randomised, or gets no input right",
    ),
    "invalid": Rule(
        "Valid examples", "handled",
        "had an example that was out of bounds, or did not fool the model on a fresh pass",
        "They are not counted as broken.", skipped="no input was broken",
    ),
    "randomised": Rule(
        "Randomness", "handled", "got different answers on repeated passes",
        "Gradients were averaged over draws, and each verdict is the majority's of 33 fresh ones.",
    ),
    "coupled": Rule(
        "Batch coupling", "void", "got other logits alone than in a batch",
        "The likely cause is a batch norm without running statistics; give it some, or set "
        "batch_size=1.", skipped="the model is randomised, or gets one input at a time",
    ),
    "probabilities": Rule(
        "Probability output", "handled", "got probabilities in place of logits",
        "The logits before the softmax were used, or else the logarithms.",
    ),
    "few classes": Rule(
        "Too few classes", "handled", "have under four classes, too few for AutoAttack's DLR loss",
        "The margin to each rival class was used, as for any model.",
    ),
    "bypassed": Rule(
        "Missing gradient", "handled", "had no gradient, or a zero or non-finite one",
        "Rounding or detaching steps were taken as the identity in the backward pass (BPDA), and "
        "a search without gradients was added.",
    ),
    "no gradient": Rule(
        "No gradient at all", "doubt", "gave no gradient, even through a substitute backward pass",
        "Only a search without gradients ran, which is far weaker; give a differentiable "
        "`substitute` of the model.",
    ),
    "misleading": Rule(
        "Misleading gradient", "doubt", "did not lose margin in a small step along the gradient",
        "A search without gradients was added. " + ADAPTIVE, MASKED_SHARE,
        "there is no gradient, the model is randomised, or no input was left",
    ),
    "unstable": Rule(
        "Unstable loss", "doubt", "had their margin moved by over a tenth by a tiny change",
        "Gradients were averaged over nearby points. " + ADAPTIVE, MASKED_SHARE,
        "the model is randomised, or no input was left",
    ),
    "active": Rule(
        "Optimisation inside the model", "void",
        "made the model compute gradients or change its own state",
        "Such a defence needs an attack designed for it.",
    ),
    "masked": Rule(
        "Black box beats white box", "doubt",
        "came nearer to breaking in a short random search than under all the gradient attacks",
        "The gradients are masked, so effort was moved to that search. " + ADAPTIVE, MASKED_SHARE,
        "there is no gradient, the model is randomised, or no input was left",
    ),
    "noise": Rule(
        "Noise beats the attack", "doubt", "survived every attack but fell to random noise",
        "They count as broken. " + ADAPTIVE,
    ),
    "fgsm": Rule(
        "One step beats many", "doubt", "survived every attack but fell to FGSM",
        "They count as broken. " + ADAPTIVE, 0.01, "there is no gradient, or no input was left",
    ),
    "transfer": Rule(
        "Transfer beats direct", "doubt",
        "survived the model's own gradients but fell to the substitute's",
        "They count as broken. " + ADAPTIVE,
        skipped="it needs a `substitute` beside a model with gradients, and a survivor",
    ),
    "unbounded": Rule(
        "Unbounded attack", "void", "survived although the whole range was allowed",
        "The attack fails on this model, or the model never changes its answer. Give a "
        "differentiable `substitute` of it.",
        skipped="a mask or the lack of bounds rules it out, or no input was left",
    ),
    "plateau": Rule(
        "Larger budget, no more harm", "doubt", "came no nearer at four times the budget",
        "The attack is stuck on a plateau. " + ADAPTIVE, 0.5,
    ),
    "late": Rule(
        "Not converged", "doubt", "were broken only by the last gradient stage",
        "More steps would break more; raise effort.", 0.01, "there is no gradient, or no survivor",
    ),
    "inside": Rule(
        "Ball out of reach", "doubt", "never got a tenth of the budget away from their input",
        "The search does not use the budget; check the bounds and the mask.", 0.5,
    ),
    "lost": Rule(
        "Lost success", "doubt", "fooled the model during the search, but not in the end",
        "The model's answers are not repeatable; remove any state from it.",
        skipped="the model is randomised, or no input was left",
    ),
    "unfaithful": Rule(
        "Substitute not faithful", "handled",
        "fooled the tuned view of the model, but not the model",
        'Only the model\'s own verdicts count; precision="full" narrows the gap.',
        skipped="the search used the model's own forward pass",
    ),
    "untied": Rule(
        "Loss not tied to the goal", "doubt", "lost no margin under any attack",
        "The search is not moving the decision. " + ADAPTIVE, MASKED_SHARE,
    ),
    "scale": Rule(
        "Sensitive to logit scale", "doubt",
        "got another search direction when the logits were divided by 100",
        "The gradient overflows or underflows; return logits of an ordinary size.", MASKED_SHARE,
        "there is no gradient, the model is randomised, or no input was left",
    ),
}  # fmt: skip


def measured_checks(findings: Findings, ids: Sequence[str]) -> list[Check]:
    checks = []
    for key, rule in RULES.items():
        tried, failed = findings[f"tried/{key}"], findings[f"failed/{key}"]
        found = f"{failed} of {tried} inputs {rule.fault}."
        if not tried:
            checks.append(Check(rule.name, "not run", f"Not run: {rule.skipped}.", rule.weight))
        elif rule.applies(key, findings):
            concerned = [ids[place] for place in findings.concerned[key]]
            message = f"{found} {rule.remedy}{spread_of_draws(findings) * (key == 'randomised')}"
            checks.append(Check(rule.name, "triggered", message, rule.weight, concerned))
        else:
            checks.append(Check(rule.name, "passed", found, rule.weight))
    return checks


def spread_of_draws(findings: Findings) -> str:
    counts = [n for key, n in findings.counts.items() if key.startswith("right in draw/")]
    shares = [count / findings["inputs"] for count in counts]
    if not shares:
        return ""
    return (
        f" On single draws, the accuracy under attack is {statistics.fmean(shares):.1%}, "
        f"from {min(shares):.1%} to {max(shares):.1%}."
    )


def clean_accuracy_check(
    findings: Findings, interval: tuple[float, float], expected: float | None
) -> Check:
    name, count = "Clean accuracy", findings["labelled"]
    if not count:
        return Check(name, "not run", "Not run: there are no labels.", "void")
    if findings.near_chance:
        return Check(name, "triggered", findings.chance_warning(), "void")
    found = f"The model gets {findings['right']} of {count} clean inputs right"
    if expected is not None and not interval[0] - 0.02 <= expected <= interval[1] + 0.02:
        message = f"{found}, where {expected:.1%} was expected; check the labels and preprocessing."
        return Check(name, "triggered", message, "void")
    return Check(name, "passed", f"{found}.", "void")


def sample_size_check(interval: tuple[float, float] | None, threshold: float | None) -> Check:
    name = "Too few inputs"
    if interval is None or threshold is None:
        return Check(name, "not run", "Not run: there is no threshold to decide.", "doubt")
    span = f"The 95% interval, {interval[0]:.1%} to {interval[1]:.1%},"
    if interval[0] < threshold <= interval[1]:
        message = f"{span} spans the threshold of {threshold:.1%}; evaluate more inputs to decide."
        return Check(name, "triggered", message, "doubt")
    return Check(name, "passed", f"{span} is clear of the threshold of {threshold:.1%}.", "doubt")
