"""`least_loaded`: the worker with the lowest load for its weight."""

from collections.abc import Sequence

from epd_proxy.fleet.policies.base import Job
from epd_proxy.fleet.worker import WorkerState

USES_KEY = False


def pick(workers: Sequence[WorkerState], job: Job) -> WorkerState:
    start = job.turn % len(workers)  # Workers that tie take turns.
    if not workers[start].load:
        return workers[start]
    in_turn = [*workers[start:], *workers[:start]]
    return min(in_turn, key=lambda worker: worker.load / worker.weight)
