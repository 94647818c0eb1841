"""The attack job: one method on all the inputs."""

from yoao.attacks.config import AttackConfig
from yoao.attacks.runner import Runner
from yoao.runs.chunks import ChunkRun, Done
from yoao.runs.job import Job
from yoao.runs.manifest import manifest_of


def run_attack(job: Job, settings: AttackConfig) -> Done:
    runner = job.placed(Runner(job.model, job.data, job.labels, job.resolved(settings)))
    return ChunkRun(job, runner).complete(lambda: manifest_of(job, runner))
