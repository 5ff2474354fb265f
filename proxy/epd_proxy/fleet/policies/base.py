"""What a policy is given, and what it must offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from epd_proxy.fleet.worker import WorkerState

# The multiples of this number spread evenly over any shares, so no state has to be kept.
GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(slots=True)
class Job:
    key: int | None  # Work with the same key should keep going to the same worker.
    cost: int
    turn: int  # It goes up with each job in a pool.
    slack: float  # A worker with less load than this is never passed over.
    is_weighted: bool  # Whether the workers' weights differ.


class Policy(Protocol):
    USES_KEY: bool  # A key costs a hash of the prompt, so it is made only when needed.

    def pick(self, workers: Sequence[WorkerState], job: Job) -> WorkerState: ...
