"""A run folder for a model that is only queried: its identity, and the journal of its answers."""

import math
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from yoao.attacks.outsider import IDENTIFYING_ROWS, hybrids
from yoao.attacks.runner import Runner
from yoao.core.ledger import keys_of
from yoao.core.oracle import Cost, Oracle
from yoao.core.samples import working_dtype
from yoao.data.outputs import SUMMARY
from yoao.runs.job import Job
from yoao.store import answers
from yoao.store.identity import layers_digest, modules_of, weights_digest
from yoao.store.journal import AnswerJournal
from yoao.store.run_folder import DAMAGE, RunFolder
from yoao.store.source import source_around

MOST_KEPT = 1000  # of the numbers in each answer


def keep_answers(runner: Runner, folder: RunFolder) -> None:
    runner.outsider.ledger.open_journal = partial(AnswerJournal, folder)


def queried_identity(job: Job, runner: Runner) -> dict[str, Any] | None:
    """As `model_identity`, from one answer to the first inputs, which their attacks then use.

    It is None for a model that is not only queried.
    """
    outsider, network, data = runner.outsider, runner.network, job.data
    if job.config.detects or not (outsider.active or outsider.evaluates):
        return None
    count = min(IDENTIFYING_ROWS, len(data), runner.chunk_size(math.prod(data.shape)))
    x = data.read(slice(count)).inputs.nan_to_num(0, 0, 0)
    x, rows = x.to(network.device, working_dtype(x)), torch.arange(count, device=network.device)
    oracle = Oracle(network, x.shape[1:], runner.settings.batch_size)
    oracle.cost = Cost.zero(count, network.device)
    with network.borrowed(seed=0), ExitStack() as stack:
        stack.callback(runner.feed.unload)
        x = runner.feed.load(x.contiguous(), 0, runner.settings.bounds)
        source, output = source_around(network.model, lambda: oracle.draw(x, rows))
        if not outsider.active:  # Its first answer has shown that it is not opaque.
            return None
        # The tests of the model would ask this too.
        again = oracle.draw(x[:1], rows[:1]) if outsider.examines else output[:0]
        if telling := outsider.asks_for_hybrids:
            answered = oracle.draw(mixed := hybrids(x, oracle.shape), rows)
            outsider.ledger.deposit(zip(keys_of(mixed, range(count)), answered, strict=True))
    outsider.ledger.deposit(zip(keys_of(x, range(count)), output, strict=True))
    outsider.ledger.deposit(zip(keys_of(x[:1], [0]), again, strict=False))
    varies = network.randomised or ((again - output[:1]).abs() > network.guard(output[:1])).any()
    kept = output.argmax(1, True) if network.labels_only else output
    if telling:
        kept = torch.cat([kept, answered.argmax(1, True)], 1)
    telling = not varies and ((telling and count == IDENTIFYING_ROWS) or not network.labels_only)
    # Answers that vary cannot tell one model from another.
    kept = F.pad(kept[:, : 0 if varies else MOST_KEPT].float().cpu(), (1, 0))
    kept = kept.nan_to_num(0).clamp(-1e9, 1e9)
    return {
        "weights": weights_digest(modules_of(network.model)).hex(),
        "layers": layers_digest(network.model, source).hex(),
        "source": (telling and source_of_stopped_run(job)) or source.digest(),
        "python": sys.implementation.cache_tag,
        "answers": {
            "device": network.device.type, "rounding": 0, "shape": list(kept.shape),
            "mean": answers.packed(kept),
        },
    }  # fmt: skip


def source_of_stopped_run(job: Job) -> str | None:
    """Where answers tell models apart, the code that fetches them may be mended before resuming."""
    folder = job.folder
    if not folder or job.config.overwrite or not folder.is_run():
        return None
    with suppress(*DAMAGE):
        stopped = not (folder.path / SUMMARY).exists()
        return folder.manifest()["identity"]["model"]["source"] if stopped else None
    return None
