"""`--processes N`: keeps N serving processes on one port, all with the same membership."""

import asyncio
import contextlib
import logging
import socket
import sys
from typing import Self

from epd_proxy.config import Config
from epd_proxy.errors import ConfigError, ProxyError
from epd_proxy.fleet.membership import Membership
from epd_proxy.front.control import Control, Servers
from epd_proxy.front.lifecycle.channel import Channel
from epd_proxy.front.server import bind, url_of
from epd_proxy.telemetry.metrics import Series
from epd_proxy.telemetry.snapshots import Snapshot, counted_only, merge, within
from epd_proxy.telemetry.status.requests import Query, Summary

log = logging.getLogger(__name__)

_APPLY_SECONDS = 60
_SNAPSHOT_SECONDS = 2
_RESTART_PAUSE_SECONDS = 0.5
_EXIT_SECONDS = 15
# Pings are counted rather than timed, so that a pause of the whole machine kills nobody.
_PING_SECONDS, _MISSED_PINGS = 1, 10


class _Child:
    def __init__(self, process: asyncio.subprocess.Process, channel: Channel) -> None:
        self.process = process
        self.channel = channel
        self.snapshot = Snapshot()  # The last one that it gave.

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()


class Supervisor:
    url: str

    def __init__(self, config: Config) -> None:
        self.control = Control(config, Servers(self._publish, self._snapshot, self._requests))
        # What dead processes had counted is kept, so that no counter falls.
        self._departed: Series = {}
        self._children: set[_Child] = set()
        self._started = asyncio.Semaphore(0)
        self._listeners: list[socket.socket] = []
        self._keepers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        config = self.control.membership.config
        # Binding once without SO_REUSEPORT shows whether another proxy has this port.
        with bind(config.listen, config.listen.port) as trial:
            port, self.url = trial.getsockname()[1], url_of(trial, config)
        if config.listen.grpc_port is not None:
            bind(config.listen, config.listen.grpc_port).close()
        await self.control.open()
        # We keep the sockets, so connections that wait for a dead process go to its successor.
        self._listeners = [bind(config.listen, port, shared=True) for _ in range(config.processes)]
        self._keepers = [asyncio.create_task(self._keep(each)) for each in self._listeners]
        try:
            async with asyncio.timeout(_APPLY_SECONDS):
                for _ in range(config.processes):
                    await self._started.acquire()
        except BaseException as error:
            await self.__aexit__(type(error))
            if isinstance(error, TimeoutError):
                raise ConfigError("the serving processes did not start") from None
            raise
        self.control.follow()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        children = list(self._children)
        for keeper in self._keepers:
            keeper.cancel()  # This closes its channel, which tells the process to drain.
        try:
            await asyncio.wait(self._keepers)
            await self.control.close()
            for listener in self._listeners:
                listener.close()
            seconds = self.control.membership.config.timeouts.drain + _EXIT_SECONDS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds if kind is None else 0):
                    await asyncio.gather(*(child.process.wait() for child in children))
        finally:
            for child in children:
                child.kill()

    async def _publish(self, membership: Membership) -> None:
        """Returns when every process has it, so that no later request can meet the old one."""
        await asyncio.gather(*(self._apply(child, membership) for child in self._children))

    async def _apply(self, child: _Child, membership: Membership) -> bool:
        try:
            await child.channel.ask(_APPLY_SECONDS, "apply", membership)
        except ProxyError:
            child.kill()
            return False
        return True

    async def _snapshot(self, is_watched: bool) -> Snapshot:
        async def refresh(child: _Child) -> None:
            # For a process that is too busy to answer, the last snapshot stands.
            with contextlib.suppress(ProxyError):
                child.snapshot = await child.channel.ask(_SNAPSHOT_SECONDS, "snapshot", is_watched)

        await asyncio.gather(*map(refresh, self._children))
        living = merge([child.snapshot for child in self._children])
        if living.series:
            self._departed = within(self._departed, living.series)
        return merge([Snapshot(self._departed), living])

    async def _requests(self, query: Query) -> list[Summary]:
        asked = (
            child.channel.ask(_SNAPSHOT_SECONDS, "requests", query) for child in self._children
        )
        answers = await asyncio.gather(*asked, return_exceptions=True)
        return query.best(each for found in answers if isinstance(found, list) for each in found)

    async def _keep(self, listener: socket.socket) -> None:
        while True:
            try:
                child = await self._spawn(listener)
            except OSError as error:
                log.error("cannot start a serving process: %s", error)
            else:
                await self._attend(child)
                child.kill()
                status = await child.process.wait()
                log.warning("process %d ended with %d; restarting it", child.process.pid, status)
            await asyncio.sleep(_RESTART_PAUSE_SECONDS)

    async def _spawn(self, listener: socket.socket) -> _Child:
        ours, theirs = socket.socketpair()
        descriptors = (listener.fileno(), theirs.fileno())
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "epd_proxy.front.lifecycle.child", *map(str, descriptors)),
                pass_fds=descriptors,
                start_new_session=True,  # A terminal's Ctrl-C must reach only the supervisor.
            )
        return _Child(process, await Channel.open(ours))

    async def _attend(self, child: _Child) -> None:
        self._children.add(child)
        starting = asyncio.create_task(self._start(child))
        try:
            await child.channel.serve(self.control)
        finally:
            starting.cancel()
            self._children.discard(child)
            self._departed = counted_only(merge([Snapshot(self._departed), child.snapshot]).series)

    async def _start(self, child: _Child) -> None:
        if await self._apply(child, self.control.membership):
            self._started.release()
            await self._watch(child)

    async def _watch(self, child: _Child) -> None:
        """A frozen process would keep its share of the connections for ever."""
        missed = 0
        while missed < _MISSED_PINGS:
            await asyncio.sleep(0 if missed else _PING_SECONDS)
            try:
                await child.channel.ask(_PING_SECONDS, "ping")
                missed = 0
            except ProxyError:
                missed += 1
        log.warning("process %d does not answer; killing it", child.process.pid)
        child.kill()
