"""Which worker serves which model or adapter, from their /v1/models.

Workers are asked only when there is a reason: a 404, a client's own listing, or traffic for a
model that not all of them have. The probes of revisions bring their lists too.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterable
from time import monotonic

from epd_proxy.errors import ProxyError
from epd_proxy.fleet import broadcast
from epd_proxy.fleet.calls import Calls
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.body import Json

_ANSWER_SECONDS = 2
_FRESH_SECONDS = 10
# However many clients ask for models that do not exist, workers get no more calls than this.
_CALLS_PER_SECOND = 100
_MAX_MODELS = 10_000  # For each worker.


class Catalog:
    def __init__(self, fleets: Fleets, calls: Calls) -> None:
        self.on_change: Callable[[WorkerState], None] | None = None  # Of the names that it lists.
        self._fleets = fleets
        self._calls = calls
        self._asked_at = -math.inf
        # Where clients' keys are passed on, workers need one. The newest may well be a wrong one.
        self._key: str | None = None
        self._accepted_key: str | None = None
        self._looked_up: set[int] = set()
        self._next: asyncio.Event | None = None
        self._task: asyncio.Task[None] | None = None

    def keep_fresh(self, key: str | None) -> None:
        if monotonic() - self._asked_at > _FRESH_SECONDS:
            self._ask(key)

    async def refresh(self, key: str | None, *, is_accepted: bool = False) -> None:
        """Waits a short while for answers that are newer than this call."""
        if is_accepted and key:
            self._accepted_key = key
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * _ANSWER_SECONDS):
                await self._ask(key).wait()

    def note(self, worker: WorkerState, cards: dict[str, Json]) -> None:
        """A probe has read its list."""
        if cards and self._take(worker, cards):
            self._fleets.index_models()

    async def look_up(self, model: str, key: str | None) -> None:
        """For a name that no list has, which may be of an adapter that was loaded just now."""
        if hash(model) not in self._looked_up:
            await self.refresh(key)
            if len(self._looked_up) >= _MAX_MODELS:
                self._looked_up.clear()
            self._looked_up.add(hash(model))

    async def listing(self, key: str | None) -> list[Json]:
        """The union of the decoders' models. One of them first judges the client's key."""
        answers = await broadcast.ask_fleets(self._calls, self._fleets, "/v1/models", key)
        await self.refresh(key, is_accepted=True)
        cards: dict[str, Json] = {}
        for fleet in self._fleets:
            if fleet.name in answers:
                for models in (cards_in(answers[fleet.name]), *(w.models for w in fleet.decode.up)):
                    for name, card in (models or {}).items():
                        if self._fleets.routes_to(name, fleet.name):
                            cards.setdefault(name, card)
        return list(cards.values())

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _ask(self, key: str | None) -> asyncio.Event:
        self._key = key or self._key
        self._next = self._next or asyncio.Event()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._serve())
        return self._next

    async def _serve(self) -> None:
        while self._next is not None:
            pause = len(self._fleets.workers()) / _CALLS_PER_SECOND
            await asyncio.sleep(max(self._asked_at + pause - monotonic(), 0))
            done, self._next, self._asked_at = self._next, None, monotonic()
            key, self._key = self._key, None
            reads = (self._read(pool, w, key) for pool in self._fleets.pools() for w in pool.up)
            await asyncio.gather(*reads)
            self._fleets.index_models()
            done.set()

    async def _read(self, pool: Pool, worker: WorkerState, key: str | None) -> None:
        """A worker that does not answer is taken to serve what it did before."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                for each in dict.fromkeys((self._accepted_key or key, key)):
                    with contextlib.suppress(ProxyError):
                        answer = await broadcast.get(self._calls, pool, worker, "/v1/models", each)
                        self._accepted_key = each
                        self._take(worker, cards_in(answer))
                        return

    def _take(self, worker: WorkerState, cards: dict[str, Json]) -> bool:
        """Returns whether the worker lists other names than before."""
        before, worker.models = worker.models, cards or None
        if is_news := cards.keys() != (before or {}).keys():
            self._looked_up.clear()
            if before is not None and self.on_change is not None:
                self.on_change(worker)
        return is_news


def cards_in(answer: Json) -> dict[str, Json]:
    cards: Iterable[object] = data[:_MAX_MODELS] if type(data := answer.get("data")) is list else ()
    return {str(card.get("id")): card for card in cards if isinstance(card, dict)}
