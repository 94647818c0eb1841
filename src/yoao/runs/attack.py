"""The attack job: one method on all the inputs."""

from yoao.attacks.config import AttackConfig
from yoao.attacks.outlasting import outlasting
from yoao.attacks.runner import Runner
from yoao.runs.chunks import ChunkRun, Done
from yoao.runs.job import Job
from yoao.runs.manifest import manifest_of
from yoao.runs.survival import sample_survival


def run_attack(job: Job, settings: AttackConfig) -> Done:
    runner = job.placed(Runner(job.model, job.data, job.labels, job.resolved(settings)))
    sample_survival(job, runner)
    run = ChunkRun(job, runner, lambda diagnostics, summary: outlasting(diagnostics))
    return run.complete(lambda: manifest_of(job, runner))
