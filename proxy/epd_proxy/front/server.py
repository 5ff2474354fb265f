"""One process's server: its listener, its routes and their shared state."""

import asyncio
import contextlib
import functools
import logging
import socket
import time
from typing import TYPE_CHECKING

from aiohttp import web

from epd_proxy.cluster.bus import Bus
from epd_proxy.cluster.member import Member
from epd_proxy.cluster.overview import OWN_REQUESTS, SNAPSHOT
from epd_proxy.config.schema import MAX_HEADER_BYTES, Config, Listen, Tls
from epd_proxy.config.tls import listener_context
from epd_proxy.errors import ConfigError, ProxyError
from epd_proxy.fleet.membership import Change, Membership
from epd_proxy.front import drains, instances
from epd_proxy.front.admin import Admin
from epd_proxy.front.connections import Connections
from epd_proxy.front.reply_writer import Connection
from epd_proxy.front.routes import Routes
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.telemetry.snapshots import Snapshot

if TYPE_CHECKING:
    from epd_proxy.front.grpc_server import GrpcServer

log = logging.getLogger(__name__)
# aiohttp would log a malformed request's own bytes, which may be a key or a prompt.
_silent = logging.Logger("silent", logging.CRITICAL)

_BACKLOG = 4096
_LAST_WRITES_SECONDS = 1
# aiohttp stops reading a body once it has buffered twice this much, until it is admitted.
_READ_BUFFER_BYTES = 64 * 1024
_HANDSHAKE_SECONDS = 10
_FORGET_SECONDS = 0.5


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
    def __init__(self, membership: Membership, bus: Bus, processes: int) -> None:
        self.runtime = Runtime(membership.effective())
        self.runtime.calls.telemetry.shape_key = membership.shape_key
        has_peers = processes > 1 or membership.config.state is not None
        self._bus, self._member = bus, Member(bus, self.runtime, processes) if has_peers else None
        self._admin = Admin(
            self.runtime, membership, bus, self._member.reports if self._member else None
        )
        bus.on(SNAPSHOT, self._snapshot)
        bus.on(OWN_REQUESTS, lambda _, query: self.runtime.observer.requests(query))
        self._connections = Connections()
        self._listener: asyncio.Server | None = None
        self._routes = Routes(self.runtime, self._admin, self._connections)
        self._tls = listener_context(membership.config.tls)
        self._runner = web.ServerRunner(
            # A hang-up cancels whichever stage is running.
            web.Server(self._routes.dispatch, handler_cancellation=True),
            shutdown_timeout=_LAST_WRITES_SECONDS,
        )
        self._forgetting: asyncio.Task[None] | None = None
        self.grpc: GrpcServer | None = None

    async def start(self, listener: socket.socket) -> None:
        if self._member is not None:
            await self._member.find_workers()
        await self.runtime.start(self._admin.membership.drained)
        if self._member is not None:
            await self._member.join()
        # Requests would pile up behind the first probes, so the proxy is not ready before them.
        await self.runtime.surveyor.settle()
        await self._runner.setup()
        assert self._runner.server is not None
        connection = functools.partial(
            Connection,
            self._runner.server,
            loop=asyncio.get_running_loop(),
            access_log=_silent,
            auto_decompress=False,  # aiohttp would refuse an unknown encoding in plain text.
            max_field_size=MAX_HEADER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            read_bufsize=_READ_BUFFER_BYTES,
            logger=_silent,
            keepalive_timeout=self.runtime.config.listen.keep_alive,
        )
        self._listener = await asyncio.get_running_loop().create_server(
            self._connections.watched(connection),
            sock=listener,
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if self._tls else None,
        )
        if self.runtime.config.listen.grpc_port is not None:
            from epd_proxy.front.grpc_server import GrpcServer

            self.grpc = GrpcServer(self.runtime, self._routes.is_ready)
            await self.grpc.start()
        self._forgetting = asyncio.create_task(self._forget_dead_workers())

    async def apply(self, membership: Membership) -> None:
        if membership.reloads != self._admin.membership.reloads:
            self._renew_certificates(membership.config.tls)
        await self.runtime.configure(membership.effective(), membership.drained)
        self._admin.membership = membership
        if self._member is not None:
            self._member.follow()

    async def drain(self) -> None:
        """Take no new connections, and give running requests `timeouts.drain` to finish."""
        self.runtime.is_draining = True
        if self._listener is not None:
            self._listener.close()
        seconds = self.runtime.config.timeouts.drain
        async with asyncio.TaskGroup() as tasks:
            if self.grpc is not None:
                tasks.create_task(self.grpc.drain(seconds + _LAST_WRITES_SECONDS))
            await self._until_idle(seconds)
            late, sessions = list(self.runtime.driver.running), self._routes.sessions
            if count := len(late) + len(sessions):
                log.warning("timeouts.drain has passed; cutting off %d requests", count)
                for session in sessions:
                    session.end()
                for exchange in late:
                    error = ProxyError(503, "The proxy is shutting down", retry_after="1")
                    self.runtime.driver.interrupt(exchange, error)
                await self._until_idle(_LAST_WRITES_SECONDS)

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        if self._forgetting is not None:
            self._forgetting.cancel()
            await asyncio.wait([self._forgetting])
        if self.grpc is not None:
            await self.grpc.close()
        if self._runner.server is not None:
            await self._runner.cleanup()
        await self.runtime.close()
        if self._member is not None:
            await self._member.close()
        await self._bus.close()

    def _snapshot(self, _: str, is_watched: bool) -> Snapshot:
        snapshot = self.runtime.snapshot(is_watched)
        for cause, count in self._bus.dropped.items():
            snapshot.series["epd_bus_dropped_total", (cause,)] = count
        return snapshot

    def _renew_certificates(self, tls: Tls) -> None:
        """Loads the certificates again. They were valid, but may have been replaced since."""
        try:
            if self._tls is not None:
                listener_context(tls, self._tls)
            self.runtime.trust(tls)
        except ConfigError as error:
            log.error("the certificates in use stay: %s", error)

    async def _until_idle(self, seconds: float) -> None:
        give_up_at, is_busy = time.monotonic() + seconds, True
        while is_busy:
            # Connections that were accepted a moment ago have yet to show their request.
            await asyncio.sleep(0.05)
            is_running = self._routes.active or self.runtime.driver.running
            is_busy = time.monotonic() < give_up_at and bool(
                is_running or self._connections.has_unsent_bytes()
            )

    async def _forget_dead_workers(self) -> None:
        expiry, fleets = drains.DrainExpiry(), self.runtime.fleets
        while True:
            await asyncio.sleep(_FORGET_SECONDS)
            membership = self._admin.membership
            changes: list[Change] = [*instances.long_dead(membership, fleets)]
            for change in changes + expiry.due(membership.drained, fleets, time.monotonic()):
                with contextlib.suppress(ProxyError):
                    await self._admin.change(change)
