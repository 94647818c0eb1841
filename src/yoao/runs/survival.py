"""What a job needs for `survive`, and for the line on survival in an attack's report."""

import hashlib
from collections.abc import Callable
from typing import Any

from yoao.attacks.runner import Runner
from yoao.data.processing import Processing
from yoao.runs.job import Job
from yoao.store.identity import layers_digest
from yoao.store.source import source_of


def sample_survival(job: Job, runner: Runner) -> None:
    """Only a folder has a report to pay passes for, and only a model whose passes are free."""
    settings = runner.settings
    queried = settings.method.needs != "gradients"
    runner.tries_treatments = bool(job.folder) and not (settings.survive or queried)


def identity_of(processing: Processing | None) -> dict[str, Any]:
    """Of the caller's own functions: their code, and any values and weights that they hold."""
    if not (processing and processing.functions):
        return {}
    digests = b"".join(map(digest_of, processing.functions))
    return {"function in survive": hashlib.sha256(digests).hexdigest()}


def digest_of(function: Callable[..., Any]) -> bytes:
    source = source_of(function)
    return source.digest().encode() + layers_digest(function, source)
