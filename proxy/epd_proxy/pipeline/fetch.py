"""A URL is not content: it is downloaded once to become inline media, or checked and passed on."""

import asyncio
import re
from collections.abc import Iterator

import pybase64

from epd_proxy.errors import bad_request
from epd_proxy.fleet.downloads import check_for_forwarding
from epd_proxy.pipeline.context import Context
from epd_proxy.wire.addresses import RefusedUrlError, host_rules
from epd_proxy.wire.media import FRAMES_TYPE, UNKNOWN_TYPE, Media

_SIDE_BY_SIDE = 16


async def settle_urls(context: Context) -> None:
    """For file: URLs the worker's own flag decides."""
    by_url: dict[str, list[Media]] = {}
    for media in context.request.media:
        if media.url is not None and not media.is_file:
            by_url.setdefault(media.url, []).append(media)
    if by_url:
        with context.caller.trace.timing("fetch"):
            await _Urls(context).settle(by_url)


class _Urls:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._size = context.request.size

    async def settle(self, by_url: dict[str, list[Media]]) -> None:
        pending = iter(by_url.items())
        give_up_at = asyncio.get_running_loop().time() + self._context.config.timeouts.download
        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in range(min(len(by_url), _SIDE_BY_SIDE)):
                    lanes.create_task(self._lane(pending, give_up_at))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _lane(self, pending: Iterator[tuple[str, list[Media]]], give_up_at: float) -> None:
        rules = self._context.config.media
        for url, uses in pending:
            try:
                async with asyncio.timeout_at(give_up_at):
                    if rules.urls == "fetch":
                        await self._download(url, uses)
                    else:
                        await check_for_forwarding(url, host_rules(rules.allowed_hosts))
            except RefusedUrlError as error:
                raise bad_request(uses[0].where, str(error)) from None
            except TimeoutError:
                cause = "the download took too long (timeouts.download)"
                raise bad_request(uses[0].where, cause) from None

    async def _download(self, url: str, uses: list[Media]) -> None:
        def charge(count: int) -> None:
            # As much as the client's body would have held, had it sent the media inline.
            self._size += count * 4 // 3 * len(uses)
            if self._size > self._context.config.limits.max_body_bytes:
                cause = "the download makes the request too large (limits.max_body_bytes)"
                raise bad_request(uses[0].where, cause)
            self._context.caller.hold_bytes(self._size)

        mime, content = await self._context.shared.downloader.get(url, charge)
        if mime == FRAMES_TYPE or not re.fullmatch(r"\w{1,32}/[\w.+-]{1,64}", mime, re.ASCII):
            mime = UNKNOWN_TYPE
        data = memoryview(pybase64.b64encode(content))
        for media in uses:
            media.set_data(mime, data)
