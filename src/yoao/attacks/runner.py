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

from yoao.attacks import METHODS
from yoao.attacks.build import (
    build_problem,
    check_images,
    chunk_mask,
    make_threat,
    request_for,
    rows_on_grid,
    task_of,
    units_warning,
)
from yoao.attacks.config import AttackConfig
from yoao.attacks.outlasting import try_treatments
from yoao.attacks.outsider import Outsider
from yoao.attacks.survival import attack_surviving
from yoao.core.calibration import calibrate
from yoao.core.diagnostics import Diagnostics
from yoao.core.ensemble import beside, members_of
from yoao.core.errors import InputError, NoGradientError
from yoao.core.feed import Feed, checked_extras
from yoao.core.fitting import fitted
from yoao.core.goals import Output
from yoao.core.heap import reusing_freed_memory
from yoao.core.measures import in_own_units, measured
from yoao.core.network import Model
from yoao.core.oracle import Cost, Oracle
from yoao.core.outcome import Outcome
from yoao.core.problem import Cache, Problem
from yoao.core.result import Result
from yoao.core.samples import Samples, working_dtype
from yoao.core.seeds import derived_seed, reseed
from yoao.core.task import Request
from yoao.core.threat import Threat
from yoao.core.verify import verify
from yoao.data.imageset import ImageSet, class_names_of
from yoao.data.resampling import ThroughLoader
from yoao.data.stream import chunks, count_inputs
from yoao.models.detectors import is_detector
from yoao.store.cache import open_cache

SET_UP_ROWS = 8
# From so many entries in an input, or in all passes, a heap of its own repays its few milliseconds.
LARGE_INPUT, MUCH_WORK, USUAL_QUERIES = 2**15, 2**21, 100


class Runner:
    """A chunk's results depend on its own inputs and place alone, so any process can take it."""

    thorough = False  # in its tests of the model
    tries_treatments = False  # on a sample of its examples, for the report
    first_request: Request  # of the inputs that it is set up on

    def __init__(self, model: Model, data: Any, labels: Any, settings: AttackConfig) -> None:
        if isinstance(data, ImageSet):
            settings = replace(settings, stored_levels=data.levels)
        self.data, self.labels, self.settings = data, labels, settings
        self.task: Any = task_of(settings)
        if not settings.task and is_detector(model):
            raise InputError("This model is an object detector; use detect.")
        self.count = count_inputs(data)
        device = data.device if isinstance(data, Tensor) else torch.device("cpu")
        self.network = self.task.network(model, settings.normalize, device)
        self.own_sizes = isinstance(data, ImageSet) and data.own_sizes
        if self.own_sizes and data.loader:
            self.network.resize = ThroughLoader(data.loader, data.bounds)
        self.substitute = beside(self.network, settings.substitute)
        self.outsider = Outsider(settings, self.task, self.network, self.substitute, self.thorough)
        self.names = class_names_of(model, data)
        extras = checked_extras(settings.extras or {}, self.count)
        self.feed = Feed(self.network, settings.features, extras)
        for member in members_of(self.substitute):
            self.feed.attach(member)
        self.fixed_chunk_size = 1 if self.own_sizes else None
        self.oracle: Oracle | None = None
        self.cache: Cache | None = None

    def run(self, receive: Callable[[Outcome], None], starts: Iterable[int] | None = None) -> None:
        """Hands over each chunk, or those of an ImageSet that begin at `starts`. None is kept."""
        stream = chunks(self.data, self.labels, self.chunk_size, starts, self.task.read_truth)
        reserved = False
        with ExitStack() as stack:
            for network in filter(None, (self.substitute, self.network)):
                stack.enter_context(network.borrowed(self.settings.seed))
            stack.callback(self.feed.unload)
            for samples in stream:
                if not reserved:
                    reserved = True
                    stack.enter_context(reusing_freed_memory(self._is_much(samples)))
                outcome = self.solve(samples)
                outcome.result = outcome.result.to(samples.inputs.device)
                receive(outcome)
                del outcome, samples  # A photo at full size is too large to keep during the next.

    def _is_much(self, samples: Samples) -> bool:
        entries = samples.inputs[0].numel()
        passes = (self.count or math.inf) * (self.settings.method.gradients or USUAL_QUERIES)
        much = entries >= LARGE_INPUT or entries * passes >= MUCH_WORK
        return much or not self.network.gives_tensors

    def try_one(self) -> None:
        """Meets any fault of the model or the settings on the first input, and warms them up."""
        if self.outsider.active:  # Its queries would be on no input's account.
            return
        trial = copy(self)
        trial.data, trial.count = self.data.subset([0]), 1
        trial.settings = replace(self.settings, cache=None)
        trial.run(lambda outcome: None)

    def chunk_size(self, entries: int) -> int:
        """Several batches, so that passes stay full while finished rows leave."""
        budget, most = (2**26, 8192) if self.network.device.type == "cuda" else (5 << 20, 512)
        size = min(2 ** int(math.log2(max(budget // entries, 1))), most)
        size = min(size, self.task.most_rows(entries) or size)
        return self.fixed_chunk_size or max(size, self.settings.batch_size or 1)

    def solve(self, samples: Samples) -> Outcome:
        try:
            chunk = self.build_problem(samples)
            attacked = chunk.attackable()
            grid, on_grid = rows_on_grid(chunk.threat, self.settings)
            result, final = self._attack(chunk, attacked[~on_grid[attacked]])
        except NoGradientError as error:
            others = [name for name, method in METHODS.items() if method.needs != "gradients"]
            others = [n for n in others if samples.inputs.ndim == 4 or not METHODS[n].needs_images]
            advice = f", or one of {', '.join(others)}." * bool(others)
            raise NoGradientError(f"{str(error).rstrip('.')}{advice or '.'}") from error
        if grid:  # One input off the grid must not take the others off it.
            others_result, others_final = self._attack(
                chunk.within(grid), attacked[on_grid[attacked]]
            )
            result, final[on_grid] = result.where(on_grid, others_result), others_final[on_grid]
        outcome = Outcome(samples, result, self.diagnostics(samples, chunk, result))
        return self.completed(outcome, chunk, final)

    def completed(self, outcome: Outcome, chunk: Problem, final: Output) -> Outcome:
        """With what the task adds, given the output at each example, and in the inputs' units."""
        outcome = self.task.complete(outcome, chunk, final, self.thorough)
        if not self.task.classifies and isinstance(final, Tensor):
            outcome = measured(self.task, outcome, chunk, final, self.names)
        return in_own_units(outcome, chunk, self.feed)

    def _attack(self, chunk: Problem, attacked: Tensor) -> tuple[Result, Output]:
        settings, problem = self.settings, chunk[attacked]
        if survive := settings.survive:
            return attack_surviving(chunk, attacked, survive, settings.method, settings.options)
        if settings.method.norms[settings.norm.name] is None and not settings.method.queries:
            # It searches freely, and the verifier holds it to the budget.
            problem = problem.within(replace(problem.threat, eps=None))
        candidates = settings.method.run(problem, **settings.options) if len(problem) else problem.x
        return verify(chunk, attacked, candidates)

    def diagnostics(self, samples: Samples, chunk: Problem, result: Result) -> Diagnostics:
        # A loss may go flat once its row is fooled, which is no cause for doubt.
        cost = chunk.oracle.cost
        misled = cost.bad_gradient | (cost.zero_gradient & ~result.success)
        counts: dict[str, float] = {
            "inputs": len(samples),
            "not finite": result.status.count("invalid"),
            "bad gradient": int(misled[chunk.attackable()].sum()),
        }
        notes = [*self.network.notes, *filter(None, [self.settings.budget_warning()])]
        found = Diagnostics(counts, notes)
        if isinstance(self.data, ImageSet):
            causes, ids = self.data.unreadable, self.data.ids[samples.places]
            found.unreadable = {name: causes[name] for name in ids if name in causes}
        if self.tries_treatments and self.count:
            found.counts |= try_treatments(chunk, result, samples.start, self.count).counts
        if not samples.start:
            found.tell("units", units_warning(chunk.threat))
        return self.outsider.closed(chunk, result, found)

    def build_problem(self, samples: Samples) -> Problem:
        settings, device = self.settings, self.network.device
        if settings.method.needs_images or (
            settings.method.takes_pixels and samples.inputs.ndim == 4
        ):
            check_images(settings.name, samples.inputs.shape[1:])
        threat, cost = self._threat(samples), Cost.zero(len(samples), device)
        request = request_for(samples, settings, self.count, device)
        if self.oracle is None or self.own_sizes:
            oracle = Oracle(self.network, samples.inputs.shape[1:], settings.batch_size)
            # Always on the first inputs, so that a resumed run or another worker is set up alike.
            head, asked, oracle.cost = threat, request, cost
            if later := samples.start and not self.own_sizes:
                early = self.data.read(slice(SET_UP_ROWS))
                head, asked = self._threat(early), request_for(early, settings, self.count, device)
                oracle.cost = Cost.zero(len(early), device)
            x = head.x[:SET_UP_ROWS].nan_to_num(0, 0, 0)
            self.first_request = asked[torch.arange(len(x), device=device)]
            if self.oracle is None and not self.outsider.active:
                self.task.examine(oracle, x, self.first_request, self.thorough)
                calibrate(oracle, x)
            self.oracle = self.outsider.set_up(oracle, x, self.count) or self.set_up(
                oracle, x, head
            )
            threat = self._threat(samples) if later else threat  # for the feed to hold it again
        self.oracle.cost = cost
        oracle = self.outsider.for_chunk(self.oracle, threat, request)
        reseed(derived_seed(int(settings.seed), samples.start), device)
        request = self.task.prepared(oracle, request)
        first = self.settings.method.first_gradient
        first = None if self.outsider.active else first
        chunk = build_problem(oracle, threat, self.task, request, first, self.cache)
        return self.outsider.opened(chunk)

    def set_up(self, oracle: Oracle, x: Tensor, head: Threat) -> Oracle:
        oracle = self.fitted(oracle.using(substitute=self.substitute), x, head)
        if (folder := self.settings.cache) is not None and self.feed.is_idle:
            size = self.settings.cache_gb * 1e9
            self.cache = open_cache(Path(folder).expanduser(), size, oracle, head, self.task)
        return oracle

    def fitted(self, oracle: Oracle, x: Tensor, head: Threat) -> Oracle:
        settings, count = self.settings, 1 if self.own_sizes else self.count or 100 * len(head.x)
        if self.network.coupling:
            return oracle.using(batch_size=1)
        if not self.network.gives_tensors:
            return oracle
        half, fit_batch = settings.precision == "auto", settings.batch_size is None
        return fitted(oracle, x, count, settings.method.gradients, half, fit_batch)

    def mask_of(self, samples: Samples) -> Tensor | None:
        return chunk_mask(self.settings.mask, samples.inputs.shape[1:], samples.places, self.count)

    def _threat(self, samples: Samples) -> Threat:
        device, dtype = self.network.device, working_dtype(samples.inputs)
        x = samples.inputs.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        mask = self.mask_of(samples)
        mask = None if mask is None else mask.to(device, copy=True)
        x = self.feed.load(x, samples.start, self.settings.bounds)
        if (free := self.feed.free) is not None:
            mask = free.expand_as(x) if mask is None else mask & free
        return replace(make_threat(x, mask, self.settings), spacing=self.feed.spacing)
