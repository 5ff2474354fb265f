"""One process's server: its listener, its routes and their shared state."""

import asyncio
import contextlib
import logging
import socket
import time
from typing import TYPE_CHECKING

from aiohttp import web

from epd_proxy.config.schema import Config, Listen
from epd_proxy.config.tls import listener_context
from epd_proxy.errors import ConfigError, ProxyError
from epd_proxy.fleet.roster import Roster
from epd_proxy.front import instances
from epd_proxy.front.admin import Admin
from epd_proxy.front.control import Owner
from epd_proxy.front.routes import Routes
from epd_proxy.pipeline.shared import Shared

if TYPE_CHECKING:
    from epd_proxy.front.grpc_server import GrpcServer

log = logging.getLogger(__name__)
# aiohttp would log a malformed request's own bytes, which may be a key or a prompt.
_silent = logging.Logger("silent", logging.CRITICAL)

_BACKLOG = 4096
# Longer than the 60 s for which load balancers commonly keep an idle connection.
_CLIENT_KEEP_ALIVE_SECONDS = 75
_LAST_WRITES_SECONDS = 1
# Reading pauses here until a request is admitted. Just under one full read, so that nearly all of a
# large body is left for `direct_read`.
_UNADMITTED_BYTES = 240 * 1024


def bind(listen: Listen, port: int, *, shared: bool = False) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(
            listen.host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        return socket.create_server(
            address[:2],
            family=family,
            backlog=_BACKLOG,
            reuse_port=shared,
            dualstack_ipv6=listen.host == "::",
        )
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ConfigError(f"cannot listen on {listen.host}:{port}: {cause}") from None


def url_of(listener: socket.socket, config: Config) -> str:
    scheme = "https" if config.tls.cert_file else "http"
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


class Server:
    def __init__(self, roster: Roster, owner: Owner) -> None:
        self.shared = Shared(roster.effective())
        self._admin = Admin(self.shared, roster, owner)
        self._routes = Routes(self.shared, self._admin)
        self._owner = owner
        self._tls = listener_context(roster.config.tls)
        self._runner = web.ServerRunner(
            web.Server(
                self._routes.dispatch,
                handler_cancellation=True,  # a hang-up cancels whichever stage is running
                access_log=None,
                read_bufsize=_UNADMITTED_BYTES // 2,
                logger=_silent,
                keepalive_timeout=_CLIENT_KEEP_ALIVE_SECONDS,
            ),
            shutdown_timeout=_LAST_WRITES_SECONDS,
        )
        self._forgetting: asyncio.Task[None] | None = None
        self.grpc: GrpcServer | None = None

    async def start(self, listener: socket.socket) -> None:
        await self.shared.start()
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=_BACKLOG, ssl_context=self._tls).start()
        if self.shared.config.listen.grpc_port is not None:
            from epd_proxy.front.grpc_server import GrpcServer

            self.grpc = GrpcServer(self.shared, self._routes.is_ready)
            await self.grpc.start()
        self._forgetting = asyncio.create_task(self._forget_dead_workers())

    async def apply(self, roster: Roster) -> None:
        if self._tls is not None:
            listener_context(roster.config.tls, self._tls)
        await self.shared.configure(roster.effective())
        self._admin.roster = roster

    async def drain(self) -> None:
        """Take no new connections, and give running requests `timeouts.drain` to finish."""
        self.shared.is_draining = True
        for site in self._runner.sites:
            await site.stop()
        give_up_at = time.monotonic() + self.shared.config.timeouts.drain
        if self.grpc is not None:
            await self.grpc.drain(self.shared.config.timeouts.drain)
        # Connections that were accepted a moment ago have yet to show their request.
        await asyncio.sleep(0.05)
        while (self._routes.active or self._has_unsent_bytes()) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.05)
        if self._routes.active:
            log.warning("timeouts.drain has passed; cutting off %d requests", self._routes.active)

    async def close(self) -> None:
        if self._forgetting is not None:
            self._forgetting.cancel()
            await asyncio.wait([self._forgetting])
        if self.grpc is not None:
            await self.grpc.close()
        if self._runner.server is not None:
            await self._runner.cleanup()
        await self.shared.close()

    def _has_unsent_bytes(self) -> bool:
        """A reply's end may still wait for a slow client, under TLS in a buffer that is hidden."""
        server = self._runner.server
        transports = [each.transport for each in server.connections] if server else []
        return any(t.is_closing() or t.get_write_buffer_size() for t in transports if t)

    async def _forget_dead_workers(self) -> None:
        while True:
            await asyncio.sleep(1)
            for removal in instances.long_dead(self._admin.roster, self.shared.fleets):
                with contextlib.suppress(ProxyError):
                    await self._owner.change(removal)
