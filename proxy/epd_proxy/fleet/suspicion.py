"""Tells a worker that spoils every answer from a client whose requests fail everywhere.

A spoiled answer is a 4xx, an empty answer or a stream that ends in an error. None can be retried,
and a worker that gives them at once looks idle. So the client's next requests go elsewhere for a
while, and how they fare there shows who is at fault.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from epd_proxy.fleet.worker import WorkerState

_CHANCE = 1e-4  # A worker is at fault once its run of failures is less likely than this.
_LEAST_CHANCE = 0.25  # The least chance of one failure, since a client's mistakes come in runs.
_FORGIVEN = 2  # Failures before a worker is avoided, since that costs the client its caches.
_FIRST_SECONDS, _LONGEST_SECONDS = 0.125, 30
_KEPT_CLIENTS, _KEPT_ANSWERS = 1024, 64


@dataclass(slots=True)
class _Client:
    answers: deque[tuple[WorkerState, bool]] = field(
        default_factory=lambda: deque(maxlen=_KEPT_ANSWERS)
    )
    # Only one worker is avoided at a time, so that a bad client cannot narrow the pool.
    avoided: WorkerState | None = None
    until: float = 0
    run: "_Run | None" = None  # The run of failures for which the worker is avoided.


@dataclass(slots=True)
class _Run:
    """A worker's failures since its last good answer. Calls that overlap count as one round."""

    length: int = 0
    # The client and the prompt of each round that is evidence.
    rounds: deque[tuple[int, int | None]] = field(
        default_factory=lambda: deque(maxlen=_KEPT_ANSWERS)
    )
    began_at: float = -math.inf  # When the latest round began.
    open: int = 0  # The calls of that round that may yet end well.


class Suspicion:
    def __init__(self) -> None:
        self.runs: dict[WorkerState, _Run] = {}  # While it is empty, callers can skip `served`.
        self._clients: dict[int, _Client] = {}

    def suspect(self, client: int) -> WorkerState | None:
        """The worker that this client suspects, until that worker gives anyone a good answer."""
        known = self._clients.get(client)
        is_running = known and known.avoided and self.runs.get(known.avoided) is known.run
        return known.avoided if known and is_running else None

    def avoided(self, client: int, now: float) -> WorkerState | None:
        """The worker to avoid now. After the pause, a suspect gets one call at a time."""
        worker = self.suspect(client)
        return worker if worker and (now < self._clients[client].until or worker.load) else None

    def avoid_none(self, client: int) -> None:
        self._client(client).avoided = None

    def served(self, worker: WorkerState, client: int) -> None:
        self.runs.pop(worker, None)
        self._client(client).answers.append((worker, False))

    def spoiled(
        self,
        worker: WorkerState,
        client: int,
        sent_at: float,
        now: float,
        prompt: int | None = None,
    ) -> int:
        """Records a spoiled answer. Returns the run's length if the worker is at fault, else 0.

        A `prompt` that has failed there before says nothing new about the worker.
        """
        run, known = self.runs.setdefault(worker, _Run()), self._client(client)
        known.answers.append((worker, True))
        run.open = min(run.open - (sent_at <= run.began_at), worker.load)
        if run.open <= 0 and sent_at > run.began_at:
            run.began_at, run.open, run.length = now, worker.load, run.length + 1
            if prompt is None or all(prompt != each for _, each in run.rounds):
                run.rounds.append((client, prompt))
        if run.length > _FORGIVEN:
            seconds = _FIRST_SECONDS * 2 ** min(run.length - _FORGIVEN, 16)
            known.avoided, known.run = worker, run
            known.until = now + min(seconds, _LONGEST_SECONDS)
        rounds = Counter(each for each, _ in run.rounds)
        chances = (self._chance(worker, *each) for each in rounds.items())
        return run.length if math.prod(chances) < _CHANCE else 0

    def _chance(self, worker: WorkerState, client: int, rounds: int) -> float:
        """The chance that this client would fail so many rounds in a row on a sound worker."""
        answers = self._clients[client].answers if client in self._clients else ()
        elsewhere = [is_spoiled for each, is_spoiled in answers if each is not worker]
        if not elsewhere:
            return 0.5
        return max((sum(elsewhere) + 0.5) / (len(elsewhere) + 0.5), _LEAST_CHANCE) ** rounds

    def _client(self, client: int) -> _Client:
        known = self._clients[client] = (
            self._clients.pop(client) if client in self._clients else _Client()
        )
        if len(self._clients) > _KEPT_CLIENTS:
            del self._clients[next(iter(self._clients))]
        return known
