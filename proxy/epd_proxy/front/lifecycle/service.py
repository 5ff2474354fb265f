"""`epd-proxy serve`: runs until a signal, and reloads on SIGHUP or when its files change."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from epd_proxy.config import Config
from epd_proxy.config.references import files_in, read_value
from epd_proxy.config.yaml_file import YamlFile
from epd_proxy.errors import ConfigError, NotYetError
from epd_proxy.front.control import Control
from epd_proxy.front.lifecycle.embedded import Proxy
from epd_proxy.front.lifecycle.supervisor import Supervisor

log = logging.getLogger(__name__)

_WATCH_SECONDS, _RETRY_SECONDS = 0.5, 5

_Content = tuple[bytes, dict[str, str]]  # The file's bytes, and the files that it refers to.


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
            # `_control` is private only because `Proxy` is a public class.
            control = service._control if isinstance(service, Proxy) else service.control
            watching = asyncio.create_task(_watch(file, content, hang_up, load, control))
            try:
                await stop.wait()
            finally:
                watching.cancel()
            log.info("draining")


async def _watch(
    file: Path | None,
    loaded: _Content,
    hang_up: asyncio.Event,
    load: Callable[[], Config],
    control: Control,
) -> None:
    """Reloads on a change of content. A ConfigMap swap changes only a link in a parent folder."""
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
                if isinstance(error, NotYetError):
                    await asyncio.sleep(_RETRY_SECONDS)
                    hang_up.set()
            except Exception:  # If this task died, later changes would be ignored in silence.
                log.exception("not reloaded")
                control.reload_failed("an internal error, which the log has")
            else:
                log.info("reloaded")


def _content(file: Path | None) -> _Content:
    try:
        # Reading a pipe, as with `--config <(...)`, would use it up.
        content = file.read_bytes() if file and file.is_file() else b""
    except OSError:
        content = b""
    values = {}
    for path in _referenced(content):
        with contextlib.suppress(ValueError):
            values[path] = read_value(path)
    return content, values


@lru_cache(1)
def _referenced(content: bytes) -> list[str]:
    try:
        return list(files_in(YamlFile("", content).value))
    except ConfigError:
        return []
