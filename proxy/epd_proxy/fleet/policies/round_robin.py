"""`round_robin`: each worker in turn, by weight."""

from collections.abc import Sequence

from epd_proxy.fleet.policies.base import GOLDEN_RATIO, Job
from epd_proxy.fleet.worker import WorkerState

USES_KEY = False


def pick(workers: Sequence[WorkerState], job: Job) -> WorkerState:
    if not job.is_weighted:
        return workers[job.turn % len(workers)]
    point = job.turn * GOLDEN_RATIO % 1 * sum(worker.weight for worker in workers)
    for worker in workers:
        if (point := point - worker.weight) < 0:
            return worker
    return workers[-1]
