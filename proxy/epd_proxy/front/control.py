"""Takes reloads and registrations one at a time, and gives the result to every server."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

from epd_proxy.config import Config
from epd_proxy.fleet.membership import Change, Membership
from epd_proxy.telemetry.snapshots import Snapshot

log = logging.getLogger(__name__)


class Owner(Protocol):
    """What a server asks of the process that runs it, which may be running other servers too."""

    async def change(self, change: Change) -> bool: ...

    async def snapshot(self) -> Snapshot:
        """The telemetry of all the servers together."""


class Control:
    def __init__(
        self,
        config: Config,
        publish: Callable[[Membership], Awaitable[None]],
        snapshot: Callable[[], Awaitable[Snapshot]],
    ) -> None:
        self.membership = Membership(config)
        self._started_with = config
        self._publish = publish
        self._snapshot = snapshot
        self._turn = asyncio.Lock()

    async def change(self, change: Change) -> bool:
        async with self._turn:
            self.membership, is_news = self.membership.changed(change)
            # A caller that hangs up must not stop the change halfway to the servers.
            await asyncio.shield(self._publish(self.membership))
        return is_news

    async def snapshot(self) -> Snapshot:
        return await self._snapshot()

    async def reload(self, config: Config) -> None:
        before, after = _fixed_at_start(self._started_with), _fixed_at_start(config)
        if stuck := [key for key in before if before[key] != after[key]]:
            log.warning("a change to %s takes a restart", ", ".join(stuck))
        async with self._turn:
            self.membership = self.membership.reloaded(config)
            await self._publish(self.membership)


def _fixed_at_start(config: Config) -> dict[str, object]:
    return {
        "listen": config.listen,
        "whether there is TLS": config.tls.cert_file is None,
        "limits.max_grpc_message_bytes": config.limits.max_grpc_message_bytes,
        "processes": config.processes,
    }
