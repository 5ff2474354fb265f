"""Workers that have been removed, for as long as an operator needs to see them."""

from collections.abc import Iterator

from epd_proxy.fleet.worker import WorkerState

_KEPT_SECONDS = 60


class Departures:
    """Keeps each worker while it has requests, and for a minute more to show that it is empty."""

    def __init__(self) -> None:
        self._busy_at: dict[WorkerState, float] = {}

    def add(self, worker: WorkerState, now: float) -> None:
        worker.left_at = now if worker.left_at is None else worker.left_at
        self._busy_at[worker] = now

    def tick(self, now: float) -> None:
        self._busy_at = {
            worker: now if worker.load else at
            for worker, at in self._busy_at.items()
            if worker.load or now - at < _KEPT_SECONDS
        }

    def __iter__(self) -> Iterator[WorkerState]:
        return iter(self._busy_at)
