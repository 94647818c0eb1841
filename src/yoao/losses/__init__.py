"""Each training recipe as a loss for any loop: `loss = once(model, images, labels, eps=8 / 255)`.

Examples are made in evaluation mode, and no gradient of theirs reaches the weights. The loss is
then taken in the model's own mode. `norm` is "linf" or "l2", and `eps` is in the units of `bounds`.
Any auxiliary heads add their cross-entropy. For another task's loss, pass `for_task(model, task)`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from yoao.attacks.ascent import Step, ascend, steepest
from yoao.attacks.build import check_range
from yoao.attacks.pgd import ffgsm, random_start
from yoao.attacks.pgd import pgd as pgd_attack
from yoao.attacks.yoao import yoao as paper_step
from yoao.core.errors import InputError
from yoao.core.goals import NOT_FOOLED
from yoao.core.network import Model, Network
from yoao.core.norms import NORMS, dot
from yoao.core.oracle import Oracle, Passes
from yoao.core.problem import Problem
from yoao.core.samples import Samples, working_dtype
from yoao.core.threat import Threat
from yoao.losses.learner import Learner, LearnersLoss, divergence
from yoao.losses.learner import for_task as for_task
from yoao.tasks.classification.auxiliary import logits_of_each_head
from yoao.tasks.classification.classifier import Classifier
from yoao.tasks.classification.task import ClassGoal, check_classes
from yoao.tasks.own_loss import HigherLoss, OwnLoss

Bounds = tuple[float, float] | None
ONCE_STEP_SIZES = 0.7, 2.0  # in budgets; the second reaches a corner from any start
AUXILIARY_WEIGHT = 0.3  # of each such head's loss, as in Szegedy et al. 2015


def standard(
    model: Model, images: Tensor, labels: Tensor, *, eps: float = 0, norm: str = "linf",
    bounds: Bounds = (0, 1),
) -> Tensor:  # fmt: skip
    """No attack."""
    return cross_entropy(model, images, labels)


def once(
    model: Model, images: Tensor, labels: Tensor, *, eps: float, norm: str = "linf",
    bounds: Bounds = (0, 1),
) -> Tensor:  # fmt: skip
    """One smoothed gradient from a random start; forward passes choose each example's step.

    A network can learn to bend its exact gradient so that one step goes astray, which is
    catastrophic overfitting. The smoothed gradient and the choice of step leave it less to bend.
    """
    with attacking(model, images, labels, eps, norm, bounds) as problem:
        oracle, goal, threat = problem.oracle, problem.goal, problem.threat
        start = threat.project(random_start(problem))
        _, gradient = oracle.differentiate(
            start, problem.rows, lambda z, part: goal[part].loss(z), smoothing(threat)
        )
        step = steepest(eps)(Step(0, problem.rows, problem, start), gradient)
        trials = torch.stack([threat.project(start + size * step) for size in ONCE_STEP_SIZES])
        harm = torch.stack([goal.loss(oracle.outputs(u, problem.rows)) for u in trials])
        examples = trials[harm.argmax(0), problem.rows]
    return cross_entropy(model, examples.view_as(images), labels)


def yoao(
    model: Model, images: Tensor, labels: Tensor, *, eps: float, norm: str = "linf",
    bounds: Bounds = (0, 1),
) -> Tensor:  # fmt: skip
    """The paper's step, as its text has it, cut to the budget. A wrong input stays as it is."""
    if isinstance(model, Learner):
        raise InputError("The recipe yoao steps between classes; choose another, such as once.")
    with attacking(model, images, labels, eps, norm, bounds) as problem:
        free = problem.within(replace(problem.threat, norm=NORMS["l2"], eps=None)).with_clean_pass()
        right = free.goal.status(free.clean) == NOT_FOOLED
        examples = problem.threat.project(paper_step(free)).where(right[:, None], problem.x)
    return cross_entropy(model, examples.view_as(images), labels)


def fgsm_rs(
    model: Model, images: Tensor, labels: Tensor, *, eps: float, norm: str = "linf",
    bounds: Bounds = (0, 1),
) -> Tensor:  # fmt: skip
    """Wong, Rice and Kolter 2020: a step of 1.25ε from a random start."""
    with attacking(model, images, labels, eps, norm, bounds) as problem:
        examples = ffgsm(problem)
    return cross_entropy(model, examples.view_as(images), labels)


def n_fgsm(
    model: Model, images: Tensor, labels: Tensor, *, eps: float, norm: str = "linf",
    bounds: Bounds = (0, 1),
) -> Tensor:  # fmt: skip
    """De Jorge et al. 2022: noise of 2ε, then a step of ε, with no projection onto the budget."""
    with attacking(model, images, labels, 2 * eps, norm, bounds) as problem:
        free = problem.within(replace(problem.threat, eps=None))
        examples = ascend(free, steepest(eps), 1, random_start(problem))
    return cross_entropy(model, examples.view_as(images), labels)


def pgd(
    model: Model, images: Tensor, labels: Tensor, *, eps: float, norm: str = "linf",
    bounds: Bounds = (0, 1), steps: int = 10,
) -> Tensor:  # fmt: skip
    """Madry et al. 2018, with steps that add up to 2.5ε."""
    with attacking(model, images, labels, eps, norm, bounds) as problem:
        size = 2.5 * eps / steps
        examples = pgd_attack(problem, steps=steps, step_size=size, early_stop=False)
    return cross_entropy(model, examples.view_as(images), labels)


def trades(
    model: Model, images: Tensor, labels: Tensor, *, eps: float, norm: str = "linf",
    bounds: Bounds = (0, 1), steps: int = 10, beta: float = 6.0,
) -> Tensor:  # fmt: skip
    """Zhang et al. 2019: ℓ(x) + β·KL(P(x) ‖ P(u)), at the u that makes the divergence largest."""
    with attacking(model, images, labels, eps, norm, bounds) as problem:
        clean, goal = problem.oracle.outputs(problem.x, problem.rows), problem.goal

        def apart(output: Tensor, other: Tensor, part: slice = slice(None)) -> Tensor:
            if isinstance(goal, LearnersLoss):
                return goal.learner.divergence(output, other, goal.truth[part])
            return divergence(output, other)

        def gradient(step: Step) -> Passes:
            return problem.oracle.differentiate(
                step.u, problem.rows, lambda z, part: apart(clean[part], z, part)
            )

        # The divergence has no gradient at x itself.
        start = problem.x + 0.001 * problem.threat.span * problem.normal(problem.x.shape[1])
        u = ascend(problem, steepest(2.5 * eps / steps), steps, start, gradient=gradient)
    logits, loss, auxiliary = training_pass(model, images, labels)
    attacked, _, _ = training_pass(model, u.view_as(images), labels)
    return (loss + auxiliary).mean() + beta * apart(logits, attacked).mean()


def llr(
    model: Model, images: Tensor, labels: Tensor, *, eps: float, norm: str = "linf",
    bounds: Bounds = (0, 1), steps: int = 10, linearity: float = 2.0, slope: float = 0.6,
) -> Tensor:  # fmt: skip
    """Qin et al. 2019: ℓ(x) + λ·e(δ) + μ·|⟨δ, ∇ℓ(x)⟩|, at the δ with the largest error e.

    e(δ) = |ℓ(x + δ) − ℓ(x) − ⟨δ, ∇ℓ(x)⟩|. The weights are the authors', over their 2 on ℓ.
    Unlike there, δ is found by PGD's steps, not Adam's.
    """
    with attacking(model, images, labels, eps, norm, bounds) as problem:
        x, (clean, g) = problem.x, problem.gradient(problem.x)

        def loss_at(logits: Tensor) -> Tensor:
            if isinstance(problem.goal, ClassGoal):
                return F.cross_entropy(logits, problem.goal.labels, reduction="none")
            return problem.goal.loss(logits)

        def of_error(step: Step) -> Passes:
            logits, slope = problem.gradient(step.u)
            error = loss_at(logits) - loss_at(clean) - dot(step.u - x, g)
            return logits, error.sign()[:, None] * (slope - g)

        move = steepest(2.5 * eps / steps)
        u = ascend(problem, move, steps, random_start(problem), gradient=of_error)
    loss, auxiliary, gradient = losses_and_gradient(model, images, labels)
    linear = dot(u - x, gradient)
    rise = training_pass(model, u.view_as(images), labels)[1] - loss
    return (loss + auxiliary + linearity * (rise - linear).abs() + slope * linear.abs()).mean()


def igr(
    model: Model, images: Tensor, labels: Tensor, *, eps: float, norm: str = "linf",
    bounds: Bounds = (0, 1), weight: float | None = None,
) -> Tensor:  # fmt: skip
    """Ross and Doshi-Velez 2018: ℓ(x) + λ·‖∇ℓ(x)‖₂². λ is by default (r/2)², r the budget in L2."""
    loss, auxiliary, gradient = losses_and_gradient(model, images, labels)
    if weight is None:
        weight = eps**2 / 4 * (gradient.shape[1] if norm == "linf" else 1)
    return (loss + auxiliary + weight * dot(gradient, gradient)).mean()


RECIPES: dict[str, Callable[..., Tensor]] = {
    recipe.__name__.replace("_", "-"): recipe
    for recipe in (standard, once, yoao, fgsm_rs, n_fgsm, pgd, trades, llr, igr)
}


def smoothing(threat: Threat) -> float:
    """It suits the length of the step. Over a few grey levels the exact gradient is better."""
    entries = 1 if threat.norm.name == "linf" else threat.x.shape[1]
    width = min(4 * (threat.eps or 0) / entries**0.5 / threat.span, 1.25)
    return width if width > 0.1 else 0.0


def as_classifier(model: Model, images: Tensor) -> Any:
    model = model.network if isinstance(model, Learner) else model
    return model if isinstance(model, Network) else Classifier(model, None, images.device)


def classes_of(images: Tensor, labels: Any) -> Tensor:
    if (classes := Samples.checked(images, labels).labels) is None:
        raise InputError("A loss needs labels; pass one class index for each input.")
    return classes.to(images.device, copy=True)


def training_pass(model: Model, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, each example's cross-entropy, and the weighted one of any auxiliary heads."""
    if isinstance(model, Learner):
        loss = model.loss(output := model(images), model.truth(images, labels))
        return output, loss, torch.zeros_like(loss)
    classes = classes_of(images, labels)
    heads = logits_of_each_head(as_classifier(model, images), images.to(working_dtype(images)))
    check_classes("label", classes, heads[0].shape[1])
    classes = classes.to(heads[0].device)
    loss, *others = (F.cross_entropy(logits, classes, reduction="none") for logits in heads)
    return heads[0], loss, AUXILIARY_WEIGHT * sum(others, torch.zeros_like(loss))


def cross_entropy(model: Model, images: Tensor, labels: Tensor) -> Tensor:
    """Or a task's own loss, or a model's if that is its output."""
    if isinstance(model, OwnLoss):
        return model(images).mean()
    _, loss, auxiliary = training_pass(model, images, labels)
    return (loss + auxiliary).mean()


def losses_and_gradient(
    model: Model, images: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Both of `training_pass`'s losses, and the first one's flat input gradient, through which
    the weights can be trained."""
    with torch.inference_mode(False), torch.enable_grad():
        images = images.detach().clone().requires_grad_()
        _, loss, auxiliary = training_pass(model, images, labels)
        (gradient,) = torch.autograd.grad(loss.sum(), images, create_graph=True)
        return loss, auxiliary, gradient.flatten(1)


@contextmanager
def attacking(
    model: Model, images: Tensor, labels: Tensor, eps: float, norm: str, bounds: Bounds
) -> Iterator[Problem]:
    """The batch as an attack's problem, without the clean pass."""
    if norm not in ("linf", "l2"):
        raise InputError(f"Training has no norm {norm!r}; choose from linf, l2.")
    classifier, kind = as_classifier(model, images), images.device.type
    half, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    with (
        classifier.borrowed(seed=int(torch.randint(2**31, ()))),
        # Weights that were cast here, with no gradient, must not serve the training pass.
        torch.autocast(kind, dtype, enabled=half, cache_enabled=False),
    ):
        truth = (model.truth if isinstance(model, Learner) else classes_of)(images, labels)
        x = images.detach().flatten(1).to(working_dtype(images), copy=True)
        check_range(threat := Threat(x, NORMS[norm], eps, bounds))
        oracle = Oracle(classifier, images.shape[1:], len(x))
        if isinstance(model, Learner):
            yield Problem.without_clean_pass(oracle, LearnersLoss(model, truth), threat)
            return
        try:
            goal = HigherLoss() if isinstance(model, OwnLoss) else ClassGoal(truth)
            yield Problem.without_clean_pass(oracle, goal, threat)
        except (IndexError, RuntimeError):
            # Asking first would cost a pass in every step.
            check_classes("label", truth, classifier(images[:2].to(x.dtype)).shape[1])
            raise
