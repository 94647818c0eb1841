"""Adversarial training: the batches, the watch on held-out inputs, and the best weights."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from yoao.attacks.build import check_range
from yoao.attacks.margin_pgd import climb, noise
from yoao.core.errors import InputError
from yoao.core.heap import reusing_freed_memory
from yoao.core.network import Model, Network, set_mode
from yoao.core.oracle import Oracle
from yoao.core.problem import Problem
from yoao.core.samples import Samples, working_dtype
from yoao.core.seeds import derived_seed, own_random_numbers, reseed
from yoao.core.threat import Threat
from yoao.core.tuning import has_fast_bfloat16
from yoao.data.indexed import Indexed, random_split
from yoao.losses import RECIPES
from yoao.models.weights import with_weights
from yoao.tasks.classification.classifier import Classifier
from yoao.tasks.classification.task import ClassGoal, check_classes
from yoao.training import augment
from yoao.training.config import TrainingConfig
from yoao.training.loop import Loop, Schedule, memory_order

FROM_SCRATCH, FINE_TUNING = 4e-3, 3e-4  # the peak learning rates
RAMP = 0.3  # the share of the steps over which the budget grows from 0
SHORTEST_RAMP = 40  # steps, so that a short run too learns something before the budget comes
STEPS_AT_ONCE = 20  # between looks at the loss, each of which makes a GPU wait
COLLAPSE = 0.2  # a fall in robust accuracy that is catastrophic, as in Wong et al. 2020


@dataclass
class Record:
    """What has happened so far, apart from the tensors."""

    learning_rate: float
    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    losses: float = 0.0  # summed over this epoch's steps
    seconds: float = 0.0


class RecipeLoss(nn.Module):
    """A module, so that DistributedDataParallel can wrap all of a step's passes."""

    def __init__(self, model: nn.Module, learner: Model, config: TrainingConfig) -> None:
        super().__init__()
        self.model, self.learner, self.config = model, learner, config

    def forward(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        config, threat = self.config, self.config.threat
        return RECIPES[config.recipe](
            self.learner, images, labels, eps=eps, norm=threat.norm.name, bounds=threat.bounds,
            **config.options,
        )  # fmt: skip


class Trainer:
    """Among `size` processes, the one with `rank` 0 keeps the record and the best weights."""

    figures = "clean_accuracy", "robust_accuracy"  # the names of what `measure` gives
    reader: type[Network] = Classifier

    def __init__(
        self, model: Any, data: Indexed, config: TrainingConfig, rank: int = 0, size: int = 1
    ) -> None:
        if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
            raise InputError(
                "Training needs a torch.nn.Module with weights that require gradients."
            )
        self.model, self.data, self.config, self.rank, self.size = model, data, config, rank, size
        self.classifier, learner = self.read_through(model)
        self.classifier.resize = self.in_own_units if self._ranged else None
        self.device, seed = self.classifier.device, int(config.threat.seed)
        held = config.held_out or min(1000, max(data.count // 10, 1))
        if min(data.count - held, config.batch_size) < 2 * size:
            raise InputError(
                f"Of {data.count} inputs {held} are held out, and a batch has {config.batch_size}; "
                f"at least {2 * size} must be left in each."
            )
        self.training, self.held_out = random_split(data.count, held, seed)
        self.unreadable: set[int] = set()
        self._widened: list[tuple[Tensor, torch.dtype]] = []
        self._own_dtype = self.classifier.dtype
        self.steps_per_epoch = max(len(self.training) // config.batch_size, 1)

        clean = self.measure(attack=False)[0]
        tuning = self.is_trained(clean) or config.new_head
        rate = config.learning_rate or (FINE_TUNING if tuning else FROM_SCRATCH)
        self.record, self.best = Record(rate), self.weights()
        steps = config.epochs * self.steps_per_epoch
        schedule = Schedule(steps, config.batch_size, rate, config.weight_decay, seed)
        self.loop = Loop(model, len(self.training), schedule, muon=not tuning)
        self.loss: nn.Module = RecipeLoss(model, learner, config)
        first = self._read(self.held_out[: config.batch_size]).inputs
        self.augment = augment.choose(config.augment, first.shape[1:])
        self.classifier.channels_last &= memory_order(model, first) == torch.channels_last
        self.half = config.threat.precision == "auto" and has_fast_bfloat16(self.device)

    @property
    def subject(self) -> nn.Module:
        """The model as it was given, or in its adapter."""
        return self.model

    @property
    def network(self) -> nn.Module:
        """The module whose weights are stored."""
        return self.model

    def read_through(self, model: Model) -> tuple[Network, Model]:
        """The model as the attacks take it, and as the recipes do."""
        network = self.reader(model, self.config.threat.normalize, torch.device("cpu"))
        return network, network

    @property
    def _ranged(self) -> bool:
        """If each feature has a range of its own, the recipes work in shares of those."""
        return bool((features := self.config.threat.features) and features.ranges)

    def _ranges(self, like: Tensor) -> tuple[Tensor, Tensor]:
        features, shape = self.config.threat.features, like.shape[1:]
        ends = features and features.ends(shape)
        assert ends
        low, high = (end.to(like).view(shape) for end in ends)
        return low, high - low

    def in_own_units(self, shares: Tensor) -> Tensor:
        low, width = self._ranges(shares)
        return low + shares * width

    def _in_shares(self, inputs: Tensor) -> Tensor:
        features, x = self.config.threat.features, inputs.flatten(1)
        assert features
        features.check(x, features.ends(inputs.shape[1:]), torch.zeros(x.shape[1]).bool())
        low, width = self._ranges(inputs)
        return ((inputs - low) / width.where(width > 0, 1)).clamp(0, 1)

    def check_labels(self, labels: Tensor) -> None:
        check_classes("label", labels, self.classes)

    def augmented(self, samples: Samples) -> Samples:
        return Samples(augment.augmented(samples.inputs, self.augment), samples.labels)

    def is_trained(self, clean: float) -> bool:
        return clean > (1 + 1 / self.classes) / 2

    def run(self, progressed: Callable[[int], None]) -> None:
        """`progressed` is told of each few steps. The model ends with its best weights."""
        loop, record = self.loop, self.record
        self.widen()
        if self.size > 1:
            self.loss = nn.parallel.DistributedDataParallel(self.loss, find_unused_parameters=True)
        with self._training():
            while (before := loop.done) < loop.schedule.steps:
                start, end = time.perf_counter(), self.steps_per_epoch * (len(record.history) + 1)
                loss = loop.advance(self._loss_of, min(before + STEPS_AT_ONCE, end))
                if not math.isfinite(loss):
                    with_weights(self.network, self.best)
                    raise InputError(
                        f"The loss is not finite by step {loop.done}, so the best weights so far "
                        "were put back; lower learning_rate, or look for NaN in the model."
                    )
                record.losses += loss * (loop.done - before)
                record.seconds += time.perf_counter() - start
                if loop.done == end:
                    self._end_epoch()
                progressed(loop.done - before)
        with_weights(self.network, self.best)

    def widen(self) -> None:
        """Half precision would swallow the updates, so it is float32 until `run` ends."""
        for tensor in chain(self.model.parameters(), self.model.buffers()):
            if tensor.dtype in (torch.float16, torch.bfloat16):
                self._widened.append((tensor, tensor.dtype))
                tensor.data = tensor.data.float()
        if self._widened:
            self.classifier.dtype = torch.float32

    def notes(self) -> list[str]:
        robust = [epoch[self.figures[1]] for epoch in self.record.history]
        fallen = (n for n in range(1, len(robust)) if max(robust[:n]) - robust[n] > COLLAPSE)
        left_out = f"{len(self.unreadable)} inputs could not be read, and were left out."
        return [left_out] * bool(self.unreadable) + [
            f"Robust accuracy collapsed to {robust[n]:.1%} in epoch {n + 1} (catastrophic "
            f"overfitting). The weights of epoch {self.record.best_epoch} were kept; try the "
            "recipe pgd, or a smaller budget."
            for n in list(fallen)[:1]
            if self.config.recipe != "standard"
        ]

    def weights(self) -> dict[str, Tensor]:
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.network.state_dict().items()
            if isinstance(value, Tensor)
        }

    def measure(self, attack: bool) -> tuple[float, float]:
        """The held-out accuracy: clean, and under two ten-step attacks of unlike kinds."""
        right = robust = 0
        with self.classifier.borrowed(int(self.config.threat.seed)):
            for rows in torch.tensor(self.held_out).split(self.config.batch_size):
                samples = self._read(rows.tolist())
                assert samples.labels is not None
                x, settings = samples.inputs.flatten(1), self.config.threat
                oracle = Oracle(self.classifier, samples.inputs.shape[1:], len(x))
                threat = Threat(x, settings.norm, self.config.eps, settings.bounds)
                problem = Problem.without_clean_pass(
                    oracle, ClassGoal(samples.labels), threat
                ).with_clean_pass()
                self.classes = problem.clean.shape[1]
                self.check_labels(samples.labels)
                problem = problem[problem.attackable()]
                right += len(problem)
                for smoothing in (1.0, 0.0) * (attack and self.config.eps > 0):
                    if len(problem):
                        best = climb(
                            problem, problem.x + noise(problem) / 2, 10, smoothing=smoothing
                        )
                        problem = problem[problem.all_rows()[best.score >= 0]]
                robust += len(problem)
        return right / len(self.held_out), robust / len(self.held_out)

    def _end_epoch(self) -> None:
        record = self.record
        clean, robust = self.measure(attack=True) if self.rank == 0 else (0, 0)
        record.history.append({
            "epoch": len(record.history) + 1, "loss": record.losses / self.steps_per_epoch,
            self.figures[0]: clean, self.figures[1]: robust, "seconds": record.seconds,
        })  # fmt: skip
        record.losses = 0.0
        key = self.figures[self.config.recipe != "standard"]
        top = max(epoch[key] for epoch in record.history)
        # Within sampling error the later weights are the better bet, as the rate falls to 0.
        error = math.sqrt(abs(top * (1 - top)) / len(self.held_out))
        if record.history[-1][key] >= top - error:
            record.best_epoch = len(record.history)
            self.best = {name: v.to(self.best[name].dtype) for name, v in self.weights().items()}

    def _loss_of(self, batch: list[int]) -> Tensor:
        step, schedule = self.loop.done, self.loop.schedule
        reseed(derived_seed(schedule.seed, step, self.rank), self.device)
        samples = self._read([self.training[place] for place in batch[self.rank :: self.size]])
        assert samples.labels is not None
        self.check_labels(samples.labels)
        samples = self.augmented(samples)
        # If the budget comes too soon, the network learns to give one answer to everything.
        ramp = max(RAMP * schedule.steps, min(SHORTEST_RAMP, 0.8 * schedule.steps))
        eps = self.config.eps * min(1, (step + 1) / ramp)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.half):
            return self.loss(samples.inputs, samples.labels, eps)

    def _samples(self, rows: list[int]) -> Samples:
        return self.data.read(rows)

    def _read(self, rows: list[int]) -> Samples:
        samples = self._samples(rows)
        if samples.labels is None:
            raise InputError("Training needs labels; give class folders, a table or an array.")
        inputs = samples.inputs.to(self.device, working_dtype(samples.inputs))
        readable = inputs.flatten(1).sum(1).isfinite()
        self.unreadable.update(
            row for row, ok in zip(rows, readable.tolist(), strict=True) if not ok
        )
        if not readable.any():
            raise InputError("A whole batch cannot be read, or is not finite; check the data.")
        inputs, labels = inputs[readable], samples.labels.to(self.device)[readable]
        inputs = self._in_shares(inputs) if self._ranged else inputs
        check_range(
            Threat(inputs.flatten(1), self.config.threat.norm, None, self.config.threat.bounds)
        )
        return Samples(inputs, labels)

    @contextmanager
    def _training(self) -> Iterator[None]:
        """A model that is in training mode already keeps any layers that its owner froze."""
        modes = {module: module.training for module in self.model.modules()}
        try:
            with own_random_numbers(0, self.device), reusing_freed_memory():
                if not self.model.training:
                    set_mode(self.model, True)
                yield
        finally:
            self.model.zero_grad()
            while self._widened:
                tensor, dtype = self._widened.pop()
                tensor.data = tensor.data.to(dtype)
            self.classifier.dtype = self._own_dtype
            for module, training in modes.items():
                module.training = training
