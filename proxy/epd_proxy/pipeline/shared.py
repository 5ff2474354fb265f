"""What all requests of one process share."""

import asyncio

from epd_proxy.config import Config
from epd_proxy.fleet.downloads import Downloader
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.mooncake import PushCanceller
from epd_proxy.fleet.probes import Prober
from epd_proxy.fleet.transport import Transport
from epd_proxy.pipeline.admission import Admission
from epd_proxy.pipeline.budget import RetryBudget
from epd_proxy.pipeline.flights import Flights
from epd_proxy.pipeline.reuse import Renames, ReplyCache
from epd_proxy.telemetry.metrics import Series
from epd_proxy.telemetry.recorder import Snapshot, Telemetry
from epd_proxy.wire.addresses import host_rules

_DNS_SECONDS = 5


class Shared:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.is_draining = False
        self.transport = Transport(config.timeouts)
        self.downloader = Downloader(lambda: host_rules(self.config.media.allowed_hosts))
        self.fleets = Fleets()
        self.admission = Admission(config)
        self.flights = Flights()
        self.replies = ReplyCache(config.cache)
        self.renames = Renames()
        self.pushes = PushCanceller()
        self.telemetry = Telemetry()
        self.budgets: dict[str, RetryBudget] = {}
        self._prober = Prober(self.fleets, self.transport)
        self._configuring = asyncio.Lock()
        self._upkeep: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self.configure(self.config)
        self._prober.probe_due(self.config.probes)
        await self._prober.finish()
        self._upkeep = [asyncio.create_task(self._probe()), asyncio.create_task(self._follow_dns())]

    async def configure(self, config: Config) -> None:
        """Requests that are running keep the configuration that they began with."""
        async with self._configuring:
            await self.fleets.discovery.refresh(config)
            self.config = config
            self.transport.configure(config.timeouts, config.tls.worker_ca_file)
            self._list_workers()
            self.telemetry.logs_requests = config.log_requests
            self.admission.configure(config)
            self.replies.configure(config.cache)
            size = config.retries.budget
            kept = {name: budget for name, budget in self.budgets.items() if budget.size == size}
            self.budgets = {name: kept.get(name) or RetryBudget(size) for name in config.fleets}

    def load(self) -> dict[str, int]:
        """All zero when the process is idle."""
        return {
            "in_flight": self.admission.in_flight,
            "queued": self.admission.queued,
            "held_bytes": self.admission.held_bytes,
            "encoder_calls": len(self.flights),
            "worker_load": sum(worker.load for worker in self.fleets.workers()),
            "push_cancellations": self.pushes.pending,
        }

    def snapshot(self) -> Snapshot:
        admission = self.admission
        gauges: Series = {
            ("epd_in_flight", ()): admission.in_flight,
            ("epd_queued", ()): admission.queued,
            ("epd_held_bytes", ()): admission.held_bytes,
        }
        for worker in self.fleets.workers():
            gauges["epd_worker_up", worker.labels] = worker.health.is_up
            gauges["epd_worker_load", worker.labels] = worker.load
        return self.telemetry.snapshot(gauges)

    async def close(self) -> None:
        for task in self._upkeep:
            task.cancel()
        await asyncio.gather(*self._upkeep, return_exceptions=True)
        await self._prober.finish(cancel=True)
        await self.flights.close()
        await self.pushes.close()
        await self.downloader.close()
        self.transport.close()
        for worker in self.fleets.workers():
            worker.deadlines.close()
        await self.telemetry.close()

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(Prober.tick_seconds(self.config.probes))
            self._prober.probe_due(self.config.probes)

    async def _follow_dns(self) -> None:
        while True:
            await asyncio.sleep(self.config.probes.interval or _DNS_SECONDS)
            async with self._configuring:
                if await self.fleets.discovery.refresh(self.config):
                    self._list_workers()

    def _list_workers(self) -> None:
        self.fleets.configure(self.config)
        self.telemetry.metrics.keep_workers({worker.labels for worker in self.fleets.workers()})
