"""`epd-proxy serve`: runs until a signal, and reloads on SIGHUP or when its file changes."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from pathlib import Path

from epd_proxy.config import Config
from epd_proxy.errors import ConfigError
from epd_proxy.front.control import Control
from epd_proxy.front.lifecycle.embedded import Proxy
from epd_proxy.front.lifecycle.supervisor import Supervisor

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5


async def run_service(load: Callable[[], Config], file: Path | None) -> None:
    loop, owner = asyncio.get_running_loop(), asyncio.current_task()
    stop, hang_up = asyncio.Event(), asyncio.Event()

    def on_stop() -> None:
        if stop.is_set() and owner is not None:
            owner.cancel()  # A second signal does not wait for the drain.
        stop.set()

    loop.add_signal_handler(signal.SIGTERM, on_stop)
    loop.add_signal_handler(signal.SIGINT, on_stop)
    loop.add_signal_handler(signal.SIGHUP, hang_up.set)
    content = _content(file)
    config = load()
    with contextlib.suppress(asyncio.CancelledError):
        async with Supervisor(config) if config.processes > 1 else Proxy(config) as service:
            log.info("serving at %s", service.url)
            # It is private there only because `Proxy` is public.
            control = service._control if isinstance(service, Proxy) else service.control
            watching = asyncio.create_task(_watch(file, content, hang_up, load, control))
            try:
                await stop.wait()
            finally:
                watching.cancel()
            log.info("draining")


async def _watch(
    file: Path | None,
    loaded: bytes | None,
    hang_up: asyncio.Event,
    load: Callable[[], Config],
    control: Control,
) -> None:
    """Compares content, since a ConfigMap swap changes only a link in a parent folder."""
    seen = loaded
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WATCH_SECONDS):
                await hang_up.wait()
        before, seen = seen, _content(file)
        # The content must be the same twice in a row, since half a file can be valid too.
        if hang_up.is_set() or (seen == before and seen != loaded):
            hang_up.clear()
            loaded = seen
            try:
                await control.reload(load())
            except ConfigError as error:
                log.error("not reloaded, nothing has changed: %s", error)
                control.reload_failed(str(error))
            except Exception:  # If this task died, later changes would be ignored in silence.
                log.exception("not reloaded")
                control.reload_failed("an internal error, which the log has")
            else:
                log.info("reloaded")


def _content(file: Path | None) -> bytes | None:
    try:
        # Reading a pipe, as with `--config <(...)`, would use it up.
        return file.read_bytes() if file and file.is_file() else None
    except OSError:
        return None
