"""Which of several workers is next. A policy is a function of the candidates and the job."""

import math
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import NamedTuple

from epd_proxy.fleet.worker import Worker

LOAD_BOUND = 1.25
# Its multiples spread evenly over any shares, with no state to keep.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Job(NamedTuple):
    key: str | None  # what should keep going to one worker
    cost: int
    turn: int  # goes up by one with each choice in a pool
    slack: int  # load below which a worker is never passed over


Policy = Callable[[Sequence[Worker], Job], Worker]


def round_robin(workers: Sequence[Worker], job: Job) -> Worker:
    if len({worker.config.weight for worker in workers}) == 1:
        return workers[job.turn % len(workers)]
    point = job.turn * _GOLDEN_RATIO % 1 * sum(worker.config.weight for worker in workers)
    for worker in workers:
        if (point := point - worker.config.weight) < 0:
            return worker
    return workers[-1]


def least_loaded(workers: Sequence[Worker], job: Job) -> Worker:
    start = job.turn % len(workers)  # ties take turns
    in_turn = [*workers[start:], *workers[:start]]
    return min(in_turn, key=lambda worker: worker.load / worker.config.weight)


def affinity(workers: Sequence[Worker], job: Job) -> Worker:
    """The key's favourite worker among those that it would not push past the load bound."""
    if job.key is None:
        return least_loaded(workers, job)
    total_load = sum(worker.load for worker in workers) + job.cost
    bound = LOAD_BOUND * total_load / sum(worker.config.weight for worker in workers)
    roomy = [
        worker
        for worker in workers
        if worker.load < job.slack or worker.load + job.cost <= bound * worker.config.weight
    ]
    return rendezvous(roomy, job) if roomy else least_loaded(workers, job)


def rendezvous(workers: Sequence[Worker], job: Job) -> Worker:
    """Weighted rendezvous hashing: every process agrees, and a new worker takes only its share."""

    def score(worker: Worker) -> float:
        draw = blake2b(f"{job.key} {worker.url}".encode(), digest_size=6).digest()
        return -worker.config.weight / math.log((int.from_bytes(draw) + 0.5) / 2**48)

    return max(workers, key=score)


def replica(worker: Worker, job: Job) -> int:
    """The data-parallel rank. Each has a prefix cache of its own, so the same rules apply."""
    size, loads = worker.config.dp_size, worker.rank_loads
    if job.key is not None:
        favourite = int(job.key[:8], 16) % size
        load = loads.get(favourite, 0)
        if load < job.slack or load + job.cost <= LOAD_BOUND * (worker.load + job.cost) / size:
            return favourite
    # Not the pool's turn itself, which could meet this worker at the same rank every time.
    start = int(job.turn * _GOLDEN_RATIO % 1 * size)
    return min(range(size), key=lambda rank: (loads.get(rank, 0), (rank - start) % size))


POLICIES: dict[str, Policy] = {
    "affinity": affinity,
    "least_loaded": least_loaded,
    "round_robin": round_robin,
}
