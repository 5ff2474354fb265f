"""A limit on concurrent work, of which one client can take only a part."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator


class ClientLimiter:
    def __init__(self, total: int, per_client: int) -> None:
        self._all = asyncio.Semaphore(total)
        self._per_client = per_client
        self._own: dict[int, asyncio.Semaphore] = {}
        self._users: Counter[int] = Counter()

    @contextlib.asynccontextmanager
    async def taken_by(self, client: int) -> AsyncIterator[None]:
        self._users[client] += 1
        try:
            async with self._own.setdefault(client, asyncio.Semaphore(self._per_client)), self._all:
                yield
        finally:
            self._users[client] -= 1
            if not self._users[client]:
                del self._users[client], self._own[client]
