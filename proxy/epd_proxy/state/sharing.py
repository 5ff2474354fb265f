"""Keeps a replica's ledger and the state server's in step."""

import asyncio
import contextlib
import time

from epd_proxy.errors import StateError
from epd_proxy.state.ledger import Ledger
from epd_proxy.state.server import StateServer

_SYNC_SECONDS = 0.25


class Sharing:
    def __init__(self, url: str) -> None:
        self.ledger = Ledger()
        self.has_news = asyncio.Event()  # Set it after a change to the ledger.
        self._server = StateServer(url, "registrations and drains")
        self._mark: object = None  # The server's, as of our last merge.
        self._is_merged = False

    async def pause(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SYNC_SECONDS):
                await self.has_news.wait()

    async def sync(self) -> list[str]:
        """Returns the keys of the entries that others have changed. It never fails."""
        server, news = self._server, list[str]()
        is_merged, self._is_merged = self._is_merged and not self.has_news.is_set(), False
        self.has_news.clear()
        with contextlib.suppress(StateError):
            async with server.visit():
                if (mark := await server.mark()) != self._mark or not is_merged:
                    news, lacking, old = self.ledger.merge(await server.read(), time.time())
                    if lacking or old:
                        await server.write(lacking, old)
                self._mark, self._is_merged = mark, True
        return news

    async def close(self) -> None:
        if self.has_news.is_set() or (self.ledger.entries and not self._is_merged):
            await self.sync()
        await self._server.close()
