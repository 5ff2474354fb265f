"""Reads the tokens that workers report, in any API's spelling."""

import contextlib
import json
import re
from typing import Any, NamedTuple

import orjson

from epd_proxy.wire import sse
from epd_proxy.wire.body import Json
from epd_proxy.wire.replies import loads_object

_PARSED_BYTES, _USAGE_BYTES = 2**20, 4096
_MOST_TOKENS = 2**40
# Inside a string these quotation marks would be escaped, so a model's text cannot match.
_COUNTS = re.compile(rb'_tokens":').search
_COUNTS_OR_END = re.compile(rb'_(?:tokens":|reason": ?")').search
_USAGE_KEY = re.compile(rb', ?"usage": ?(?=\{)')
_decode_first = json.JSONDecoder().raw_decode


class Usage(NamedTuple):
    prompt: int = 0
    cached: int = 0  # A part of `prompt`.
    output: int = 0


class Meter:
    """It sees a reply on its way to the client, and takes out what only we asked for."""

    def __init__(self, *, hides_total: bool = False, hides_running: bool = False) -> None:
        self.reported = Usage()
        self.events = 0  # Those that held no counts. As a rule each is one token.
        self._hides_total, self._hides_running = hides_total, hides_running
        self._needs_a_look = _COUNTS_OR_END if hides_total else _COUNTS
        self._outputs: dict[int, int] = {}  # Running counts are for one choice each.
        self._ending = b""  # The event that ended the answer, until we know what follows it.

    def read(self, reply: bytes) -> None:
        """A whole reply, or one event's data."""
        self._note(_parsed(reply))

    def take(self, data: bytes) -> bytes:
        """What the client gets for these events."""
        if not (self._ending or self._needs_a_look(data)):
            # The first bytes are the first token, after events that hold none.
            self.events += data.count(b"\n\n") if self.events else 1
            return data
        if not data.endswith(sse.BOUNDARIES):  # It is a piece of a very large event.
            self.read(data)
            return self.flush() + data
        return b"".join(map(self._look_at, sse.split(data)))

    def flush(self) -> bytes:
        ending, self._ending = self._ending, b""
        return ending

    def _look_at(self, raw: bytes) -> bytes:
        event = _parsed(b"".join(sse.payloads(raw)))
        has_counts, choices = self._note(event), event.get("choices")
        if has_counts and not choices and self._hides_total:
            return _signed(self.flush(), event.get("system_fingerprint"))
        if has_counts and choices and self._hides_running:
            raw = _without_usage(raw)
        self.events += bool(choices and not has_counts)
        before = self.flush()
        match choices:
            case [{"finish_reason": str()}] if self._hides_total:
                self._ending = raw
                return before
        return before + raw

    def _note(self, event: Json) -> bool:
        found = _usage_in(event)
        if found is None:
            return False
        match event:
            case {"choices": [{"index": int(index), "finish_reason": _}]} | {"index": int(index)}:
                self._outputs[index] = found.output
                found = found._replace(output=sum(self._outputs.values()))
        self.reported = Usage(*map(max, self.reported, found))
        return True


def _without_usage(event: bytes) -> bytes:
    """The rest keeps its bytes. In Latin-1 each of them is one character, so places agree."""
    if (key := _USAGE_KEY.search(event)) is None:
        return event
    with contextlib.suppress(ValueError):
        return event[: key.start()] + event[_decode_first(event.decode("latin-1"), key.end())[1] :]
    return event


def _signed(ending: bytes, fingerprint: object) -> bytes:
    """vLLM puts its fingerprint on the last event, which is now the one before the usage."""
    if not (ending.endswith(b"}\n\n") and fingerprint) or b'"system_fingerprint"' in ending:
        return ending
    return b'%b,"system_fingerprint":%b}\n\n' % (ending[:-3], orjson.dumps(fingerprint))


def _parsed(reply: bytes) -> Json:
    """Of a very large reply, such as a batch of embeddings, only the usage is parsed."""
    if len(reply) <= _PARSED_BYTES:
        return loads_object(b'{"batch":%b}' % reply if reply.startswith(b"[") else reply)
    start = reply.rfind(b'"usage":') + len(b'"usage":')
    try:
        text = reply[start : start + _USAGE_BYTES].decode("utf-8", "replace").lstrip()
        return {"usage": _decode_first(text)[0]}
    except (ValueError, RecursionError):
        return {}


def _usage_in(event: Any) -> Usage | None:
    match event:
        case {"batch": list(replies)}:  # SGLang's /generate answers a batch with a list.
            usages = [usage for usage in map(_usage_in, replies) if usage is not None]
            return Usage(*map(sum, zip(*usages, strict=True)))
        case (
            {"usage": {"tokens": dict(counts)} | dict(counts)}
            | {"meta_info": dict(counts)}
            | {"meta": {"billed_units": dict(counts)}}
            | {"response": {"usage": dict(counts)}}
            | {"message": {"usage": dict(counts)}}
            | {"delta": {"usage": {"tokens": dict(counts)}}}
        ):
            return _counted(counts)
    return None


def _counted(counts: Json) -> Usage:
    details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details") or counts
    # Anthropic's input_tokens leaves out the two counts of the cache.
    read, written = (_count(counts, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
    prompt = _count(counts, "prompt_tokens", "input_tokens") + read + written
    output = _count(counts, "completion_tokens", "output_tokens")
    prompt = prompt or max(_count(counts, "total_tokens") - output, 0)
    return Usage(prompt, min(_count(details, "cached_tokens") + read, prompt), output)


def _count(counts: Any, *keys: str) -> int:
    for key in keys if isinstance(counts, dict) else ():
        if type(value := counts.get(key)) in (int, float) and 0 < value < _MOST_TOKENS:
            return int(value)
    return 0
