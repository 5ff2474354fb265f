"""The Valkey or Redis server of `state.url`. Imported only when that is set.

Pub/sub shows every message to every subscriber, whatever its database. So messages are encrypted,
under a random key that the replicas keep in their own database.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from msgspec import DecodeError, msgpack
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import MovedError, OutOfMemoryError, RedisClusterException, RedisError

from epd_proxy.cluster.bus import VERSION
from epd_proxy.cluster.hub import MAX_QUEUED_BYTES, Hub

log = logging.getLogger(__name__)

_KEY = "epd-proxy:1:key"
_KEY_BYTES, _NONCE_BYTES = 32, 12
_VISIT_SECONDS = 0.5
_ANSWER_SECONDS, _SILENT_SECONDS, _PAUSE_SECONDS = 1, 3, 0.25
_FAULTS = (RedisError, RedisClusterException, OSError)
_decode = msgpack.Decoder(tuple[str, list[bytes]]).decode

# It is given a client. Each command must have one key, so that it works on a cluster.
Visit = Callable[[Any], Awaitable[None]]


class StateServer:
    def __init__(self, url: str, hub: Hub, visit: Visit) -> None:
        """`visit` keeps what is stored in step. It is called regularly, and after `hurry`."""
        self.is_up = False  # Whether messages pass and writes work.
        self.is_listening = False
        self._url, self._hub, self._visit = url, hub, visit
        # We connect anew after any failure, so the library's own retries would only delay that.
        # Its own time-outs can swallow a cancellation on Python 3.11, so ours stand in for them.
        self._options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0)}
        self._options |= {"socket_timeout": None, "socket_connect_timeout": None}
        self._key = os.urandom(_KEY_BYTES)
        self._cipher = AESGCMSIV(self._key)
        self._is_sharded = self._has_warned = self._is_closing = False
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._has_frames, self._has_news = asyncio.Event(), asyncio.Event()
        self._was_tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        hub.to_replicas = self._publish

    async def open(self) -> None:
        """Returns once the first visit has worked or failed."""
        self._task = asyncio.create_task(self._stay_connected())
        await self._was_tried.wait()

    def hurry(self) -> None:
        self._has_news.set()

    async def close(self) -> None:
        """What is left to say gets one more try."""
        if self._task is not None:
            self._is_closing = True
            self.hurry()
            await asyncio.wait([self._task], timeout=_ANSWER_SECONDS * self.is_listening)
            while not self._task.done():
                self._task.cancel()
                await asyncio.wait([self._task], timeout=_PAUSE_SECONDS)

    def _publish(self, frame: bytes) -> None:
        if self._unsent_bytes > MAX_QUEUED_BYTES:
            self._hub.dropped["overflow"] += 1
        elif self.is_listening:
            self._unsent.append(frame)
            self._unsent_bytes += len(frame)
            self._has_frames.set()

    async def _stay_connected(self) -> None:
        """New connections look the address up again, and so find the primary after a failover."""
        while not self._is_closing:
            try:
                await self._use_connections()
            except* MovedError:  # A cluster keeps our keys on other nodes than this one.
                self._is_sharded = True
            except* _FAULTS as faults:
                self._fail(faults.exceptions[0])
            self.is_listening, self._unsent, self._unsent_bytes = False, [], 0
            await asyncio.sleep(
                _PAUSE_SECONDS * (self._was_tried.is_set() and not self._is_closing)
            )

    async def _use_connections(self) -> None:
        client = Redis.from_url(self._url, **self._options)
        stored = RedisCluster.from_url(self._url, **self._options) if self._is_sharded else client
        database = client.connection_pool.connection_kwargs.get("db", 0)
        channel, subscription = f"epd-proxy:bus:{database}", client.pubsub()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await subscription.subscribe(channel)
                await subscription.get_message(timeout=None)  # From now on nothing is missed.
            await self._tend(stored)
            self.is_listening = True
            self._was_tried.set()
            async with asyncio.TaskGroup() as tasks:
                listening = tasks.create_task(self._listen(subscription))
                sending = tasks.create_task(self._send(client, channel))
                is_last = False
                while not is_last:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_VISIT_SECONDS):
                            await self._has_news.wait()
                    is_last = self._is_closing
                    self._has_frames.set()  # Even an empty message shows that we still hear.
                    await self._tend(stored)
                await sending
                listening.cancel()
        finally:
            for each in (subscription, stored, client):
                with contextlib.suppress(*_FAULTS):
                    async with asyncio.timeout(_ANSWER_SECONDS):
                        await each.aclose()

    async def _tend(self, stored: Any) -> None:
        self._has_news.clear()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._agree_on_key(stored)
                await self._visit(stored)
        except OutOfMemoryError as error:  # A full server still passes messages on.
            self._fail(error)
            return
        if self._has_warned:
            log.info("state.url is back, and the replicas act as one again")
        self.is_up, self._has_warned = True, False

    async def _agree_on_key(self, stored: Any) -> None:
        """A server that has lost the key gets the same one back."""
        if len(key := await stored.get(_KEY) or b"") != _KEY_BYTES:
            await stored.set(_KEY, self._key, nx=not key)
            key = await stored.get(_KEY) or b""
        if key != self._key and len(key) == _KEY_BYTES:
            self._key, self._cipher = key, AESGCMSIV(key)

    async def _send(self, client: Redis, channel: str) -> None:
        while self._unsent or not self._is_closing:
            await self._has_frames.wait()
            self._has_frames.clear()
            frames, self._unsent, self._unsent_bytes = self._unsent, [], 0
            plain, nonce = msgpack.encode((self._hub.replica, frames)), os.urandom(_NONCE_BYTES)
            sealed = bytes((VERSION,)) + nonce + self._cipher.encrypt(nonce, plain, None)
            async with asyncio.timeout(_SILENT_SECONDS):
                await client.publish(channel, sealed)

    async def _listen(self, subscription: PubSub) -> None:
        async with asyncio.timeout(_SILENT_SECONDS) as silence:
            async for message in subscription.listen():
                if (now := asyncio.get_running_loop().time()) + 2 > (silence.when() or 0):
                    silence.reschedule(now + _SILENT_SECONDS)
                if message["type"] == "message":
                    self._receive(message["data"])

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

    def _fail(self, error: BaseException) -> None:
        if not self._has_warned:
            cause = str(error) or "no answer in time"
            log.warning("state.url fails, so this replica goes by what it last knew: %s", cause)
        self.is_up, self._has_warned = False, True
        self._was_tried.set()
