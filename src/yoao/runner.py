"""Runs one attack over a stream of inputs, a pool at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.core.classifier import Classifier, Model
from yoao.core.heap import reusing_freed_memory
from yoao.core.normalization import better_normalization
from yoao.core.probe import Cost, Probe
from yoao.core.problem import Problem
from yoao.core.quirks import allow_for_quirks
from yoao.core.result import Result
from yoao.core.rows import where
from yoao.core.samples import Samples, working_dtype
from yoao.core.seeds import derived_seed, reseed
from yoao.core.threat import Threat
from yoao.core.verify import verify
from yoao.data.imageset import ImageSet
from yoao.data.resampling import ThroughLoader
from yoao.data.stream import count_inputs, pools
from yoao.errors import InputError
from yoao.findings import Findings
from yoao.models.detectors import is_detector
from yoao.posing import (
    check_images,
    make_threat,
    pool_mask,
    pool_targets,
    pose,
    rows_on_grid,
    units_warning,
)
from yoao.settings import Settings
from yoao.store.cache import open_cache
from yoao.store.results import rows_of

SET_UP_ROWS = 8


@dataclass
class Outcome:
    """One pool's results."""

    samples: Samples
    result: Result
    findings: Findings
    columns: dict[str, list[Any]] = field(default_factory=dict)  # more of results.csv
    saved: Result | None = None  # the examples to save, where they are not `result`'s
    as_png: list[bool] | None = None  # which of those are 8-bit, if only some are
    saves: tuple[str, ...] = ("fooled",)  # the statuses whose images are saved
    details: Any = None  # more to keep until the run is finished; it must fit in JSON

    def rows(self, ids: Sequence[str], class_names: Sequence[str]) -> list[dict[str, str]]:
        result, samples = self.saved or self.result, self.samples
        labelled = samples.labels is not None
        return list(rows_of(result, samples.inputs, ids, class_names, labelled, self.columns))


class Runner:
    """A pool's results depend on its own inputs and place alone, so any process can take it."""

    repeats = 0  # of the test for randomness
    usual_accuracy = 0.7  # Under it, other normalisations are worth their passes.

    def __init__(self, model: Model, data: Any, labels: Any, settings: Settings) -> None:
        if isinstance(data, ImageSet):
            settings = replace(settings, stored_levels=data.levels)
        self.data, self.labels, self.settings = data, labels, settings
        if is_detector(model):
            raise InputError("This model is an object detector; use detect.")
        self.count = count_inputs(data)
        device = data.device if isinstance(data, Tensor) else torch.device("cpu")
        self.classifier = Classifier(model, settings.normalize, device)
        self.own_sizes = isinstance(data, ImageSet) and data.own_sizes
        if self.own_sizes and data.loader:
            self.classifier.resize = ThroughLoader(data.loader, data.bounds)
        self.substitute = None
        if settings.substitute is not None:
            self.substitute = self.classifier.alongside(settings.substitute)
        self.fixed_pool_size = 1 if self.own_sizes else None
        self.probe: Probe | None = None
        self.labelled = self.examined = False

    def run(self, receive: Callable[[Outcome], None], starts: Iterable[int] | None = None) -> None:
        """Hands over each pool, or those of an ImageSet that begin at `starts`. None is kept."""
        stream = pools(self.data, self.labels, self.pool_size, starts)
        with ExitStack() as stack:
            for classifier in filter(None, (self.substitute, self.classifier)):
                stack.enter_context(classifier.borrowed(self.settings.seed))
            stack.enter_context(reusing_freed_memory(large_blocks=not self.own_sizes))
            for samples in stream:
                outcome = self.solve(samples)
                outcome.result = outcome.result.to(samples.inputs.device)
                receive(outcome)
                del outcome, samples  # A photo at full size is too large to keep during the next.

    def try_one(self) -> None:
        """Meets any fault of the model or the settings on the first input, and warms them up."""
        trial = copy(self)
        trial.data, trial.count = self.data.subset([0]), 1
        trial.settings = replace(self.settings, cache=None)
        trial.run(lambda outcome: None)

    def pool_size(self, entries: int) -> int:
        """Several batches, so that passes stay full while finished rows leave."""
        budget, most = (2**26, 8192) if self.classifier.device.type == "cuda" else (5 << 20, 512)
        size = min(2 ** int(math.log2(max(budget // entries, 1))), most)
        return self.fixed_pool_size or max(size, self.settings.batch_size or 1)

    def solve(self, samples: Samples) -> Outcome:
        pool = self.pose(samples)
        attacked = attackable(pool)
        grid, on_grid = rows_on_grid(pool.threat, self.settings)
        result = self._attack(pool, attacked[~on_grid[attacked]] if grid else attacked)
        if grid:  # One input off the grid must not take the others off it.
            others = self._attack(pool.within(grid), attacked[on_grid[attacked]])
            result = result.where(on_grid, others)
        result = self.as_the_model_says(pool, result)
        return Outcome(samples, result, self.findings(samples, pool, result))

    def _attack(self, pool: Problem, attacked: Tensor) -> Result:
        settings, problem = self.settings, pool[attacked]
        if settings.method.norms[settings.norm.name] is None:
            # It searches freely, and the verifier holds it to the budget.
            problem = problem.within(replace(problem.threat, eps=None))
        candidates = settings.method.run(problem, **settings.options) if len(problem) else problem.x
        return verify(pool, attacked, candidates)

    def as_the_model_says(self, pool: Problem, result: Result) -> Result:
        """With the confidence of the model's own output, where the search read earlier scores."""
        head, self.classifier.head = self.classifier.head, None
        if head is None:
            return result
        before, after = (
            pool.probe.logits(x.nan_to_num(0, 0, 0).flatten(1), pool.rows).softmax(1).amax(1)
            for x in (pool.x, result.adversarial)
        )
        self.classifier.head = head
        return replace(result, clean_confidence=before, confidence=after)

    def findings(self, samples: Samples, pool: Problem, result: Result) -> Findings:
        cost, attacked = pool.probe.cost, attackable(pool)
        # A loss may go flat once its row is fooled, which is no cause for doubt.
        misled = cost.bad_gradient | (cost.zero_gradient & ~result.success)
        readable = result.clean_class >= 0
        right = int((readable & (result.clean_class == result.label)).sum())
        counts: dict[str, float] = {
            "inputs": len(samples),
            "labelled": 0 if samples.labels is None else len(samples),
            "right": right,
            "is target": right - len(attacked),
            "not finite": result.status.count("invalid") - (right - len(attacked)),
            "bad gradient": int(misled[attacked].sum()),
        }
        for offset in -1, 1:
            shifted = readable & (result.clean_class == result.label + offset)
            counts[f"right with {offset}"] = int(shifted.sum())
        notes = [*self.classifier.notes, *filter(None, [self.settings.budget_warning()])]
        unreadable = {}
        if isinstance(self.data, ImageSet):
            causes, ids = self.data.unreadable, self.data.ids[samples.places]
            unreadable = {name: causes[name] for name in ids if name in causes}
        findings = Findings(counts, notes, unreadable, pool.clean.shape[1])
        if not samples.start:
            findings.tell("units", units_warning(pool.threat))
        if not samples.start and samples.labels is not None:
            poor = right < self.usual_accuracy * len(samples)
            findings.tell("normalization", better_normalization(pool) if poor else None)
        return findings

    def pose(self, samples: Samples) -> Problem:
        settings, device = self.settings, self.classifier.device
        if settings.method.needs_images:
            check_images(settings.name, samples.inputs.shape[1:])
        threat = self._threat(samples)
        labels, targets = (
            None if values is None else values.to(device, copy=True)
            for values in (samples.labels, pool_targets(settings, samples.places, self.count))
        )
        cost = Cost.zero(len(samples), device)
        if self.probe is None or self.own_sizes:
            self.probe = Probe(self.classifier, samples.inputs.shape[1:], settings.batch_size)
            self.probe.substitute = self.substitute
            # Always on the first inputs, so that a resumed run or another worker is set up alike.
            later = samples.start and not self.own_sizes
            head = self._threat(self.data.read(slice(SET_UP_ROWS))) if later else threat
            self.probe.cost = Cost.zero(len(head.x), device) if later else cost
            self.labelled = labels is not None
            self.set_up(self.probe, head)
        self.probe.cost = cost
        reseed(derived_seed(int(settings.seed), samples.start), device)
        return pose(self.probe, threat, labels, targets, self.settings)

    def set_up(self, probe: Probe, head: Threat) -> None:
        settings, count = self.settings, 1 if self.own_sizes else self.count or 100 * len(head.x)
        x = head.x[:SET_UP_ROWS].nan_to_num(0, 0, 0)
        if not (self.own_sizes and self.examined):
            # A floor on confidence is a demand on the model's own output.
            allow_for_quirks(probe, x, self.labelled, settings.confidence is None, self.repeats)
        self.examined = True
        probe.prepare(x, count, settings.method.gradients, settings.precision == "auto")
        if settings.cache is not None:
            folder = Path(settings.cache).expanduser()
            probe.cache = open_cache(folder, settings.cache_gb * 1e9, probe, head)

    def mask_of(self, samples: Samples) -> Tensor | None:
        return pool_mask(self.settings.mask, samples.inputs.shape[1:], samples.places, self.count)

    def _threat(self, samples: Samples) -> Threat:
        device, dtype = self.classifier.device, working_dtype(samples.inputs)
        x = samples.inputs.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        mask = self.mask_of(samples)
        mask = None if mask is None else mask.to(device, copy=True)
        return make_threat(x.flatten(1), mask, self.settings)


def attackable(pool: Problem) -> Tensor:
    """The rows that the model gets right, and that are not in their target class already."""
    goal = pool.goal
    right = (pool.clean.argmax(1) == goal.labels) & pool.clean.isfinite().all(1)
    return where(right if goal.targets is None else right & (goal.labels != goal.targets))
