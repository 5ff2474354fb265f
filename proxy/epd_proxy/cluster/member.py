"""Joins one serving process to the others: what it tells them, and what it does with their news."""

import asyncio
from time import monotonic
from typing import Annotated

from msgspec import Meta, Struct

from epd_proxy.cluster.bus import Answer, Body, Bus, Reach, Topic
from epd_proxy.cluster.reports import Reports
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.reuse import ItemKey
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.scheduling.events import Heard, Recalled
from epd_proxy.scheduling.memory import Memory, memory_of
from epd_proxy.scheduling.news import CLAIM_SECONDS, Journal, News
from epd_proxy.wire.encoder import Encoding

# Reading a batch costs far more than the news in it, and every process reads every batch. So all
# processes together send about 500 a second at most, though each may send a short burst.
_BATCHES_PER_SECOND, _BURST, _LONGEST_PAUSE_SECONDS = 500, 8, 0.03
_MOST_ASKED, _ANSWER_SECONDS = 3, 1


class _Encoded(Struct, array_like=True):
    encoder: tuple[str, str, str]
    uuid: str
    options: str
    partition: tuple[int, int] | None
    revision: str | None
    encoding: Encoding


class _Batch(Struct, array_like=True):
    news: dict[str, News]  # By fleet.
    encoded: list[_Encoded]


_Addresses = dict[str, list[Annotated[str, Meta(pattern=r"^[0-9A-Fa-f:.]+(%\w+)?$")]]]
_Changed = tuple[tuple[str, str, str], str | None]  # A worker, and an adapter.

BATCH = Topic[_Batch, None]("batch", Reach.CLUSTER, _Batch)
CHANGED = Topic[_Changed, None]("changed", Reach.CLUSTER, _Changed)
ADDRESSES = Topic[None, _Addresses]("addresses", Reach.CLUSTER, None, _Addresses)
MEMORY = Topic[str, Memory]("memory", Reach.CLUSTER, str, Memory)


class Member:
    """Only a process that can have peers has a `Member`."""

    def __init__(self, bus: Bus, runtime: Runtime, processes: int) -> None:
        self.reports = Reports(bus, runtime.accounts.tenants, runtime.draining, processes)
        self._bus, self._runtime = bus, runtime
        self._peers = 0
        self._unanswering: set[str] = set()
        self._encoded: list[_Encoded] = []
        self._timer: asyncio.TimerHandle | None = None
        self._is_hurried, self._may_send_at = False, 0.0
        runtime.accounts.peers = self.reports

    async def find_workers(self) -> None:
        """Gets workers' addresses from a peer before the runtime starts, in case our DNS fails."""
        await self.reports.learn()
        self._runtime.fleets.discovery.addresses = await self._learn(ADDRESSES, None) or {}

    async def join(self) -> None:
        """Starts exchanging news, and learns what peers know, before the first request."""
        bus, runtime = self._bus, self._runtime
        self.follow()
        self.reports.on_newcomer = self._greet
        runtime.encoders.cache.on_put = self._tell_encoded
        runtime.surveyor.on_change = lambda worker, adapter: bus.publish(
            CHANGED, (worker.labels, adapter)
        )
        bus.on(BATCH, self._hear)
        bus.on(CHANGED, self._doubt)
        bus.on(ADDRESSES, lambda *_: runtime.fleets.discovery.addresses)
        bus.on(MEMORY, self._share_memory)
        self._send()
        await self.reports.start()
        for fleet in runtime.fleets:
            if memory := await self._learn(MEMORY, fleet.name):
                fleet.dispatcher.apply(Recalled(memory))

    def follow(self) -> None:
        """Gives each fleet a journal. Call this after every change to the fleets."""
        for fleet in self._runtime.fleets:
            fleet.scheduler.journal = fleet.scheduler.journal or Journal()
            fleet.dispatcher.on_news = self._hurry
        self.reports.hurry()

    async def close(self) -> None:
        if self._timer is not None:
            self._send()
            self._timer.cancel()
            self._timer = None
        await self.reports.close()

    async def _learn(self, topic: Topic[Body, Answer], body: Body) -> Answer | None:
        """Asks the oldest process, and then the next if that one has just died."""
        for name in self.reports.living():
            if name not in self._unanswering and len(self._unanswering) < _MOST_ASKED:
                if answers := await self._bus.ask(topic, body, [name], _ANSWER_SECONDS):
                    return answers[name]
                self._unanswering.add(name)
        return None

    def _share_memory(self, _: str, name: str) -> Memory:
        self._greet()
        self._send()
        fleet = self._runtime.fleets.by_name.get(name)
        return memory_of(fleet.scheduler.pools) if fleet else {}

    def _greet(self) -> None:
        for fleet in self._runtime.fleets:
            if fleet.scheduler.journal is not None:
                fleet.scheduler.journal.sum_up_soon()
        self._peers = len(self.reports.living())
        self._hurry()

    def _hurry(self) -> None:
        if not self._is_hurried and self._timer is not None:
            self._send_in(self._may_send_at - monotonic())
            self._is_hurried = True

    def _send_in(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._send)

    def _send(self) -> None:
        now, news = monotonic(), {}
        if not self._is_hurried or not self._peers:
            self._peers = len(self.reports.living())
        pause = min(self._peers / _BATCHES_PER_SECOND, _LONGEST_PAUSE_SECONDS)
        self._is_hurried = False
        self._may_send_at = max(self._may_send_at, now - _BURST * pause) + pause
        self._send_in(CLAIM_SECONDS)
        for fleet in self._runtime.fleets:
            if (journal := fleet.scheduler.journal) and (own := journal.take(now)):
                news[fleet.name] = own
        encoded, self._encoded = self._encoded, []
        if self._peers and (news or encoded):
            self._bus.publish(BATCH, _Batch(news, encoded))

    def _tell_encoded(self, key: ItemKey, encoding: Encoding, encoder: WorkerState) -> None:
        uuid, options, partition, revision = key
        name = revision.name if revision else None
        self._encoded.append(_Encoded(encoder.labels, uuid, options, partition, name, encoding))
        self._hurry()

    def _hear(self, sender: str, batch: _Batch) -> None:
        runtime, now = self._runtime, monotonic()
        for name, news in batch.news.items():
            if (fleet := runtime.fleets.by_name.get(name)) is not None:
                fleet.dispatcher.apply(Heard(sender, news, now, runtime.accounts.tenants.by_name))
        for each in batch.encoded:
            if (encoder := runtime.fleets.worker(each.encoder)) is None:
                continue
            # Use the reply only if our own probes found that revision on that encoder.
            for revision in runtime.surveyor.revisions_named(encoder, each.revision):
                key = (each.uuid, each.options, each.partition, revision)
                runtime.encoders.cache.keep(key, each.encoding, encoder)

    def _doubt(self, _: str, changed: _Changed) -> None:
        if (worker := self._runtime.fleets.worker(changed[0])) is not None:
            self._runtime.surveyor.heard_of_change(worker, changed[1])
