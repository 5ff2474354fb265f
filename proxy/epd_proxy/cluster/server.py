"""The Valkey or Redis server of `state.url`. Imported only when that is set.

Pub/sub shows every message to every subscriber, whatever its database. So messages are encrypted,
under a random key that the replicas keep in their own database.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from msgspec import DecodeError, msgpack
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import (
    MovedError,
    OutOfMemoryError,
    RedisClusterException,
    RedisError,
)

from epd_proxy.cluster.bus import VERSION
from epd_proxy.cluster.hub import MAX_QUEUED_BYTES, Hub

log = logging.getLogger(__name__)

_KEY = "epd-proxy:1:key"
_KEY_BYTES, _NONCE_BYTES = 32, 12
_RENEW_SECONDS, _PAUSE_SECONDS = 0.5, 0.25  # Between syncs, and before reconnecting.
_SYNC_SECONDS, _SILENT_SECONDS, _CLOSING_SECONDS = 4, 3, 1
_FAULTS = (RedisError, RedisClusterException, OSError)
_decode = msgpack.Decoder(tuple[str, list[bytes]]).decode

# A sync is given a Redis client. Each command must have one key, so that it works on a cluster.
Sync = Callable[[Any], Awaitable[None]]
Part = Literal["storing", "messages"]


class StateServer:
    """Stored state and messages have connections of their own, since either may fail alone."""

    def __init__(self, url: str, hub: Hub, sync: Sync) -> None:
        """`sync` updates the stored state. It is called regularly, and after `hurry`."""
        self.is_listening = False
        self._url, self._hub, self._sync = url, hub, sync
        # We reconnect after any failure, so the library's retries would only delay that. Its
        # time-outs can swallow a cancellation on Python 3.11, so we use our own.
        self._options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0)}
        self._options |= {"socket_timeout": None, "socket_connect_timeout": None}
        self._key = os.urandom(_KEY_BYTES)
        self._cipher = AESGCMSIV(self._key)
        self._is_sharded = self._has_moved = self._is_closing = False
        self._failing: set[Part] = set()
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._has_frames, self._has_news = asyncio.Event(), asyncio.Event()
        self._has_key = asyncio.Event()
        self._was_tried = {"storing": asyncio.Event(), "messages": asyncio.Event()}
        self._tasks: list[asyncio.Task[None]] = []
        hub.to_replicas = self._publish

    @property
    def is_up(self) -> bool:
        return self.is_listening and not self._failing

    async def open(self) -> None:
        """Returns once the server has answered or failed."""
        self._tasks = [
            asyncio.create_task(self._stay_connected("storing", self._store)),
            asyncio.create_task(self._stay_connected("messages", self._pass_messages)),
        ]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SILENT_SECONDS):
                await self._was_tried["storing"].wait()
                if self._has_key.is_set():
                    await self._was_tried["messages"].wait()

    def hurry(self) -> None:
        self._has_news.set()

    async def close(self) -> None:
        """Gives unsent messages and state one more try, and disconnects."""
        self._is_closing = True
        for event in (self._has_news, self._has_frames, self._has_key):
            event.set()
        seconds: float = _CLOSING_SECONDS
        while self._tasks:
            _, pending = await asyncio.wait(self._tasks, timeout=seconds)
            self._tasks, seconds = list(pending), _PAUSE_SECONDS
            for task in pending:
                task.cancel()

    def _publish(self, frame: bytes) -> None:
        if self._unsent_bytes > MAX_QUEUED_BYTES:
            self._hub.dropped["overflow"] += 1
        elif self.is_listening:
            self._unsent.append(frame)
            self._unsent_bytes += len(frame)
            self._has_frames.set()

    async def _stay_connected(self, part: Part, use: Callable[[], Awaitable[None]]) -> None:
        """New connections look the address up again, and so find the primary after a failover."""
        while not self._is_closing:
            try:
                await use()
            except* MovedError:  # A cluster keeps our keys on other nodes than this one.
                self._is_sharded = True
            except* _FAULTS as faults:
                self._fail(part, faults.exceptions[0])
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _store(self) -> None:
        kind = RedisCluster if self._is_sharded else Redis
        async with _closing(kind.from_url(self._url, **self._options)) as stored:
            while True:
                self._has_news.clear()
                is_last = self._is_closing
                try:
                    async with asyncio.timeout(_SYNC_SECONDS):
                        await self._tend(stored)
                    self._recover("storing")
                except OutOfMemoryError as error:  # A new connection would be no better.
                    self._fail("storing", error)
                if is_last:
                    return
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RENEW_SECONDS):
                        await self._has_news.wait()

    async def _tend(self, stored: Any) -> None:
        """Syncs the key and the state. Reads come first, since a read-only server has our data."""
        has_key = self._take_key(key := await stored.get(_KEY))
        await self._sync(stored)
        if not has_key:  # A server that has lost the key gets the same one back.
            await stored.set(_KEY, self._key, nx=key is None)
            self._take_key(await stored.get(_KEY))

    def _take_key(self, key: bytes | None) -> bool:
        if key is None or len(key) != _KEY_BYTES:
            return False
        if key != self._key:
            self._key, self._cipher = key, AESGCMSIV(key)
        self._has_key.set()
        return True

    async def _pass_messages(self) -> None:
        await self._has_key.wait()
        if self._is_closing:
            return
        self._has_moved = False
        async with (
            _closing(Redis.from_url(self._url, **self._options)) as client,
            _closing(client.pubsub()) as subscription,
        ):
            channel = f"epd-proxy:bus:{client.connection_pool.connection_kwargs.get('db', 0)}"
            try:
                async with asyncio.timeout(_SILENT_SECONDS):
                    await subscription.subscribe(channel)
                    await subscription.get_message(timeout=None)  # From now on nothing is missed.
                    await client.publish(channel, self._sealed([]))
                self.is_listening = True
                self._recover("messages")
                async with asyncio.TaskGroup() as tasks:
                    listening = tasks.create_task(self._listen(subscription))
                    await self._send(client, channel)
                    listening.cancel()
            finally:
                self.is_listening, self._unsent, self._unsent_bytes = False, [], 0

    async def _send(self, client: Redis, channel: str) -> None:
        while self._unsent or not (self._is_closing or self._has_moved):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2 * _RENEW_SECONDS):
                    await self._has_frames.wait()
            self._has_frames.clear()
            frames, self._unsent, self._unsent_bytes = self._unsent, [], 0
            async with asyncio.timeout(_SILENT_SECONDS):
                await client.publish(channel, self._sealed(frames))

    async def _listen(self, subscription: PubSub) -> None:
        """Receives messages. Our own come back once a second, so silence means a failure."""
        clock, renewed_at = asyncio.get_running_loop().time, 0.0
        async with asyncio.timeout(None) as silence:
            async for message in subscription.listen():
                if clock() - renewed_at > _RENEW_SECONDS:
                    silence.reschedule((renewed_at := clock()) + _SILENT_SECONDS)
                if message["type"] == "message":
                    self._receive(message["data"])

    def _sealed(self, frames: list[bytes]) -> bytes:
        plain, nonce = msgpack.encode((self._hub.replica, frames)), os.urandom(_NONCE_BYTES)
        return bytes((VERSION,)) + nonce + self._cipher.encrypt(nonce, plain, None)

    def _receive(self, sealed: bytes) -> None:
        if sealed[:1] > bytes((VERSION,)):
            self._hub.dropped["version"] += 1
            return
        nonce, rest = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
        try:
            replica, frames = _decode(self._cipher.decrypt(nonce, rest, None))
        except (InvalidTag, DecodeError, ValueError):
            self._hub.dropped["malformed"] += 1
            return
        for frame in frames:
            self._hub.from_replica(replica, frame)

    def _fail(self, part: Part, error: BaseException) -> None:
        if not self._failing:
            cause = str(error) or "no answer in time"
            log.warning("state.url fails, so this replica goes by what it last knew: %s", cause)
        self._failing.add(part)
        self._was_tried[part].set()

    def _recover(self, part: Part) -> None:
        if self._failing == {part}:
            log.info("state.url is back, and the replicas act as one again")
        if part == "storing" and part in self._failing:
            self._has_moved = True  # Messages may still be going through a former primary.
        self._failing.discard(part)
        self._was_tried[part].set()


@contextlib.asynccontextmanager
async def _closing(client: Any) -> AsyncIterator[Any]:
    try:
        yield client
    finally:
        with contextlib.suppress(*_FAULTS):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await client.aclose()
