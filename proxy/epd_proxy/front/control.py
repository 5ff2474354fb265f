"""A replica's coordinator: it gives each change to all serving processes, and reports for them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct
from yarl import URL

from epd_proxy.cluster.bus import Reach, Topic
from epd_proxy.cluster.hub import Hub
from epd_proxy.cluster.overview import Overview
from epd_proxy.cluster.sharing import Sharing
from epd_proxy.config import Config
from epd_proxy.errors import NotYetError, ProxyError
from epd_proxy.fleet.discovery.watches import Watches, unready
from epd_proxy.fleet.membership import Drain, Membership, Registration, Removal
from epd_proxy.front.auth import check_keys_remain
from epd_proxy.telemetry.metrics import Series
from epd_proxy.telemetry.shape import shape_key
from epd_proxy.telemetry.snapshots import Snapshot
from epd_proxy.telemetry.status.reporter import SAMPLE_SECONDS, StatusReporter
from epd_proxy.telemetry.status.requests import Query, Summary

if TYPE_CHECKING:
    from epd_proxy.cluster.server import StateServer

log = logging.getLogger(__name__)

# Replicas send their figures at the same moments, and take a sample this much later.
_SETTLE_SECONDS = 0.5
_PODS_REST = 20  # After a change of pods, wait this many times as long as applying it took.


class ChangeRequest(Struct):
    """Exactly one of the fields is set."""

    registration: Registration | None = None
    removal: Removal | None = None
    drain: Drain | None = None


class Outcome(NamedTuple):
    is_news: bool
    refusal: tuple[int, str, str | None] | None = None  # The arguments of a ProxyError.


# What a server asks of its `Control`.
CHANGE = Topic[ChangeRequest, Outcome]("change", Reach.REPLICA, ChangeRequest, Outcome)
METRICS = Topic[None, Series]("metrics", Reach.REPLICA, None, Series)
STATUS = Topic[None, dict[str, Any]]("status", Reach.REPLICA, None, dict[str, Any])
REQUESTS = Topic[Query, list[Summary]]("requests", Reach.REPLICA, Query, list[Summary])


class Control:
    def __init__(self, config: Config, publish: Callable[[Membership], Awaitable[None]]) -> None:
        """`publish` reaches all the servers. It avoids the bus, since a membership has keys."""
        self.membership = Membership(config, shape_key=shape_key(config.auth.admin_key))
        self.hub, self._version = Hub(), version("epd-proxy")
        self._bus = bus = self.hub.attach(self.hub.replica)
        self._started_with, self._publish = config, publish
        self._reporter, self._overview = StatusReporter(time.monotonic()), Overview(bus)
        self._sharing = Sharing(bus, self._note_news)
        self._server: StateServer | None = None
        self._watches = Watches()
        self._turn, self._reloading = asyncio.Lock(), asyncio.Lock()
        self._news: set[str] = set()  # Entries of the ledger that have yet to be applied.
        self._has_news = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        bus.on(CHANGE, self._change)
        bus.on(METRICS, self._metrics)
        bus.on(STATUS, self._status)
        bus.on(REQUESTS, lambda _, query: self._overview.requests(query, of_all=self._hears_others))

    async def open(self, url: str) -> None:
        """Call this before any server starts, so that each begins with what other replicas know."""
        self._overview.name += f":{URL(url).port}"
        await self._watches.begin(self._started_with)
        self.membership = replace(self.membership, pods=self._watches.listings(self._started_with))
        if (state := self._started_with.state) is not None:
            from epd_proxy.cluster.server import StateServer

            self._server = StateServer(state.url, self.hub, self._sharing.sync)
            self._sharing.on_unstored = self._server.hurry
            await self._server.open()
            self._apply_news(set())

    def process_began(self, name: str) -> None:
        self._overview.processes[name] = Snapshot()
        self._sharing.process_began(name)

    def process_ended(self, name: str) -> None:
        self._overview.process_ended(name)
        self._sharing.process_ended(name)

    def follow(self) -> None:
        """Once the servers have started, watch them and keep them in step with other replicas."""
        loops = (self._keep_sampling(), self._keep_in_step(), self._follow_pods())
        self._tasks = [*map(asyncio.create_task, loops)]

    async def close(self) -> None:
        """Call this after the servers have closed, since it stores their last reports."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._watches.end()
        if self._server is not None:
            for name in self._overview.processes:
                self._sharing.process_ended(name)
            self._overview.say_goodbye()
            await self._server.close()
        await self._bus.close()

    async def reload(self, config: Config) -> None:
        """Switches to `config`. If it raises ConfigError, nothing has changed."""
        check_keys_remain(self.membership.config, config)
        before, after = _fixed_at_start(self._started_with), _fixed_at_start(config)
        if stuck := [key for key in before if before[key] != after[key]]:
            log.warning("a change to %s takes a restart", ", ".join(stuck))
        kept = {"state": self._started_with.state, "processes": self._started_with.processes}
        async with self._reloading:
            try:
                # A selector whose pods are unknown would empty its pool.
                if failures := await self._watches.begin(config):
                    raise NotYetError(failures[0])
                await self._switch_to(config.model_copy(update=kept))
            finally:
                await self._watches.end(but_for=self.membership.config)

    async def _switch_to(self, config: Config) -> None:
        async with self._turn:
            pods = self._watches.listings(config)
            self.membership = replace(self.membership.reloaded(config), pods=pods)
            ledger = self._sharing.ledger  # The new configuration may allow skipped entries.
            self.membership = ledger.applied(self.membership, ledger.entries)
            await self._publish(self.membership)
        self._overview.reload_failure = None

    def reload_failed(self, cause: str) -> None:
        self._overview.reload_failure = (time.time(), cause)

    @property
    def _hears_others(self) -> bool:
        return self._server is not None and self._server.is_listening

    async def _change(self, _: str, asked: ChangeRequest) -> Outcome:
        change = asked.registration or asked.removal or asked.drain
        assert change is not None
        async with self._turn:
            before = self.membership
            try:
                self.membership, is_news = before.changed(change)
            except ProxyError as error:
                return Outcome(False, (error.status, error.message, error.param))
            if self._server is not None:
                self._sharing.ledger.record(before, self.membership, change, time.time())
                self._sharing.spread()
            await self._publish(self.membership)
        return Outcome(is_news)

    async def _own(self, *, is_watched: bool) -> Snapshot:
        overview, dropped = self._overview, self.hub.dropped + self._bus.dropped
        own: Series = {("epd_bus_dropped_total", (cause,)): n for cause, n in dropped.items()}
        own["epd_config_ok", ()] = overview.reload_failure is None
        own["epd_build_info", (self._version,)] = 1
        if self.membership.pods:
            own["epd_pods_ok", ()] = not (self._watches.problems() or unready(self.membership.pods))
        if self._server is not None:
            own["epd_state_up", ()] = self._server.is_up
            own["epd_replicas", ()] = 1 + len(overview.others())
        overview.own_series = own
        return await overview.own(is_watched=is_watched)

    async def _metrics(self, _: str, __: None) -> Series:
        return self._reporter.metrics(self.membership.effective(), await self._own(is_watched=True))

    async def _status(self, _: str, __: None) -> dict[str, Any]:
        overview = self._overview
        await overview.refresh_others(can_reach=self._hears_others)
        own = await self._own(is_watched=True)
        report = self._reporter.report(
            self.membership.effective(), overview.with_others(own), time.monotonic()
        )
        return report | {"notices": self._notices(), "replicas": overview.rows(own)}

    def _notices(self) -> list[dict[str, Any]]:
        notices: list[dict[str, Any]] = []
        if self._overview.reload_failure is not None:
            at, cause = self._overview.reload_failure
            text = f"The configuration was not reloaded, so the one before is in use: {cause}"
            notices.append({"time": at, "text": text})
        if self._server is not None and not self._server.is_up:
            text = "state.url fails, so this replica may not hear the others, nor show them here."
            notices.append({"time": None, "text": text})
        pods = [*self._watches.problems(), *unready(self.membership.pods)]
        return notices + [{"time": None, "text": text} for text in pods]

    async def _follow_pods(self) -> None:
        while await self._watches.has_news.wait():
            began_at = time.monotonic()
            async with self._turn:
                before, pods = self.membership, self._watches.listings(self.membership.config)
                if pods != before.pods:
                    self.membership = replace(before, pods=pods)
                    await self._publish(self.membership)
            # Each change lists every worker anew, so a large fleet takes them in larger batches.
            await asyncio.sleep(min(0.05 + _PODS_REST * (time.monotonic() - began_at), 0.5))

    async def _keep_sampling(self) -> None:
        if self._server is not None:
            await self._overview.tell()
        while True:
            if self._server is None:
                await asyncio.sleep(SAMPLE_SECONDS)
            else:
                await asyncio.sleep(SAMPLE_SECONDS - time.time() % SAMPLE_SECONDS)
                await self._overview.tell()
                await asyncio.sleep(_SETTLE_SECONDS)
            whole = self._overview.with_others(await self._own(is_watched=False))
            self._reporter.sample(self.membership.effective(), whole, time.monotonic())

    def _note_news(self, keys: list[str]) -> None:
        self._news.update(keys)
        self._has_news.set()

    async def _keep_in_step(self) -> None:
        entries = self._sharing.ledger.entries
        while await self._has_news.wait():
            has_expiries = any(key in entries and entries[key].has_expired for key in self._news)
            up = (await self._own(is_watched=False)).workers_up() if has_expiries else set()
            async with self._turn:
                self._apply_news(up)
                await self._publish(self.membership)

    def _apply_news(self, up: set[str]) -> None:
        ledger = self._sharing.ledger
        news, self._news = sorted(self._news & ledger.entries.keys(), reverse=True), set()
        self._has_news.clear()
        if ledger.vouch(news, self.membership, up, time.time()):
            self._sharing.spread()
        self.membership = ledger.applied(self.membership, news)


def _fixed_at_start(config: Config) -> dict[str, object]:
    return {
        "listen": config.listen,
        "whether there is TLS": config.tls.cert_file is None,
        "limits.max_grpc_message_bytes": config.limits.max_grpc_message_bytes,
        "processes": config.processes,
        "state": config.state,
    }
