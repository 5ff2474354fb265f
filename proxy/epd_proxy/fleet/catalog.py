"""Which worker serves which model or adapter, from their /v1/models.

Workers are asked only when there is a reason: a 404, a client's own listing, or traffic for a model
that not all of them have. Revision probes also report the lists that they read.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterable
from time import monotonic

from epd_proxy.errors import ProxyError
from epd_proxy.fleet import broadcast
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.fleets import Fleet, Fleets
from epd_proxy.fleet.leases import Target
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.body import Json, dump
from epd_proxy.wire.encoder import ENCODER_PATH

_ANSWER_SECONDS = 2
_FRESH_SECONDS = 10
# However many clients ask for models that do not exist, workers get no more calls than this.
_CALLS_PER_SECOND = 100
_LOADS_AT_ONCE, _LOAD_SECONDS, _MAX_NAME = 16, 30, 512
_MAX_LOOKUPS = 256  # Look-ups that wait for their turn to load count too.
_PRIORITY_SIGN = "priority_sign"
_MAX_MODELS = 10_000  # For each worker.


class Catalog:
    def __init__(self, fleets: Fleets, calls: Calls) -> None:
        self.on_change: Callable[[WorkerState], None] | None = None  # Called for a changed list.
        self._fleets = fleets
        self._calls = calls
        self._asked_at = -math.inf
        # If clients' keys are passed on, we borrow one to ask workers. The newest may be wrong.
        self._key: str | None = None
        self._accepted_key: str | None = None
        self._looked_up: dict[int, float] = {}  # These two are keyed by hash((model, key)).
        self._lookups: dict[int, asyncio.Task[bool | None]] = {}
        self._loads = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._next: asyncio.Event | None = None
        self._task: asyncio.Task[None] | None = None

    def keep_fresh(self, key: str | None) -> None:
        if monotonic() - self._asked_at > _FRESH_SECONDS:
            self._ask(key)

    async def refresh(self, key: str | None, *, is_accepted: bool = False) -> None:
        """Asks every worker for its models again, and waits a short while for the answers."""
        if is_accepted and key:
            self._accepted_key = key
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * _ANSWER_SECONDS):
                await self._ask(key).wait()

    def note(self, worker: WorkerState, cards: dict[str, Json]) -> None:
        """Takes a worker's list of models from a revision probe."""
        if cards and self._take(worker, cards):
            self._fleets.index_models()

    async def look_up(self, model: str, key: str | None) -> None:
        """Looks for a model that no worker lists, which may be a new or on-demand adapter."""
        # The key is part of the name, since one client's wrong key must not answer for another.
        if (task := self._lookups.get(name := hash((model, key)))) is None:
            if monotonic() - self._looked_up.get(name, -math.inf) < _FRESH_SECONDS:
                return
            if len(self._lookups) >= _MAX_LOOKUPS:
                raise _too_many_lookups()
            task = self._lookups[name] = asyncio.create_task(self._look_up(name, model, key))
            task.add_done_callback(lambda _: self._lookups.pop(name))
        await asyncio.wait([task])
        if task.cancelled() or not task.result():
            raise _too_many_lookups()

    async def _look_up(self, name: int, model: str, key: str | None) -> bool:
        """Returns False if the look-up timed out waiting for its turn."""
        await self.refresh(key)
        statuses: list[int] = []
        if len(model) <= _MAX_NAME and not any(
            model in (w.models or ()) for w in self._fleets.workers()
        ):
            try:
                await asyncio.wait_for(self._loads.acquire(), _LOAD_SECONDS)
            except TimeoutError:
                return False
            pools = [
                p for p in self._fleets.pools() if p.stage != "encode" and p.engine.name == "vllm"
            ]
            try:
                statuses = await asyncio.gather(*(self._load(pool, model, key) for pool in pools))
            finally:
                self._loads.release()
            # A worker that is too slow to answer may still have loaded the adapter.
            if 200 in statuses or 504 in statuses:
                await self.refresh(key, is_accepted=200 in statuses)
                for pool in pools:
                    pool.loads_on_demand |= bool(pool.listed_by.get(model))
        # A refused key, or a worker that is busy or down, says nothing of the name.
        if set(statuses) <= {200, 404}:
            if len(self._looked_up) >= _MAX_MODELS:
                self._looked_up.clear()
            self._looked_up[name] = monotonic()
        return True

    async def _load(self, pool: Pool, model: str, key: str | None) -> int:
        """Asks for one token, so that a worker loads the adapter on demand. Returns the status."""
        if (worker := min(pool.up, key=lambda each: each.load, default=None)) is None:
            return 503
        body = {"model": model, "messages": [{"role": "user", "content": "."}], "max_tokens": 1}
        headers = {"X-Request-Id": broadcast.probe_id()} | ({"Authorization": key} if key else {})
        try:
            with Call(self._calls, Target(pool, worker), _LOAD_SECONDS, None) as call:
                call.is_probe = True
                await (await call.send(worker.endpoints[ENCODER_PATH], headers, dump(body))).read()
        except ProxyError as error:
            return error.status
        return 200

    async def priority_sign(self, fleet: Fleet | None) -> int:
        """-1 if the highest `priority` goes first, else 1. With no fleet, -1 only if all agree."""
        if fleet is None:
            return max([await self.priority_sign(each) for each in self._fleets], default=1)
        if fleet.engine.name != "sglang" or not fleet.decode.up:
            return 1
        if _PRIORITY_SIGN not in (worker := fleet.decode.up[0]).notes:
            if (task := self._lookups.get(name := id(worker))) is None:
                task = self._lookups[name] = asyncio.create_task(self._read_sign(fleet, worker))
                task.add_done_callback(lambda _: self._lookups.pop(name))
            await asyncio.wait([task])
        return int(worker.notes.get(_PRIORITY_SIGN, -1))

    async def _read_sign(self, fleet: Fleet, worker: WorkerState) -> None:
        info = {}
        with contextlib.suppress(ProxyError):
            key = self._accepted_key
            info = await broadcast.get(self._calls, fleet.decode, worker, "/server_info", key)
        worker.notes[_PRIORITY_SIGN] = 1 if info.get("schedule_low_priority_values_first") else -1

    async def listing(self, key: str | None) -> list[Json]:
        """The union of the decoders' models. One decoder first checks the client's key."""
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
        for task in filter(None, [*self._lookups.values(), self._task]):
            task.cancel()
            await asyncio.wait([task])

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


def _too_many_lookups() -> ProxyError:
    return ProxyError(503, "Too many unknown models are being looked up; try again", None, "1")


def cards_in(answer: Json) -> dict[str, Json]:
    cards: Iterable[object] = data[:_MAX_MODELS] if type(data := answer.get("data")) is list else ()
    return {str(card.get("id")): card for card in cards if isinstance(card, dict)}
