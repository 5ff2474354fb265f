"""The fetch stage: a media URL is downloaded once to become inline media, or checked and kept."""

import asyncio
import re
from collections.abc import Callable, Iterator
from time import monotonic

import filetype
import pybase64

from epd_proxy.config import Config
from epd_proxy.errors import bad_request
from epd_proxy.fleet.downloads import Downloader
from epd_proxy.telemetry.trace import Trace
from epd_proxy.wire.addresses import RefusedUrlError, host_rules
from epd_proxy.wire.media import FRAMES_TYPE, UNKNOWN_TYPE, Media
from epd_proxy.wire.request import Request

_DOWNLOADS_AT_ONCE = 16
_ENCODED_IN_A_THREAD_BYTES = 4 * 2**20


async def fetch_urls(
    request: Request,
    config: Config,
    downloader: Downloader,
    client: int,
    reserve_more: Callable[[int], None],
    trace: Trace,
) -> None:
    """Fetches http(s) URLs. A file: URL is left to the worker, whose own flag confines it."""
    by_url: dict[str, list[Media]] = {}
    for media in request.media:
        if media.url is not None and not media.is_file:
            by_url.setdefault(media.url, []).append(media)
    if not by_url:
        return
    fetch, pending = _Fetch(request, config, downloader, client, reserve_more), iter(by_url.items())
    began_at = monotonic()
    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(len(by_url), _DOWNLOADS_AT_ONCE)):
                tasks.create_task(fetch.work_off(pending))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    finally:
        trace.add_time("fetch", began_at)


class _Fetch:
    def __init__(
        self,
        request: Request,
        config: Config,
        downloader: Downloader,
        client: int,
        reserve_more: Callable[[int], None],
    ) -> None:
        self._request = request
        self._client = client
        self._rules = host_rules(config.media.allowed_hosts)
        self._config = config
        self._downloader = downloader
        self._reserve_more = reserve_more
        self._give_up_at = asyncio.get_running_loop().time() + config.timeouts.download

    async def work_off(self, pending: Iterator[tuple[str, list[Media]]]) -> None:
        for url, uses in pending:
            try:
                async with asyncio.timeout_at(self._give_up_at):
                    if self._config.media.urls == "fetch":
                        await self._download(url, uses)
                    else:
                        await self._downloader.check_for_forwarding(url, self._rules, self._client)
            except RefusedUrlError as error:
                raise bad_request(uses[0].where, str(error)) from None
            except TimeoutError:
                cause = "the download took too long (timeouts.download)"
                raise bad_request(uses[0].where, cause) from None

    async def _download(self, url: str, uses: list[Media]) -> None:
        def charge(count: int) -> None:
            # A download counts for as much as the same media would have taken in the body.
            more = count * 4 // 3 * len(uses)
            self._request.size += more
            if self._request.size > self._config.limits.max_body_bytes:
                cause = "the download makes the request too large (limits.max_body_bytes)"
                raise bad_request(uses[0].where, cause)
            self._reserve_more(more)

        mime, content = await self._downloader.get(url, self._rules, self._client, charge)
        if uses[0].modality == "image":  # vLLM's Rust frontend trusts the type; hosts misstate it.
            mime = getattr(filetype.image_match(bytes(content[:8192])), "mime", mime)
        if mime == FRAMES_TYPE or not re.fullmatch(r"\w{1,32}/[\w.+-]{1,64}", mime, re.ASCII):
            mime = UNKNOWN_TYPE
        if len(content) > _ENCODED_IN_A_THREAD_BYTES:
            data = memoryview(await asyncio.to_thread(pybase64.b64encode, content))
        else:
            data = memoryview(pybase64.b64encode(content))
        for media in uses:
            media.set_data(mime, data)
