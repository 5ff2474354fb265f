"""Reads recorded traffic. The format is detected from the content, and has a module here."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from epd_proxy.errors import ConfigError
from epd_proxy.loadgen.rows import lines
from epd_proxy.loadgen.traces import azure, jsonl, proxy_log
from epd_proxy.loadgen.traces.recorded import Recorded


def read_trace(path: Path, limit: int, picture_pixels: int, notes: list[str]) -> list[Recorded]:
    """The file's first requests, in order of arrival. `notes` gains what a replay will lack."""
    requests = list(islice(_requests(path, picture_pixels, notes), limit + 1))
    if not requests:
        raise ConfigError(f"{path} holds no request that can be replayed")
    if requests[limit:]:
        del requests[limit:]
        notes.append(
            f"Only the first {limit:,} requests are used; in bench, --requests sets how many."
        )
    if len(models := {request.model for request in requests} - {None}) > 1:
        notes.append(f"The trace names {len(models)} models, and all its requests go to one.")
    # A turn with no timestamp is sorted right after its session's previous turn.
    latest: dict[str | None, float] = {}

    def arrival(request: Recorded) -> float:
        if request.at is not None:
            latest[request.session] = request.at
        return latest.get(request.session, 0)

    return sorted(requests, key=arrival)


def _requests(path: Path, picture_pixels: int, notes: list[str]) -> Iterator[Recorded]:
    if path.is_fifo():
        raise ConfigError(f"{path} is a pipe, but a trace is read twice; save it as a file")
    for text in lines(path):
        if '"stages_ms"' in text:
            return proxy_log.read(path, notes)
        if text.lstrip().startswith("{"):
            return jsonl.read(path)
        if azure.is_header(text):
            return azure.read(path, picture_pixels)
    raise ConfigError(
        f"{path} is no trace: expected a JSON object on each line, "
        "or a CSV with the columns TIMESTAMP, ContextTokens and GeneratedTokens"
    )
