"""A run folder for a model that is only queried: its identity, and the journal of its answers."""

import sys
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from yoao.attacks.runner import Runner
from yoao.core.ledger import keys_of
from yoao.core.samples import working_dtype
from yoao.runs.job import Job
from yoao.store import answers
from yoao.store.identity import layers_digest, modules_of, weights_digest
from yoao.store.journal import AnswerJournal
from yoao.store.run_folder import RunFolder
from yoao.store.source import source_around

INPUTS_ASKED, MOST_KEPT = 8, 1000  # the second, of the numbers in each answer


def keep_answers(runner: Runner, folder: RunFolder) -> None:
    runner.outsider.ledger.open_journal = partial(AnswerJournal, folder)


def queried_identity(job: Job, runner: Runner) -> dict[str, Any] | None:
    """As `model_identity`, from one answer to a few clean inputs, which their attacks then use.

    It is None for a model that is not only queried.
    """
    outsider, network, data = runner.outsider, runner.network, job.data
    if not (outsider.active or outsider.evaluates):
        return None
    count = 1 if data.own_sizes else min(INPUTS_ASKED, len(data))
    places = torch.linspace(0, len(data) - 1, count).round().long().tolist()
    x = data.read(places).inputs.nan_to_num(0, 0, 0)
    x = x.to(network.device, working_dtype(x))

    def ask() -> torch.Tensor:
        return torch.cat([network(part) for part in x.split(runner.settings.batch_size or count)])

    with network.borrowed(seed=0):
        source, output = source_around(network.model, ask)
        if not outsider.active:  # Its first answer has shown that it is not opaque.
            return None
        # The tests of the model would ask this too.
        again = network(x[:1]) if outsider.examines else output[:0]
    outsider.ledger.deposit(zip(keys_of(x, places), output, strict=True))
    outsider.ledger.deposit(zip(keys_of(x[:1], [0]), again, strict=False))
    varies = network.randomised or ((again - output[:1]).abs() > network.guard(output[:1])).any()
    kept = output.argmax(1, True) if network.labels_only else output
    # Answers that vary cannot tell one model from another.
    kept = F.pad(kept[:, : 0 if varies else MOST_KEPT].float().cpu(), (1, 0))
    kept = kept.nan_to_num(0).clamp(-1e9, 1e9)
    return {
        "weights": weights_digest(modules_of(network.model)).hex(),
        "layers": layers_digest(network.model, source).hex(),
        "source": source.digest(),
        "python": sys.implementation.cache_tag,
        "answers": {
            "device": network.device.type, "rounding": 0, "shape": list(kept.shape),
            "mean": answers.packed(kept),
        },
    }  # fmt: skip
