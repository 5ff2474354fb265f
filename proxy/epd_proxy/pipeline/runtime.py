"""Builds the long-lived parts of one serving process, reconfigures them and closes them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection

from epd_proxy.config.schema import Config, Tls
from epd_proxy.config.tls import worker_context
from epd_proxy.connectors import embedding_connectors, kv_connectors
from epd_proxy.fleet.calls import Calls
from epd_proxy.fleet.catalog import Catalog
from epd_proxy.fleet.downloads import Downloader
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.polls import POLLS_PER_SECOND, Poller
from epd_proxy.fleet.probes import Prober
from epd_proxy.fleet.transport.http import Transport
from epd_proxy.pipeline import sweep
from epd_proxy.pipeline.accounts import Accounts
from epd_proxy.pipeline.admission import Admission
from epd_proxy.pipeline.driver import Driver
from epd_proxy.pipeline.encoder_calls import EncodeStage
from epd_proxy.pipeline.heavy_work import HeavyWork
from epd_proxy.pipeline.observer import Observer
from epd_proxy.pipeline.reuse import ReplyCache
from epd_proxy.pipeline.routing import Router
from epd_proxy.revisions.surveyor import Surveyor
from epd_proxy.store.manager import StoreManager
from epd_proxy.telemetry.metrics import Series
from epd_proxy.telemetry.recorder import Telemetry
from epd_proxy.telemetry.snapshots import Snapshot

_SWEEP_SECONDS = 0.125
_DNS_SECONDS = 5
_CLEAN_SECONDS = 2  # Most checks only read the last pass's report.


class Runtime:
    """Owned by the server. Stages never see it: the driver hands each the parts that it uses."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._drained: Collection[str] = ()
        self.is_draining = False
        self._is_serving = False  # `check` starts its own surveys.
        self.fleets = Fleets()
        self._telemetry = Telemetry()
        self.accounts = Accounts(config, self._telemetry)
        self.calls = Calls(Transport(config.timeouts), self._telemetry)
        self.trust(config.tls)
        self.admission = Admission(config)
        self._downloader = Downloader()
        self._heavy = HeavyWork()
        self._prober = Prober(self.fleets, self.calls, config.probes)
        self._poller = Poller(self.fleets, self.calls.transport)
        embedding, kv = embedding_connectors(), kv_connectors()
        self._connectors = [*embedding, *kv.values()]
        self.catalog, self._stores = Catalog(self.fleets, self.calls), StoreManager()
        self.surveyor = Surveyor(self.fleets, self.calls, self.catalog, embedding, self._stores)
        cache = ReplyCache(config.cache, embedding)
        self.encoders = EncodeStage(self.calls, embedding, cache, self._stores)
        self.driver = Driver(
            self.accounts,
            self.admission,
            self._downloader,
            self.encoders,
            kv,
            self.calls,
            self._prober,
            self._heavy,
            Router(self.fleets, self.catalog, self.surveyor),
        )
        self.observer = Observer(
            self.fleets,
            self.calls,
            self.driver,
            self.accounts,
            self.admission,
            self.surveyor,
        )
        self._configuring = asyncio.Lock()
        self._upkeep: list[asyncio.Task[None]] = []

    async def start(self, drained: Collection[str] = ()) -> None:
        await self.configure(self.config, drained)
        self._prober.tick()
        await self._prober.finish()
        self._is_serving = True
        self.surveyor.follow()
        loops = (self._probe(), self._follow_dns(), self._sweep(), self._clean())
        self._upkeep = [asyncio.create_task(loop) for loop in loops]

    async def configure(self, config: Config, drained: Collection[str] = ()) -> None:
        """Requests that are running keep the configuration that they began with."""
        async with self._configuring:
            await self.fleets.discovery.refresh(config)
            self.config, self._drained = config, drained
            self.accounts.tenants.configure(config)
            self._prober.settings, self._poller.is_on = config.probes, bool(config.probes.interval)
            self.calls.transport.configure(config.timeouts)
            self._list_workers()
            if config.has_keys:
                self._telemetry.expect([each.name for each in self.accounts.tenants], config.fleets)
            self._telemetry.logs_requests = config.log_requests
            self.admission.configure(config)
            self.encoders.cache.configure(config.cache)

    def trust(self, tls: Tls) -> None:
        """Reads the workers' certificate authority from its file. Raises ConfigError."""
        ca_file = tls.worker_ca_file
        self.calls.transport.trust(worker_context(ca_file) if ca_file else None)

    def load(self) -> dict[str, int]:
        """The counters for /health, which are all zero when the process is idle."""
        return {
            "in_flight": self.admission.in_flight,
            "queued": len(self.admission.waiting),
            "held_bytes": self.admission.buffered_bytes,
            "encoder_calls": self.encoders.running,
            "worker_load": sum(worker.load for worker in self.fleets.workers()),
            "push_cancellations": sum(each.pending_work() for each in self._connectors),
        }

    def draining(self) -> dict[str, int]:
        """Requests by draining address. Zeros are kept, to show that we know of the drain."""
        return dict.fromkeys(self._drained, 0) | self.observer.draining()

    def snapshot(self, is_watched: bool = True) -> Snapshot:
        """The process's telemetry. While somebody watches, workers' metrics are polled too."""
        if is_watched:
            self._poller.watched_at = time.monotonic()
        gauges: Series = {}
        for name, report in self._stores.reports.items():
            gauges["epd_store_bytes", (name,)] = report.size
            gauges["epd_store_entries", (name,)] = report.entries
        return self.observer.snapshot(gauges)

    async def close(self) -> None:
        for task in self._upkeep:
            task.cancel()
        await asyncio.gather(*self._upkeep, return_exceptions=True)
        await self.driver.background.close()
        await self._prober.finish(cancel=True)
        await self.surveyor.close()
        await self._poller.close()
        await self.catalog.close()
        self._stores.close()
        for connector in self._connectors:
            await connector.close()
        await self._downloader.close()
        self.fleets.discovery.close()
        self._heavy.close()
        self.calls.close()
        self.calls.transport.close()
        await self._telemetry.close()

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(self._prober.tick_seconds)
            self._prober.tick()
            self.surveyor.tick(may_call=bool(self.config.probes.interval))

    async def _sweep(self) -> None:
        """All frequent upkeep shares one timer, since waking up costs more than most of it."""
        while True:
            ticks = round(_SWEEP_SECONDS * POLLS_PER_SECOND) if self._poller.is_hurried() else 1
            for _ in range(ticks):
                await asyncio.sleep(_SWEEP_SECONDS / ticks)
                self._poller.tick(time.monotonic(), _SWEEP_SECONDS / ticks)
            self.calls.transport.pacer.look(now := time.monotonic())
            self.admission.tick(now)
            sweep.end_overdue(self.driver, now)
            sweep.tend_streams(self.driver, self.admission, now)
            sweep.make_way(self.fleets, self.admission)
            self.observer.tick(now)
            for fleet in self.fleets:
                fleet.dispatcher.tick()

    async def _clean(self) -> None:
        while True:
            stores = {f.name: f.config.store for f in self.fleets if f.config.store}
            in_use: dict[str, set[str]] = defaultdict(set)
            for exchange in (
                (*self.driver.running, *self.driver.background.running) if stores else ()
            ):
                if exchange.stored_embeddings and (store := exchange.fleet.config.store):
                    in_use[store.path].update(exchange.stored_embeddings)
            await self._stores.clean(stores, in_use)
            await asyncio.sleep(_CLEAN_SECONDS)

    async def _follow_dns(self) -> None:
        while True:
            await asyncio.sleep(self.config.probes.interval or _DNS_SECONDS)
            async with self._configuring:
                if await self.fleets.discovery.refresh(self.config):
                    self._list_workers()

    def _list_workers(self) -> None:
        self.fleets.configure(self.config, self._drained)
        if self._is_serving:
            self.surveyor.follow()
        workers = self.fleets.with_departed(time.monotonic())
        self._telemetry.keep_workers({worker.labels for worker in workers})
