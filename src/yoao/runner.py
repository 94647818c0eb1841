"""Runs one attack over a stream of inputs, a pool at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yoao.core.classifier import Classifier, Model
from yoao.core.heap import reusing_freed_memory
from yoao.core.probe import Cost, Probe
from yoao.core.problem import Problem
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
from yoao.posing import make_threat, pool_mask, pool_targets, pose
from yoao.settings import Settings
from yoao.store.cache import GradientCache
from yoao.store.identity import fingerprint, fixed_input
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

    def run(self, receive: Callable[[Outcome], None], starts: Iterable[int] | None = None) -> None:
        """Hands over each pool, or those of an ImageSet that begin at `starts`. None is kept."""
        stream = pools(self.data, self.labels, self.pool_size, starts)
        with ExitStack() as stack:
            for classifier in filter(None, (self.substitute, self.classifier)):
                stack.enter_context(classifier.borrowed(self.settings.seed))
            stack.enter_context(reusing_freed_memory())
            for samples in stream:
                outcome = self.solve(samples)
                outcome.result = outcome.result.to(samples.inputs.device)
                receive(outcome)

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
        settings, pool = self.settings, self.pose(samples)
        attacked = attackable(pool)
        problem = pool[attacked]
        if settings.method.norms[settings.norm.name] is None:
            # It searches freely, and the verifier holds it to the budget.
            problem = problem.within(replace(problem.threat, eps=None))
        candidates = settings.method.run(problem, **settings.options) if len(problem) else problem.x
        result = verify(pool, attacked, candidates)
        return Outcome(samples, result, self.findings(samples, pool, result))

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
        return Findings(counts, notes, unreadable, pool.clean.shape[1])

    def pose(self, samples: Samples) -> Problem:
        settings, device = self.settings, self.classifier.device
        if settings.method.needs_images and samples.inputs.ndim != 4:
            raise InputError(
                f"{settings.name} needs images, but an input has shape "
                f"{tuple(samples.inputs.shape[1:])}; pass (channels, height, width), or choose a "
                "method such as once or pgd."
            )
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
            self.set_up(self.probe, head)
        self.probe.cost = cost
        reseed(derived_seed(int(settings.seed), samples.start), device)
        return pose(self.probe, threat, labels, targets, self.settings)

    def set_up(self, probe: Probe, head: Threat) -> None:
        settings, count = self.settings, 1 if self.own_sizes else self.count or 100 * len(head.x)
        x = head.x[:SET_UP_ROWS].nan_to_num(0, 0, 0)
        probe.prepare(x, count, settings.method.gradients, settings.precision == "auto")
        if settings.cache is not None:
            probe.cache = self._open_cache(probe, head, Path(settings.cache).expanduser())

    def mask_of(self, samples: Samples) -> Tensor | None:
        return pool_mask(self.settings.mask, samples.inputs.shape[1:], samples.places, self.count)

    def _threat(self, samples: Samples) -> Threat:
        device, dtype = self.classifier.device, working_dtype(samples.inputs)
        x = samples.inputs.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        mask = self.mask_of(samples)
        mask = None if mask is None else mask.to(device, copy=True)
        return make_threat(x.flatten(1), mask, self.settings)

    def _open_cache(self, probe: Probe, threat: Threat, folder: Path) -> GradientCache | None:
        model, x = self.classifier.model, threat.x
        if not isinstance(model, nn.Module):
            raise InputError(
                "The cache cannot tell when a function's weights change; pass a torch.nn.Module."
            )
        pattern = fixed_input(x.shape[1], threat.bounds).to(x)
        answer = probe.logits(pattern, x.new_zeros(1).long()).tolist()
        if self.classifier.randomised or self.substitute:
            return None
        half = bool(probe.view and probe.view.half)
        key = fingerprint(model, answer, self.settings.normalize, probe.shape, x.dtype, half)
        return GradientCache(folder, self.settings.cache_gb * 1e9, key)


def attackable(pool: Problem) -> Tensor:
    """The rows that the model gets right, and that are not in their target class already."""
    goal = pool.goal
    right = (pool.clean.argmax(1) == goal.labels) & pool.clean.isfinite().all(1)
    return where(right if goal.targets is None else right & (goal.labels != goal.targets))
