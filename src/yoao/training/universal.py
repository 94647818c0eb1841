"""One perturbation v for a whole data set."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.build import build_problem, make_threat, task_of
from yoao.attacks.config import AttackConfig, check_whole
from yoao.attacks.method import Method, free
from yoao.core.errors import InputError
from yoao.core.fitting import fitted
from yoao.core.heap import reusing_freed_memory
from yoao.core.network import Model
from yoao.core.norms import TINY, Linf, unit
from yoao.core.oracle import Cost, Oracle
from yoao.core.outputs import spread
from yoao.core.problem import Problem, Verdicts
from yoao.core.rows import where
from yoao.core.samples import working_dtype
from yoao.core.seeds import derived_seed, reseed
from yoao.core.task import Request
from yoao.core.threat import Threat
from yoao.data.indexed import Indexed, random_split
from yoao.data.patches import checked_share
from yoao.tasks.classification.task import ClassGoal, Classification
from yoao.training import augment
from yoao.training.loop import Batches

STEPS_INSIDE = "once", "tight", "deepfool", "superdeepfool", "yoao", "yoao-released"
CAP, USUAL_SPREAD = 9, 25  # the loss's cap, on logits scaled to that spread


@dataclass(frozen=True)
class UniversalConfig:
    settings: AttackConfig  # the threat and the target
    method: str
    epochs: int | None
    patch: float | None = None  # the share of the area that it covers

    @classmethod
    def resolve(
        cls, method: str, norm: str, eps: float | str | None, epochs: int | None,
        patch: float | None = None, **others: Any,
    ) -> "UniversalConfig":  # fmt: skip
        if method not in ("gradient", *STEPS_INSIDE):
            raise InputError(
                f"There is no method {method!r}; choose from gradient, {', '.join(STEPS_INSIDE)}."
            )
        if epochs is not None:
            check_whole("epochs", epochs, least=1)
        if patch is not None:
            if eps is not None or method != "gradient":
                raise InputError(
                    "A patch's pixels take any value, and are fitted by gradient; "
                    "leave out eps and method."
                )
            patch = checked_share(patch)
            settings = AttackConfig.resolve("tight", "l0", None, None, {}, **others)
        elif eps is None:
            raise InputError(
                "A universal perturbation needs a budget; give eps, such as 10/255, or a patch."
            )
        else:
            settings = AttackConfig.resolve("pgd", norm, eps, None, {}, **others)
        if isinstance(settings.targets, int):
            check_whole("targets", settings.targets, least=0)
        if settings.targets is not None and torch.as_tensor(settings.targets).numel() != 1:
            raise InputError("One perturbation has one target; give a single class.")
        if method != "gradient":
            AttackConfig.resolve(method, None, None, None, {}, **others)  # which may have no target
        name = "patch" if patch else f"universal, {method}"
        return cls(replace(settings, name=name, options={}), method, epochs, patch)


def applying(settings: AttackConfig, perturbation: Tensor) -> AttackConfig:
    """The settings of a run whose one move is to add the perturbation."""

    def add(problem: Problem) -> Tensor:
        if problem.oracle.shape != perturbation.shape:
            raise InputError(
                f"The perturbation has shape {tuple(perturbation.shape)}, and the inputs "
                f"{tuple(problem.oracle.shape)}; bring them to its size, or if it is a patch, "
                "give its share of the area as patch."
            )
        return problem.x + perturbation.to(problem.x).flatten()

    method = Method(add, free(settings.norm.name), 0)
    # The budget is kept already, and projecting again could make v differ between inputs.
    return replace(settings, method=method, eps=None)


def split(count: int, seed: int) -> tuple[list[int], list[int]]:
    """The rows to fit to, and a fifth of them, at most 2,000, to score on."""
    if count < 2:
        raise InputError(
            "One input cannot be both fitted to and held out; give more, or test data."
        )
    return random_split(count, min(max(count // 5, 1), 2000), seed)


class Fitter:
    """Fits v to some `rows` of the data. The model's own clean classes stand for the labels."""

    batch = 16  # at most; small, so that a given number of passes gives v many steps
    usual_steps = 8, 300, 2500  # so many epochs, but at least and at most so many steps
    betas = 0.8, 0.99  # of Adam

    def __init__(
        self, model: Model, data: Indexed, rows: list[int], config: UniversalConfig,
        device: torch.device | None = None,
    ) -> None:  # fmt: skip
        self.data, self.rows, self.config, self.settings = data, rows, config, config.settings
        first, self.task = data.read(rows[: self.batch]).inputs, task_of(self.settings)
        self.network = self.task.network(model, self.settings.normalize, device or first.device)
        self.oracle = Oracle(self.network, first.shape[1:], self.settings.batch_size)
        self.threat = self._threat(first)
        gradient = config.method == "gradient"
        self.batches = Batches(
            len(rows), self.batch_size() if gradient else 1, int(self.settings.seed)
        )
        self.steps = self.batches.per_epoch * (config.epochs or 1)
        if gradient and not config.epochs:
            epochs, fewest, most = self.usual_steps
            self.steps = min(max(epochs * self.steps, fewest), most)
        self.done, self.v = 0, self.start()
        self._latent = self.v.clone()
        self._adam = torch.optim.Adam([self._latent], betas=self.betas, eps=1e-20)
        self._clean: dict[int, Any] = {}

    def batch_size(self) -> int:
        return self.batch

    def start(self) -> Tensor:
        return torch.zeros_like(self.threat.x[0])

    def fit(self, progressed: Callable[[int], None]) -> Tensor:
        settings, x = self.settings, self.threat.x
        with self.network.borrowed(settings.seed), reusing_freed_memory():
            self.oracle.cost = Cost.zero(len(x), x.device)
            count = self.steps * self.batches.size
            half, fit_batch = settings.precision == "auto", settings.batch_size is None
            if self.network.gives_tensors:
                self.oracle = fitted(self.oracle, x.nan_to_num(0, 0, 0), count, 1, half, fit_batch)
            self.prepare()
            while self.done < self.steps:
                reseed(derived_seed(self.batches.seed, self.done), x.device)
                if len(problem := self._batch()):
                    self.v = self.step(problem)
                self.done += 1
                progressed(1)
        return self.finished(self.v)

    def prepare(self) -> None:
        """With the model at hand, before the first step."""

    def step(self, problem: Problem) -> Tensor:
        """The next v."""
        move = self._descent if self.config.method == "gradient" else self._construction
        return self.settings.norm.shrink(move(problem), self.eps)

    def state(self) -> dict[str, Tensor]:
        own = {"done": torch.tensor(self.done), "v": self.v, "latent": self._latent}
        return {name: t.cpu().clone() for name, t in (own | self._adam.state[self._latent]).items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.done, self.v = int(state.pop("done")), state.pop("v").to(self.v)
        self._latent.copy_(state.pop("latent"))
        self._adam.load_state_dict(self._adam.state_dict() | {"state": {0: state} if state else {}})

    def noise(self, v: Tensor) -> Tensor:
        """What `v` has to beat: a random perturbation of the same size."""
        generator = torch.Generator().manual_seed(int(self.settings.seed))
        draws = torch.randn(1, v.numel(), generator=generator).to(self.threat.x)
        draws = draws.sign() if isinstance(self.settings.norm, Linf) else unit(draws)[0]
        return self.finished(self.eps * draws[0])

    def finished(self, v: Tensor) -> Tensor:
        """In whole levels where the inputs are on a grid, so that x + v is a file as it stands."""
        if self.threat.levels:
            grey = self.threat.snap(torch.full_like(v[None], sum(self.threat.range) / 2))
            around = replace(self.threat, x=grey, mask=None, nearly_on_grid=False)
            v = (around.project(grey + v) - grey)[0]
        return v.view(self.oracle.shape).cpu()

    @property
    def eps(self) -> float:
        return self.settings.eps or 0.0

    def _descent(self, problem: Problem) -> Tensor:
        """Adam on the batch's mean cross-entropy, after Shafahi et al. 2020.

        The loss is capped, so that the inputs not yet fooled steer v. Adam moves a copy of v that
        may pass the budget at first, so that one batch cannot turn an entry that many agree on.
        """
        norm, shape, left = self.settings.norm, self.oracle.shape, 1 - self.done / self.steps
        scale = spread(problem.clean).mean().clamp(min=TINY) / USUAL_SPREAD

        def loss(logits: Tensor, part: slice) -> Tensor:
            return -problem.goal[part].loss(logits / scale).clamp(max=CAP)

        x = augment.augmented(problem.x.view(-1, *shape), augment.choose("auto", shape))
        points = problem.threat.project(x.flatten(1) + self.v)
        # The end needs the model's own gradient, and the start one that sees further.
        gradient = self.oracle.differentiate(points, problem.rows, loss, min(2 * left, 1))[1]
        entry = self.eps if isinstance(norm, Linf) else self.eps / math.sqrt(len(self.v))
        self._latent.grad, self._adam.param_groups[0]["lr"] = gradient.mean(0), entry * left
        self._adam.step()
        return self._latent.copy_(norm.shrink(self._latent, self.eps * (1 + left)))

    def _construction(self, problem: Problem) -> Tensor:
        """Moosavi-Dezfooli et al. 2017: where x + v is not yet fooled, add the least r that is."""
        v, u = self.v, problem.threat.project(problem.x + self.v)
        if problem.confirms(u):
            return v
        inner = AttackConfig.resolve(self.config.method, "l2", None, 10, {})
        around, first = (
            Threat(u, inner.norm, None, problem.threat.bounds),
            inner.method.first_gradient,
        )
        here = build_problem(self.oracle, around, Classification(), self._request(1), first)
        if not len(here.attackable()):
            return v
        points = around.project(inner.method.run(here, **inner.options))
        return v + (points - u)[0] if here.confirms(points) else v

    def _batch(self) -> Problem:
        return self.problem_of([self.rows[place] for place in self.batches[self.done]])

    def problem_of(self, rows: list[int]) -> Problem:
        """Those of these rows of the data that can be attacked."""
        threat = replace(self._threat(self.data.read(rows).inputs), eps=None, levels=None)
        problem = Problem.without_clean_pass(self.oracle, ClassGoal(threat.x[:, 0].long()), threat)
        clean = self.clean_outputs(rows, problem)
        goal = Classification().goal(clean, self._request(len(rows)))
        problem = replace(problem, goal=goal, clean=clean, verdicts=Verdicts.none(threat.x, clean))
        return problem[where(clean.isfinite().all(1) & threat.x.sum(1).isfinite())]

    def clean_outputs(self, rows: list[int], problem: Problem) -> Tensor:
        if not all(row in self._clean for row in rows):
            self._clean |= zip(rows, self.oracle.outputs(problem.x, problem.rows), strict=True)
        return torch.stack([self._clean[row] for row in rows])

    def _request(self, count: int) -> Request:
        rows, target = torch.arange(count, device=self.v.device), self.settings.targets
        return Request(
            rows, None, None if target is None else 0 * rows + int(torch.as_tensor(target))
        )

    def _threat(self, inputs: Tensor) -> Threat:
        x = inputs.to(self.network.device, working_dtype(inputs))
        return make_threat(x.flatten(1), None, self.settings)
