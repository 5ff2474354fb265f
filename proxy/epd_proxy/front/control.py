"""Takes reloads, registrations and drains one at a time, and gives the result to every server."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING, Protocol

from epd_proxy.config import Config
from epd_proxy.errors import StateError
from epd_proxy.fleet.membership import Change, Membership
from epd_proxy.state.ledger import Ledger
from epd_proxy.telemetry.shape import shape_key
from epd_proxy.telemetry.snapshots import Snapshot

if TYPE_CHECKING:
    from epd_proxy.state.server import StateServer

log = logging.getLogger(__name__)

_SYNC_SECONDS = 0.25


class Owner(Protocol):
    """What a server asks of the process that runs it, which may be running other servers too."""

    async def change(self, change: Change) -> bool: ...

    async def snapshot(self) -> Snapshot:
        """The telemetry of all the servers together."""

    async def swap(self, name: str, report: bytes, forget: Collection[str]) -> dict[str, bytes]:
        """Post this server's report of its use, and get all of them."""


class Control:
    def __init__(
        self,
        config: Config,
        publish: Callable[[Membership], Awaitable[None]],
        snapshot: Callable[[], Awaitable[Snapshot]],
    ) -> None:
        self.membership = Membership(config, shape_key=shape_key(config.auth.admin_key))
        self._started_with = config
        self._publish = publish
        self._snapshot = snapshot
        self._turn = asyncio.Lock()
        self._reports: dict[str, bytes] = {}
        self._ledger = Ledger()
        self._state: StateServer | None = None
        self._mark: object = self  # The server's, as of our last merge; ours when we have news.
        self._has_news = asyncio.Event()
        self._syncing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Before any server starts, so that each begins with what other replicas know."""
        if (state := self._started_with.state) is not None:
            from epd_proxy.state.server import StateServer

            self._state = StateServer(state.url, "registrations and drains")
            with contextlib.suppress(StateError):
                await self._merge(self._state)

    def follow(self) -> None:
        """Once the servers have started, keep them in step with other replicas."""
        if self._state is not None:
            self._syncing = asyncio.create_task(self._keep_in_step(self._state))

    async def close(self) -> None:
        if self._syncing is not None:
            self._syncing.cancel()
            await asyncio.wait([self._syncing])
        if self._state is not None:
            with contextlib.suppress(StateError):
                if self._mark is self and self._ledger.entries:
                    await self._merge(self._state)
            await self._state.close()

    async def change(self, change: Change) -> bool:
        async with self._turn:
            before = self.membership
            self.membership, is_news = before.changed(change)
            if self._state is not None:
                self._ledger.record(before, self.membership, change, time.time())
                self._mark = self
                self._has_news.set()
            # A caller that hangs up must not stop the change halfway to the servers.
            await asyncio.shield(self._publish(self.membership))
        return is_news

    async def snapshot(self) -> Snapshot:
        return await self._snapshot()

    async def swap(self, name: str, report: bytes, forget: Collection[str]) -> dict[str, bytes]:
        self._reports = {k: v for k, v in self._reports.items() if k not in forget}
        self._reports[name] = report
        return dict(self._reports)

    async def reload(self, config: Config) -> None:
        before, after = _fixed_at_start(self._started_with), _fixed_at_start(config)
        if stuck := [key for key in before if before[key] != after[key]]:
            log.warning("a change to %s takes a restart", ", ".join(stuck))
        kept = {"state": self._started_with.state, "processes": self._started_with.processes}
        async with self._turn:
            reloaded = self.membership.reloaded(config.model_copy(update=kept))
            self.membership = self._ledger.applied(reloaded, self._ledger.entries)
            await self._publish(self.membership)

    async def _keep_in_step(self, state: "StateServer") -> None:
        published = self.membership
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SYNC_SECONDS):
                    await self._has_news.wait()
            self._has_news.clear()
            with contextlib.suppress(StateError):
                await self._merge(state)
            async with self._turn:
                if published is not self.membership:
                    await self._publish(published := self.membership)

    async def _merge(self, state: "StateServer") -> None:
        mark, last = await state.mark(), self._mark
        if mark == last:
            return
        self._mark, ledger = mark, self._ledger
        try:
            stored = await state.read()
            async with self._turn:
                news, lacking, old = ledger.merge(stored, time.time())
                if self._syncing and any(ledger.entries[key].has_expired for key in news):
                    up = (await self._snapshot()).workers_up()
                    if ledger.vouch(news, self.membership, up, time.time()):
                        self._mark = self
                self.membership = ledger.applied(self.membership, news)
            if lacking or old:
                await state.write(lacking, old)
        except BaseException:
            self._mark = self
            raise


def _fixed_at_start(config: Config) -> dict[str, object]:
    return {
        "listen": config.listen,
        "whether there is TLS": config.tls.cert_file is None,
        "limits.max_grpc_message_bytes": config.limits.max_grpc_message_bytes,
        "processes": config.processes,
        "state": config.state,
    }
