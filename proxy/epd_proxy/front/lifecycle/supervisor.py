"""`--processes N`: keeps N serving processes on one port, all with the same membership."""

import asyncio
import contextlib
import logging
import socket
import sys
from functools import partial
from typing import NamedTuple, Self

from epd_proxy.cluster.hub import Pair
from epd_proxy.config import Config
from epd_proxy.errors import ConfigError
from epd_proxy.fleet.membership import Membership
from epd_proxy.front.control import Control
from epd_proxy.front.lifecycle.channel import Channel
from epd_proxy.front.server import bind, url_of

log = logging.getLogger(__name__)

_APPLY_SECONDS = 60
_RESTART_PAUSE_SECONDS = 0.5
_EXIT_SECONDS = 15
# Pings are counted rather than timed, so that a pause of the whole machine kills nobody.
_PING_SECONDS, _MISSED_PINGS = 1, 10


class _Child(NamedTuple):
    process: asyncio.subprocess.Process
    channel: Channel
    relaying: asyncio.Task[None]  # This outlasts the channel, for as long as the process drains.

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()


class Supervisor:
    url: str

    def __init__(self, config: Config) -> None:
        self.control = Control(config, self._publish)
        self._children: set[_Child] = set()
        self._started = asyncio.Semaphore(0)
        self._listeners: list[socket.socket] = []
        self._restarters: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        config = self.control.membership.config
        # Binding once without SO_REUSEPORT shows whether another proxy has this port.
        with bind(config.listen, config.listen.port) as trial:
            port, self.url = trial.getsockname()[1], url_of(trial, config)
        if config.listen.grpc_port is not None:
            bind(config.listen, config.listen.grpc_port).close()
        await self.control.open(self.url)
        # We keep the sockets, so connections that wait for a dead process go to its successor.
        self._listeners = [bind(config.listen, port, shared=True) for _ in range(config.processes)]
        self._restarters = [
            asyncio.create_task(self._keep_running(each)) for each in self._listeners
        ]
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
        for restarter in self._restarters:
            restarter.cancel()  # This closes the channel, which tells the process to drain.
        try:
            await asyncio.wait(self._restarters)
            for listener in self._listeners:
                listener.close()
            seconds = self.control.membership.config.timeouts.drain + _EXIT_SECONDS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds if kind is None else 0):
                    await asyncio.gather(*(child.process.wait() for child in children))
                    await asyncio.gather(*(child.relaying for child in children))
        finally:
            for child in children:
                child.kill()
                child.relaying.cancel()
            await self.control.close()

    async def _publish(self, membership: Membership) -> None:
        """Returns when every process has the membership, so no later request meets the old one."""
        await asyncio.gather(*(self._apply(child, membership) for child in self._children))

    async def _apply(self, child: _Child, membership: Membership) -> bool:
        if not (has_worked := await child.channel.send(membership, _APPLY_SECONDS)):
            child.kill()
        return has_worked

    async def _keep_running(self, listener: socket.socket) -> None:
        while True:
            try:
                child = await self._spawn(listener)
            except OSError as error:
                log.error("cannot start a serving process: %s", error)
            else:
                await self._attend(child)
                child.kill()
                status = await child.process.wait()
                await child.relaying
                log.warning("process %d ended with %d; restarting it", child.process.pid, status)
            await asyncio.sleep(_RESTART_PAUSE_SECONDS)

    async def _spawn(self, listener: socket.socket) -> _Child:
        name = self.control.hub.new_name()
        (private, far_private), (bus, far_bus) = socket.socketpair(), socket.socketpair()
        descriptors = (listener.fileno(), far_private.fileno(), far_bus.fileno())
        with far_private, far_bus:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "epd_proxy.front.lifecycle.child", name),
                *map(str, descriptors),
                pass_fds=descriptors,
                start_new_session=True,  # A terminal's Ctrl-C must reach only the supervisor.
            )
        channel, pair = Channel(await Pair.open(private)), await Pair.open(bus)
        return _Child(process, channel, asyncio.create_task(self._relay(name, pair)))

    async def _relay(self, name: str, pair: Pair) -> None:
        hub = self.control.hub
        hub.members[name], pair.dropped = pair.send, hub.dropped
        self.control.process_began(name)
        try:
            await pair.pass_on(partial(hub.relay, name))
        finally:
            pair.close()
            del hub.members[name]
            self.control.process_ended(name)

    async def _attend(self, child: _Child) -> None:
        self._children.add(child)
        starting = asyncio.create_task(self._start(child))
        try:
            await child.channel.run()
        finally:
            starting.cancel()
            self._children.discard(child)

    async def _start(self, child: _Child) -> None:
        if await self._apply(child, self.control.membership):
            self._started.release()
            await self._watch(child)

    async def _watch(self, child: _Child) -> None:
        """Kills a frozen process, which would otherwise keep its share of connections for ever."""
        missed = 0
        while missed < _MISSED_PINGS:
            await asyncio.sleep(0 if missed else _PING_SECONDS)
            missed = 0 if await child.channel.send(None, _PING_SECONDS) else missed + 1
        log.warning("process %d does not answer; killing it", child.process.pid)
        child.kill()
