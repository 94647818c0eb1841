"""Runs one attack over a stream of inputs, a chunk at a time."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.build import (
    build_problem,
    check_images,
    chunk_mask,
    chunk_targets,
    make_threat,
    rows_on_grid,
    units_warning,
)
from yoao.attacks.config import AttackConfig
from yoao.core.classifier import Classifier, Model
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.heap import reusing_freed_memory
from yoao.core.normalization import better_normalization
from yoao.core.oracle import Cost, Oracle
from yoao.core.outcome import Outcome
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
from yoao.data.stream import chunks, count_inputs
from yoao.models.detectors import is_detector
from yoao.store.cache import open_cache

SET_UP_ROWS = 8


class Runner:
    """A chunk's results depend on its own inputs and place alone, so any process can take it."""

    repeats = 0  # of the test for randomness
    usual_accuracy = 0.7  # Under it, other normalisations are worth their passes.

    def __init__(self, model: Model, data: Any, labels: Any, settings: AttackConfig) -> None:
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
        self.fixed_chunk_size = 1 if self.own_sizes else None
        self.oracle: Oracle | None = None
        self.labelled = self.examined = False

    def run(self, receive: Callable[[Outcome], None], starts: Iterable[int] | None = None) -> None:
        """Hands over each chunk, or those of an ImageSet that begin at `starts`. None is kept."""
        stream = chunks(self.data, self.labels, self.chunk_size, starts)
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

    def chunk_size(self, entries: int) -> int:
        """Several batches, so that passes stay full while finished rows leave."""
        budget, most = (2**26, 8192) if self.classifier.device.type == "cuda" else (5 << 20, 512)
        size = min(2 ** int(math.log2(max(budget // entries, 1))), most)
        return self.fixed_chunk_size or max(size, self.settings.batch_size or 1)

    def solve(self, samples: Samples) -> Outcome:
        chunk = self.build_problem(samples)
        attacked = attackable(chunk)
        grid, on_grid = rows_on_grid(chunk.threat, self.settings)
        result = self._attack(chunk, attacked[~on_grid[attacked]] if grid else attacked)
        if grid:  # One input off the grid must not take the others off it.
            others = self._attack(chunk.within(grid), attacked[on_grid[attacked]])
            result = result.where(on_grid, others)
        result = self.as_the_model_says(chunk, result)
        return Outcome(samples, result, self.diagnostics(samples, chunk, result))

    def _attack(self, chunk: Problem, attacked: Tensor) -> Result:
        settings, problem = self.settings, chunk[attacked]
        if settings.method.norms[settings.norm.name] is None:
            # It searches freely, and the verifier holds it to the budget.
            problem = problem.within(replace(problem.threat, eps=None))
        candidates = settings.method.run(problem, **settings.options) if len(problem) else problem.x
        return verify(chunk, attacked, candidates)

    def as_the_model_says(self, chunk: Problem, result: Result) -> Result:
        """With the confidence of the model's own output, where the search read earlier scores."""
        head, self.classifier.head = self.classifier.head, None
        if head is None:
            return result
        before, after = (
            chunk.oracle.logits(x.nan_to_num(0, 0, 0).flatten(1), chunk.rows).softmax(1).amax(1)
            for x in (chunk.x, result.adversarial)
        )
        self.classifier.head = head
        return replace(result, clean_confidence=before, confidence=after)

    def diagnostics(self, samples: Samples, chunk: Problem, result: Result) -> Diagnostics:
        cost, attacked = chunk.oracle.cost, attackable(chunk)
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
        diagnostics = Diagnostics(counts, notes, unreadable, chunk.clean.shape[1])
        if not samples.start:
            diagnostics.tell("units", units_warning(chunk.threat))
        if not samples.start and samples.labels is not None:
            poor = right < self.usual_accuracy * len(samples)
            diagnostics.tell("normalization", better_normalization(chunk) if poor else None)
        return diagnostics

    def build_problem(self, samples: Samples) -> Problem:
        settings, device = self.settings, self.classifier.device
        if settings.method.needs_images:
            check_images(settings.name, samples.inputs.shape[1:])
        threat = self._threat(samples)
        labels, targets = (
            None if values is None else values.to(device, copy=True)
            for values in (samples.labels, chunk_targets(settings, samples.places, self.count))
        )
        cost = Cost.zero(len(samples), device)
        if self.oracle is None or self.own_sizes:
            self.oracle = Oracle(self.classifier, samples.inputs.shape[1:], settings.batch_size)
            self.oracle.substitute = self.substitute
            # Always on the first inputs, so that a resumed run or another worker is set up alike.
            later = samples.start and not self.own_sizes
            head = self._threat(self.data.read(slice(SET_UP_ROWS))) if later else threat
            self.oracle.cost = Cost.zero(len(head.x), device) if later else cost
            self.labelled = labels is not None
            self.set_up(self.oracle, head)
        self.oracle.cost = cost
        reseed(derived_seed(int(settings.seed), samples.start), device)
        return build_problem(self.oracle, threat, labels, targets, self.settings)

    def set_up(self, oracle: Oracle, head: Threat) -> None:
        settings, count = self.settings, 1 if self.own_sizes else self.count or 100 * len(head.x)
        x = head.x[:SET_UP_ROWS].nan_to_num(0, 0, 0)
        if not (self.own_sizes and self.examined):
            # A floor on confidence is a demand on the model's own output.
            allow_for_quirks(oracle, x, self.labelled, settings.confidence is None, self.repeats)
        self.examined = True
        oracle.prepare(x, count, settings.method.gradients, settings.precision == "auto")
        if settings.cache is not None:
            folder = Path(settings.cache).expanduser()
            oracle.cache = open_cache(folder, settings.cache_gb * 1e9, oracle, head)

    def mask_of(self, samples: Samples) -> Tensor | None:
        return chunk_mask(self.settings.mask, samples.inputs.shape[1:], samples.places, self.count)

    def _threat(self, samples: Samples) -> Threat:
        device, dtype = self.classifier.device, working_dtype(samples.inputs)
        x = samples.inputs.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        mask = self.mask_of(samples)
        mask = None if mask is None else mask.to(device, copy=True)
        return make_threat(x.flatten(1), mask, self.settings)


def attackable(chunk: Problem) -> Tensor:
    """The rows that the model gets right, and that are not in their target class already."""
    goal = chunk.goal
    right = (chunk.clean.argmax(1) == goal.labels) & chunk.clean.isfinite().all(1)
    return where(right if goal.targets is None else right & (goal.labels != goal.targets))
