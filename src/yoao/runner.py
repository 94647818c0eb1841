"""Runs one attack over a stream of inputs, a pool at a time."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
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
from yoao.core.samples import Samples
from yoao.core.threat import Threat
from yoao.core.verify import verify
from yoao.data.imageset import ImageSet
from yoao.data.stream import count_inputs, pools
from yoao.errors import InputError
from yoao.posing import make_threat, pool_mask, pool_targets, pose
from yoao.settings import Settings
from yoao.store.cache import GradientCache, fingerprint


class Runner:
    def __init__(self, model: Model, data: Any, labels: Any, settings: Settings) -> None:
        self.settings, self.count = settings, count_inputs(data)
        device = data.device if isinstance(data, Tensor) else torch.device("cpu")
        self.classifier = Classifier(model, settings.normalize, device)
        self.probe: Probe | None = None
        self.classes = 0
        self._pools = pools(data, labels, self._pool_size)
        self._unreadable = data.unreadable if isinstance(data, ImageSet) else {}
        self._tally: Counter[str] = Counter()

    def run(self, receive: Callable[[Samples, Result], None]) -> None:
        """Hands each pool and its result to `receive`, in order. Nothing is kept here."""
        with self.classifier.borrowed(self.settings.seed), reusing_freed_memory():
            for samples in self._pools:
                receive(samples, self._attack(samples).to(samples.inputs.device))

    def notes(self) -> list[str]:
        """What the reader of this run's figures has to know."""
        notes, tally = list(self.classifier.notes), self._tally
        if warning := self.settings.budget_warning():
            notes.append(warning)
        if near_chance(tally["right"], tally["labelled"], self.classes):
            notes.append(
                f"The model gets only {tally['right']} of {tally['labelled']} clean inputs right; "
                "check that the labels use its class order, and that the inputs are normalised "
                "exactly once."
            )
        for cause, text in {
            "bad gradient": "had a zero or non-finite gradient, so a failure there is no sign of "
            "robustness; look for rounding, saturation or a singular step in the model",
            "not finite": "could not be read, or gave values that are not finite; they are invalid",
            "is target": "already belong to their target class, and count as invalid",
        }.items():
            if tally[cause]:
                notes.append(f"{tally[cause]} of {tally['inputs']} inputs {text}.")
        unreadable = sorted(self._unreadable.items())[:10]
        notes += [f"{name} cannot be read ({cause})." for name, cause in unreadable]
        return notes

    def _pool_size(self, entries: int) -> int:
        """Several batches, so that passes stay full while finished rows leave."""
        budget, most = (2**26, 8192) if self.classifier.device.type == "cuda" else (5 << 20, 512)
        size = min(2 ** int(math.log2(max(budget // entries, 1))), most)
        return max(size, self.settings.batch_size or 1)

    def _attack(self, samples: Samples) -> Result:
        settings, pool = self.settings, self._pose(samples)
        right = (pool.clean.argmax(1) == pool.goal.labels) & pool.clean.isfinite().all(1)
        targets = pool.goal.targets
        is_target = right & (pool.goal.labels == (-1 if targets is None else targets))
        attacked = where(right & ~is_target)
        problem = pool[attacked]
        if settings.method.norms[settings.norm.name] is None:
            # It searches freely, and the verifier holds it to the budget.
            problem = problem.within(replace(problem.threat, eps=None))
        candidates = settings.method.run(problem, **settings.options) if len(problem) else problem.x
        result = verify(pool, attacked, candidates)

        # A loss may go flat once its row is fooled, which is no cause for doubt.
        cost = pool.probe.cost
        misled = cost.bad_gradient | (cost.zero_gradient & ~result.success)
        self.classes = pool.clean.shape[1]
        self._tally.update({
            "inputs": len(samples),
            "labelled": 0 if samples.labels is None else len(samples),
            "right": int(right.sum()),
            "is target": int(is_target.sum()),
            "not finite": result.status.count("invalid") - int(is_target.sum()),
            "bad gradient": int(misled[attacked].sum()),
        })  # fmt: skip
        return result

    def _pose(self, samples: Samples) -> Problem:
        settings, device, shape = self.settings, self.classifier.device, samples.inputs.shape[1:]
        # Half precision would swallow small steps.
        dtype = torch.promote_types(samples.inputs.dtype, torch.float32)
        x = samples.inputs.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        x = x.flatten(1)
        places = slice(self._tally["inputs"], self._tally["inputs"] + len(x))
        labels, targets, mask = (
            None if values is None else values.to(device, copy=True)
            for values in (
                samples.labels,
                pool_targets(settings, places, self.count),
                pool_mask(settings, shape, places, self.count),
            )
        )
        threat = make_threat(x, mask, settings)
        first = self.probe is None
        probe = self.probe = self.probe or Probe(self.classifier, shape, settings.batch_size)
        probe.cost = Cost.zero(len(x), device)
        if first:
            count = self.count or 100 * len(x)
            probe.prepare(
                x.nan_to_num(0, 0, 0),
                count,
                settings.method.gradients,
                settings.precision == "auto",
            )
            if settings.cache is not None:
                probe.cache = self._open_cache(probe, threat, Path(settings.cache).expanduser())
        return pose(probe, threat, labels, targets, settings)

    def _open_cache(self, probe: Probe, threat: Threat, folder: Path) -> GradientCache | None:
        model, x = self.classifier.model, threat.x
        if not isinstance(model, nn.Module):
            raise InputError(
                "The cache cannot tell when a function's weights change; pass a torch.nn.Module."
            )
        # The answer to a fixed input tells apart models that differ in code, not in weights.
        pattern = torch.rand(1, x.shape[1], generator=torch.Generator().manual_seed(0)).to(x)
        low = threat.bounds[0] if threat.bounds else 0
        answer = probe.logits(low + threat.span * pattern, x.new_zeros(1).long()).tolist()
        if self.classifier.randomised:
            return None
        half = bool(probe.view and probe.view.half)
        key = fingerprint(model, answer, self.settings.normalize, probe.shape, x.dtype, half)
        return GradientCache(folder, self.settings.cache_gb * 1e9, key)


def near_chance(right: int, count: int, classes: int) -> bool:
    """No better than guessing, or under a fifth where there are many classes."""
    if count < 8:
        return False
    chance = 1 / classes
    error = math.sqrt(chance * (1 - chance) / count)
    return right / count <= min(max(chance + 2 * error, 0.2 if classes > 20 else 0), 0.6)
