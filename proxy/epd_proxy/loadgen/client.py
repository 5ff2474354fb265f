"""A chat client that times a request and reports how it ended instead of raising."""

import re
import time
from dataclasses import dataclass, field
from operator import call
from typing import Any

import aiohttp
import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from epd_proxy.errors import ConfigError
from epd_proxy.wire.body import Json
from epd_proxy.wire.sse import Framer, payloads

_STAGE = re.compile(r"(?:^|,)\s*([\w.-]+)\s*;(?:[^,]*;)?\s*dur=(\d+(?:\.\d+)?)")
_LOOKUP_TIMEOUT = aiohttp.ClientTimeout(total=10)


@dataclass
class Reply:
    """Times are seconds since the request's start."""

    text: str = ""
    #: "done", "error event", "status N", "timed out", "cut off" or "bad reply".
    end: str = "cut off"
    detail: str = ""
    token_times: list[float] = field(default_factory=list)
    latency: float = 0
    began_at: float = 0  # On the monotonic clock.
    reported_tokens: int | None = None
    prompt_tokens: int | None = None
    stages_ms: dict[str, float] = field(default_factory=dict)

    @property
    def ttft(self) -> float | None:
        return self.token_times[0] if self.token_times else None

    @property
    def tokens(self) -> int:
        """Prefers the server's own count, because one event may hold several tokens."""
        return self.reported_tokens or len(self.token_times)


class _Schema(BaseModel):
    model_config = ConfigDict(strict=True)


class _Delta(_Schema):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(_Schema):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(_Schema):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Event(_Schema):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


def _read_event(data: bytes) -> _Event:
    try:
        return _Event.model_validate(orjson.loads(data))
    except ValidationError as error:
        detail = error.errors()[0]  # The error's own text has several lines and quotes the event.
        where = ".".join(map(str, ("event", *detail["loc"])))
        raise ValueError(f"{where}: {detail['msg'].partition(' or instance of')[0]}") from None


def client(
    idle_timeout: float | None = 120, *, total: float | None = None, api_key: str | None = None
) -> aiohttp.ClientSession:
    # The client closes idle connections well before a server would, so that it never sends a
    # request on a connection that the server is closing.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(
            total=total, sock_connect=idle_timeout, sock_read=idle_timeout
        ),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


async def find_model(session: aiohttp.ClientSession, url: str, wanted: str | None) -> str:
    """Calls /v1/models even if the name is known, to catch a wrong URL or key before the run."""
    try:
        async with session.get(
            f"{url}/v1/models", timeout=_LOOKUP_TIMEOUT, allow_redirects=False
        ) as response:
            status, listing = response.status, await response.read()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        cause = " ".join(str(error).split()) or "no answer in time"
        raise ConfigError(f"cannot reach {url}: {cause}") from None
    if status == 401:
        raise ConfigError(f"{url} answered 401: set --api-key or OPENAI_API_KEY to a valid key")
    try:
        return wanted or str(orjson.loads(listing)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        cause = f"{url}/v1/models (status {status}) names no model"
        raise ConfigError(f"{cause}: check the URL, or pass --model") from None


def serialise(body: Json) -> bytes:
    """Long values may be left as functions, which are called here."""
    return orjson.dumps(body, default=call)


async def ask(
    session: aiohttp.ClientSession, url: str, body: Json, reply: Reply | None = None
) -> Reply:
    """Sends one request. Pass in `reply` to keep what has arrived if the call is cancelled."""
    data, stream = serialise(body), bool(body.get("stream"))
    return await send(session, url, data, time.monotonic(), stream=stream, reply=reply)


async def send(
    session: aiohttp.ClientSession,
    url: str,
    data: bytes,
    start: float,
    *,
    stream: bool = True,
    reply: Reply | None = None,
) -> Reply:
    """Sends a serialised body, and times it from `start` on the monotonic clock."""
    reply = reply or Reply()
    reply.began_at = start
    payload = aiohttp.BytesPayload(data, content_type="application/json")
    try:
        async with session.post(
            f"{url}/v1/chat/completions", data=payload, allow_redirects=False
        ) as response:
            timing = ",".join(response.headers.getall("Server-Timing", ()))
            reply.stages_ms = {name: float(ms) for name, ms in _STAGE.findall(timing)}
            if response.status != 200:
                reply.detail = await response.text(errors="replace")
                reply.end = f"status {response.status}"
            elif not stream:
                reply.text = (await response.json())["choices"][0]["message"]["content"]
                reply.end = "done"
            elif response.content_type == "text/event-stream":
                await _read_stream(response, reply, start)
            else:
                reply.end, reply.detail = "bad reply", f"{response.content_type}, not a stream"
    except TimeoutError:
        reply.end = "timed out"
    except aiohttp.ClientError as error:
        # repr() of some errors shows the request's headers, which would reveal the API key.
        reply.end, reply.detail = "cut off", f"{type(error).__name__}: {error}"
    except (ValueError, LookupError, TypeError) as error:
        reply.end, reply.detail = "bad reply", str(error)
    reply.latency = time.monotonic() - start
    return reply


async def _read_stream(response: aiohttp.ClientResponse, reply: Reply, start: float) -> None:
    framer = Framer()
    async for chunk in response.content.iter_any():
        elapsed = time.monotonic() - start
        for data in payloads(framer.feed(chunk)):
            _record_event(data.strip(), reply, elapsed)
    if payloads(framer.flush()) == [b"[DONE]"]:  # Some servers leave out the last blank line.
        _record_event(b"[DONE]", reply, 0)


def _record_event(data: bytes, reply: Reply, elapsed: float) -> None:
    if not data:
        return
    if data == b"[DONE]":
        if reply.end != "error event":
            if not reply.token_times:
                raise ValueError("a stream with no answer")
            reply.end = "done"
        return
    event = _read_event(data)
    choices = event.choices or []
    aborted = any(choice.finish_reason in ("error", "abort") for choice in choices)
    if event.error is not None or event.object == "error" or aborted:
        reply.end, reply.detail = "error event", data.decode()
        return
    if event.usage:
        reply.reported_tokens = event.usage.completion_tokens
        reply.prompt_tokens = event.usage.prompt_tokens
    for choice in choices:
        delta = choice.delta or _Delta()
        reply.text += delta.content or ""
        # A chunk with only a role or a finish reason is not a token. The exception is an empty
        # answer, whose finish reason is timed as its first token.
        is_empty_answer = choice.finish_reason and not reply.token_times
        if any(vars(delta).values()) or is_empty_answer:
            reply.token_times.append(elapsed)
