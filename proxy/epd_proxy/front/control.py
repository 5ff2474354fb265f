"""The one owner of the roster: it takes reloads and registrations in turn and publishes them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

from epd_proxy.config import Config
from epd_proxy.fleet.roster import Change, Roster
from epd_proxy.telemetry.snapshots import Snapshot

log = logging.getLogger(__name__)


class Owner(Protocol):
    """What a server asks of whoever runs it, who may be running others too."""

    async def change(self, change: Change) -> bool: ...

    async def snapshot(self) -> Snapshot:
        """Of all the servers together."""


class Control:
    def __init__(
        self,
        config: Config,
        publish: Callable[[Roster], Awaitable[None]],
        snapshot: Callable[[], Awaitable[Snapshot]],
    ) -> None:
        self.roster = Roster(config)
        self._started_with = config
        self._publish = publish
        self._snapshot = snapshot
        self._turn = asyncio.Lock()

    async def change(self, change: Change) -> bool:
        async with self._turn:
            self.roster, is_news = self.roster.changed(change)
            # A caller that hangs up must not leave the servers behind the roster.
            await asyncio.shield(self._publish(self.roster))
        return is_news

    async def snapshot(self) -> Snapshot:
        return await self._snapshot()

    async def reload(self, config: Config) -> None:
        before, after = _fixed_at_start(self._started_with), _fixed_at_start(config)
        if stuck := [key for key in before if before[key] != after[key]]:
            log.warning("a change to %s takes a restart", ", ".join(stuck))
        async with self._turn:
            self.roster = self.roster.reloaded(config)
            await self._publish(self.roster)


def _fixed_at_start(config: Config) -> dict[str, object]:
    return {
        "listen": config.listen,
        "whether there is TLS": config.tls.cert_file is None,
        "limits.max_grpc_message_bytes": config.limits.max_grpc_message_bytes,
        "processes": config.processes,
    }
