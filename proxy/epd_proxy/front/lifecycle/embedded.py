"""The proxy inside another program's event loop."""

import contextlib
from typing import Self

from epd_proxy.config import Config
from epd_proxy.fleet.membership import Membership
from epd_proxy.front.control import Control
from epd_proxy.front.server import Server, bind, url_of


class Proxy:
    """`async with Proxy(config) as proxy:` serves at `proxy.url` until the block ends.

    It runs in this process whatever `processes` says, and handles no signals. A block that ends
    normally drains; one that ends with an exception cuts running requests off.
    """

    url: str
    grpc_url: str | None  # host:port
    _control: Control
    _server: Server

    def __init__(self, config: Config) -> None:
        self._config = config

    async def __aenter__(self) -> Self:
        control = self._control = Control(self._config, self._apply)
        listener = bind(self._config.listen, self._config.listen.port)
        self.url = url_of(listener, self._config)
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.callback(listener.close)
            on_failure.push_async_callback(control.close)
            await control.open(self.url)
            control.process_began(name := control.hub.new_name())
            self._server = Server(control.membership, control.hub.attach(name), 1)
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
            try:
                await self._server.close()
            finally:
                await self._control.close()

    async def reload(self, config: Config) -> None:
        """Switch to `config` without dropping a request."""
        await self._control.reload(config)

    async def _apply(self, membership: Membership) -> None:
        await self._server.apply(membership)
