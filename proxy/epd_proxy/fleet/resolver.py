"""Looks up host names, so that a slow name delays only those who asked for it."""

import asyncio
import contextlib
import ipaddress
import socket
import threading
from time import monotonic

_FRESH_SECONDS = 1
_PATIENCE_SECONDS = 1
_MAX_NAMES = 10_000


async def resolve(host: str) -> list[str]:
    """Each look-up has a thread of its own, so the caller must bound how many run.

    The event loop's own look-ups share a few threads, which a few slow names would fill.
    """
    loop = asyncio.get_running_loop()
    found: asyncio.Future[list[str] | Exception] = loop.create_future()

    def settle(result: list[str] | Exception) -> None:
        if not found.done():
            found.set_result(result)

    def look_up() -> None:
        result: list[str] | Exception
        try:
            records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            result = list(dict.fromkeys(str(address[0]) for *_, address in records))
        except (OSError, UnicodeError) as error:
            result = error
        with contextlib.suppress(RuntimeError):  # The loop may have closed meanwhile.
            loop.call_soon_threadsafe(settle, result)

    try:
        # A look-up cannot be cancelled, and must not keep the process from ending.
        threading.Thread(target=look_up, name="resolver", daemon=True).start()
    except RuntimeError:
        raise socket.gaierror(socket.EAI_AGAIN, "no thread could be started") from None
    if isinstance(result := await found, Exception):
        raise result
    return result


def is_unknown_name(error: BaseException) -> bool:
    """Whether the resolver answered that there is no such host, rather than failing itself."""
    unknown = (socket.EAI_NONAME, socket.EAI_NODATA)
    return isinstance(error, UnicodeError) or (
        isinstance(error, socket.gaierror) and error.errno in unknown
    )


class WorkerNames:
    """Workers' addresses. While the resolver is slow or failing, the last known ones are used."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[list[str], float]] = {}
        self._running: dict[str, asyncio.Task[Exception | None]] = {}  # One for each name at most.

    async def addresses(self, host: str, seconds: float) -> list[str]:
        """Raises OSError or UnicodeError if there are none."""
        with contextlib.suppress(ValueError):
            return [str(ipaddress.ip_address(host))]
        known, found_at = self._known.get(host, ([], 0))
        if known and (monotonic() - found_at < _FRESH_SECONDS or host in self._running):
            return known
        if host not in self._running:
            self._running[host] = asyncio.create_task(self._refresh(host))
        task = self._running[host]
        await asyncio.wait([task], timeout=min(seconds, _PATIENCE_SECONDS) if known else seconds)
        if host in self._known:
            return self._known[host][0]
        error = task.result() if task.done() else None
        raise error or socket.gaierror(socket.EAI_AGAIN, "the resolver is slow")

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def _refresh(self, host: str) -> Exception | None:
        try:
            addresses = await resolve(host)
        except (OSError, UnicodeError) as error:
            if is_unknown_name(error):
                self._known.pop(host, None)
            return error
        finally:
            del self._running[host]
        if len(self._known) >= _MAX_NAMES:
            del self._known[next(iter(self._known))]
        self._known[host] = (addresses, monotonic())
        return None
