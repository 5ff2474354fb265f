"""One for each proxy. It gives every change to all its servers, and gathers what they report."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from epd_proxy.config import Config
from epd_proxy.fleet.membership import AdapterLoad, Change, Membership
from epd_proxy.front.auth import check_keys_remain
from epd_proxy.telemetry.metrics import Series
from epd_proxy.telemetry.shape import shape_key
from epd_proxy.telemetry.snapshots import Snapshot
from epd_proxy.telemetry.status.board import SAMPLE_SECONDS, Board
from epd_proxy.telemetry.status.requests import Query, Summary

if TYPE_CHECKING:
    from epd_proxy.state.sharing import Sharing

log = logging.getLogger(__name__)


class Owner(Protocol):
    """What a server asks of the process that runs it, which may be running other servers too."""

    async def change(self, change: Change) -> bool: ...

    async def metrics(self) -> Series:
        """Of all the servers together, as are the next two."""

    async def status(self) -> dict[str, Any]: ...

    async def requests(self, query: Query) -> list[Summary]: ...

    async def swap(self, name: str, report: bytes, forget: Collection[str]) -> dict[str, bytes]:
        """Post this server's report of its use, and get all of them."""


class Servers(NamedTuple):
    """How all of a proxy's servers are reached at once."""

    publish: Callable[[Membership], Awaitable[None]]
    snapshot: Callable[[bool], Awaitable[Snapshot]]  # It is told whether somebody is watching.
    requests: Callable[[Query], Awaitable[list[Summary]]]


class Control:
    def __init__(self, config: Config, servers: Servers) -> None:
        self.membership = Membership(config, shape_key=shape_key(config.auth.admin_key))
        self._started_with = config
        self._publish, self._snapshot, self._requests = servers
        self._board = Board(time.monotonic())
        self._turn = asyncio.Lock()
        self._reports: dict[str, bytes] = {}
        self._sharing: Sharing | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        """Before any server starts, so that each begins with what other replicas know."""
        if (state := self._started_with.state) is not None:
            from epd_proxy.state.sharing import Sharing

            self._sharing = Sharing(state.url)
            self.membership = self._sharing.ledger.applied(
                self.membership, await self._sharing.sync()
            )

    def follow(self) -> None:
        """Once the servers have started, watch them and keep them in step with other replicas."""
        self._tasks = [asyncio.create_task(self._keep_sampling())]
        if self._sharing is not None:
            self._tasks.append(asyncio.create_task(self._keep_in_step(self._sharing)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._sharing is not None:
            await self._sharing.close()

    async def change(self, change: Change) -> bool:
        async with self._turn:
            before = self.membership
            self.membership, is_news = before.changed(change)
            if self._sharing is not None and not isinstance(change, AdapterLoad):
                self._sharing.ledger.record(before, self.membership, change, time.time())
                self._sharing.has_news.set()
            # A caller that hangs up must not stop the change halfway to the servers.
            await asyncio.shield(self._publish(self.membership))
        return is_news

    async def metrics(self) -> Series:
        return self._board.metrics(self.membership.effective(), await self._snapshot(True))

    async def status(self) -> dict[str, Any]:
        snapshot = await self._snapshot(True)
        return self._board.report(self.membership.effective(), snapshot, time.monotonic())

    async def requests(self, query: Query) -> list[Summary]:
        return await self._requests(query)

    async def swap(self, name: str, report: bytes, forget: Collection[str]) -> dict[str, bytes]:
        self._reports = {k: v for k, v in self._reports.items() if k not in forget}
        self._reports[name] = report
        return dict(self._reports)

    async def reload(self, config: Config) -> None:
        """Raises ConfigError, and then changes nothing."""
        check_keys_remain(self.membership.config, config)
        before, after = _fixed_at_start(self._started_with), _fixed_at_start(config)
        if stuck := [key for key in before if before[key] != after[key]]:
            log.warning("a change to %s takes a restart", ", ".join(stuck))
        kept = {"state": self._started_with.state, "processes": self._started_with.processes}
        async with self._turn:
            self.membership = self.membership.reloaded(config.model_copy(update=kept))
            if self._sharing is not None:  # It may now take what it had to pass over.
                ledger = self._sharing.ledger
                self.membership = ledger.applied(self.membership, ledger.entries)
            await self._publish(self.membership)
        self._board.reload_failure = None

    def reload_failed(self, cause: str) -> None:
        self._board.reload_failure = (time.time(), cause)

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            snapshot = await self._snapshot(False)
            self._board.sample(self.membership.effective(), snapshot, time.monotonic())

    async def _keep_in_step(self, sharing: "Sharing") -> None:
        ledger = sharing.ledger
        while True:
            await sharing.pause()
            if news := await sharing.sync():
                has_expiries = any(ledger.entries[key].has_expired for key in news)
                up = (await self._snapshot(False)).workers_up() if has_expiries else set()
                async with self._turn:
                    if ledger.vouch(news, self.membership, up, time.time()):
                        sharing.has_news.set()
                    self.membership = ledger.applied(self.membership, news)
                    await self._publish(self.membership)


def _fixed_at_start(config: Config) -> dict[str, object]:
    return {
        "listen": config.listen,
        "whether there is TLS": config.tls.cert_file is None,
        "limits.max_grpc_message_bytes": config.limits.max_grpc_message_bytes,
        "processes": config.processes,
        "state": config.state,
    }
