"""`affinity`: the same key goes to the same worker, unless that would overload it."""

import math
from collections.abc import Sequence

from epd_proxy.fleet.policies import least_loaded
from epd_proxy.fleet.policies.base import Job
from epd_proxy.fleet.worker import WorkerState

USES_KEY = True
LOAD_BOUND = 1.25  # A worker may have this many times its share of the pool's load.

_MAX_DRAW = 2**64 - 1


def pick(workers: Sequence[WorkerState], job: Job) -> WorkerState:
    if job.key is None:
        return least_loaded.pick(workers, job)
    favourite = rendezvous(workers, job.key, job.is_weighted)
    if favourite.load < job.slack:
        return favourite
    total_load, total_weight = job.cost, 0.0
    for worker in workers:
        total_load += worker.load
        total_weight += worker.weight
    bound, roomy = LOAD_BOUND * total_load / total_weight, []
    for worker in workers:
        if worker.load < job.slack or worker.load + job.cost <= bound * worker.weight:
            if worker is favourite:
                return favourite
            roomy.append(worker)
    return rendezvous(roomy, job.key, job.is_weighted) if roomy else least_loaded.pick(workers, job)


def rendezvous(workers: Sequence[WorkerState], key: int, is_weighted: bool) -> WorkerState:
    """Rendezvous hashing: every process agrees, and a new worker takes only its share of keys."""
    # The key and the seeds are hashes already, so one multiplication mixes them well enough.
    scores: list[float] = [key * worker.seed & _MAX_DRAW for worker in workers]
    if is_weighted:
        scores = [
            math.log((draw + 1) / 2**64) / worker.weight
            for draw, worker in zip(scores, workers, strict=True)
        ]
    return workers[scores.index(max(scores))]
