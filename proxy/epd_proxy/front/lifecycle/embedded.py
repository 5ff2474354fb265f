"""The proxy inside another program's event loop."""

import contextlib
from typing import Self

from epd_proxy.config import Config
from epd_proxy.fleet.membership import Membership
from epd_proxy.front.control import Control, Servers
from epd_proxy.front.server import Server, bind, url_of
from epd_proxy.telemetry.snapshots import Snapshot
from epd_proxy.telemetry.status.requests import Query, Summary


class Proxy:
    """`async with Proxy(config) as proxy:` serves at `proxy.url` until the block ends.

    It runs in this process whatever `processes` says, and handles no signals. A block that ends
    normally drains; one that ends with an exception cuts running requests off.
    """

    url: str
    grpc_url: str | None  # host:port
    _server: Server

    def __init__(self, config: Config) -> None:
        self._control = Control(config, Servers(self._apply, self._snapshot, self._requests))

    async def __aenter__(self) -> Self:
        listen = self._control.membership.config.listen
        listener = bind(listen, listen.port)
        self.url = url_of(listener, self._control.membership.config)
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.callback(listener.close)
            on_failure.push_async_callback(self._control.close)
            await self._control.open()
            self._server = Server(self._control.membership, self._control)
            on_failure.push_async_callback(self._server.close)
            await self._server.start(listener)
            on_failure.pop_all()
        self._control.follow()
        self.grpc_url = self._server.grpc.address if self._server.grpc else None
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None:
                await self._server.drain()
        finally:
            await self._control.close()
            await self._server.close()

    async def reload(self, config: Config) -> None:
        """Switch to `config` without dropping a request."""
        await self._control.reload(config)

    async def _snapshot(self, is_watched: bool) -> Snapshot:
        return self._server.runtime.snapshot(is_watched)

    async def _requests(self, query: Query) -> list[Summary]:
        return self._server.runtime.observer.requests(query)

    async def _apply(self, membership: Membership) -> None:
        await self._server.apply(membership)
