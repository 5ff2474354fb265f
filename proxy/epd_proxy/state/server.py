"""The Valkey or Redis server of `state.url`. Imported only when that is set."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from epd_proxy.errors import StateError

log = logging.getLogger(__name__)

# The number is the version of what is stored under these keys.
_REPORTS, _ENTRIES, _MARK = (f"epd-proxy:1:{name}" for name in ("reports", "workers", "mark"))
_ANSWER_SECONDS = 1
_REPORTS_KEPT_SECONDS = 60


class StateServer:
    """Use `mark`, `read` and `write` within a `visit`."""

    def __init__(self, url: str, subject: str) -> None:
        # Our callers come again in a moment, so the library's own retries would only delay them.
        # Its own time-outs can swallow a cancellation on Python 3.11, so ours stand in for them.
        untimed: dict[str, Any] = {"socket_timeout": None, "socket_connect_timeout": None}
        self._client = Redis.from_url(url, retry=Retry(NoBackoff(), 0), **untimed)
        self._subject = subject
        self._is_up = True

    async def swap(self, name: str, report: bytes, forget: Collection[str]) -> dict[str, bytes]:
        async with self.visit(), self._client.pipeline() as commands:
            if forget:
                commands.hdel(_REPORTS, *forget)
            commands.hset(_REPORTS, name, report)
            commands.expire(_REPORTS, _REPORTS_KEPT_SECONDS)
            commands.hgetall(_REPORTS)
            *_, reports = await commands.execute()
        return _by_name(reports)

    async def mark(self) -> object:
        """It changes with every write to the entries, and when the server has lost them."""
        return await self._client.get(_MARK)

    async def read(self) -> dict[str, bytes]:
        async with self._client.pipeline() as commands:
            commands.hgetall(_ENTRIES)
            (entries,) = await commands.execute()
        return _by_name(entries)

    async def write(self, entries: Mapping[str, bytes], forget: Collection[str]) -> None:
        async with self._client.pipeline() as commands:
            for key, entry in entries.items():
                commands.hset(_ENTRIES, key, entry)
            if forget:
                commands.hdel(_ENTRIES, *forget)
            commands.set(_MARK, os.urandom(8).hex())
            await commands.execute()

    async def close(self) -> None:
        with contextlib.suppress(RedisError, OSError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._client.aclose()

    @contextlib.asynccontextmanager
    async def visit(self) -> AsyncIterator[None]:
        """Raises StateError if the server is slow or gone, or refuses any part of the visit."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                yield
        except (RedisError, OSError) as error:
            if self._is_up:
                cause = str(error) or "no answer in time"
                log.warning("state.url fails, so %s are as last known: %s", self._subject, cause)
            self._is_up = False
            raise StateError from None
        if not self._is_up:
            log.info("state.url is back, and %s are shared again", self._subject)
        self._is_up = True


def _by_name(fields: Mapping[bytes, bytes]) -> dict[str, bytes]:
    return {name.decode("utf-8", "replace"): value for name, value in fields.items()}
