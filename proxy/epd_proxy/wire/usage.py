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
_RUNNING_USAGE = re.compile(rb',"usage":\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}')
_CACHED_COUNT = re.compile(rb'(?<="cached_tokens":) ?[\d.]+')
# The new text of an event. Events that repeat earlier text have neither of the first two keys.
_NEW_TEXT = re.compile(
    rb'"(?:delta|choices)": ?(?:[{[][^\n]{0,256}?'
    rb'"(?:content|text|thinking|reasoning|reasoning_content|arguments|partial_json)": ?)?'
    rb'"((?:[^"\\\n]|\\.)+)"[^\n]*'
)
# Tokenizers first split text into roughly these words, so each word is at least one token.
_WORD = re.compile(
    rb"[A-Za-z]{1,16}|\d{1,3}|[\x80-\xff]{1,6}|(?:\\u\w{4}){1,2}"
    rb"|(?:\\[nrt]|  )+|(?:\\.|[!-/:-@[-`{-~]){1,3}"
)
SOUND_TOKENS_PER_SECOND = 25  # As in Qwen's audio models. Others have from 12 to 50.


class Usage(NamedTuple):
    prompt: int = 0
    cached: int = 0  # A part of `prompt`.
    output: int = 0


class Meter:
    """Reads usage from a reply on its way to the client, and removes what only we asked for."""

    def __init__(
        self,
        *,
        hides_total: bool = False,
        hides_running: bool = False,
        hides_cached: bool = False,
        is_text: bool = False,
    ) -> None:
        """With `is_text`, a reply that is not JSON is the answer itself, such as subtitles."""
        self.words = 0  # The words that have passed since the worker last reported a count.
        self.counted_words = 0  # The words that the worker's counts already cover.
        self.sound_seconds = 0.0
        self.has_counts = False  # Whether the reply has reported any token counts.
        self._reported = Usage()
        self._hides_total, self._hides_running = hides_total, hides_running
        self._hides_cached, self._is_text = hides_cached, is_text
        self._needs_a_look = _COUNTS_OR_END if hides_total else _COUNTS
        self._outputs: dict[int, int] = {}  # The running count of output tokens, by choice.
        self._ending = b""  # The answer's last event, kept back until we see what follows.
        self._unparsed = b""  # The latest events with running counts, which are parsed on demand.

    @property
    def reported(self) -> Usage:
        unparsed, self._unparsed = self._unparsed, b""
        for payload in sse.payloads(unparsed) if unparsed else ():
            self._note(_parsed(payload))
        return self._reported

    def read(self, reply: bytes) -> bytes:
        """What the client gets for a whole reply."""
        self._note(whole := _parsed(reply))
        if not self.has_counts:
            if not (whole or reply.startswith((b"{", b"["))) and self._is_text:
                whole = {"text": reply[:_PARSED_BYTES].decode(errors="replace")}
            match whole:
                case {"usage": {"seconds": seconds}} | {"duration": seconds}:
                    with contextlib.suppress(TypeError, ValueError, OverflowError):
                        self.sound_seconds = min(max(0, float(seconds)), _MOST_TOKENS)
            if isinstance(text := whole.get("text"), str):
                self.words += words_in(text.encode(errors="replace"))
            else:
                self.words += _new_words(reply[:_PARSED_BYTES])
        return self._without_cached(reply)

    def take(self, data: bytes) -> bytes:
        """What the client gets for these events."""
        if not (self._ending or self._needs_a_look(data)):
            self.words += _new_words(data)
            return data
        # Nearly every event just continues the first choice, and only the latest is parsed.
        count = data.count(b'"choices":[{"index":0,')
        if not self._ending and count == data.count(b'"finish_reason":null') == data.count(b"\n\n"):
            shown, found = _RUNNING_USAGE.subn(b"", data)
            if found == count > 0:
                self._unparsed = data
                return shown if self._hides_running else data
        self._reported = self.reported
        if not data.endswith(sse.BOUNDARIES):  # This is a piece of a very large event.
            self._note(_parsed(data))
            return self.flush() + data
        return self._without_cached(b"".join(map(self._look_at, sse.split(data))))

    def flush(self) -> bytes:
        ending, self._ending = self._ending, b""
        return ending

    def note_prompt(self, tokens: int) -> None:
        """Takes the prompt's token count from a prefill worker."""
        if not self.has_counts:  # Ignore the longer prompt of a resumed stream.
            self._reported = Usage(tokens)

    def _without_cached(self, data: bytes) -> bytes:
        return _CACHED_COUNT.sub(b"0", data) if self._hides_cached else data

    def _look_at(self, raw: bytes) -> bytes:
        event = _parsed(b"".join(sse.payloads(raw)))
        has_counts, choices = self._note(event), event.get("choices")
        if has_counts and choices == [] and self._hides_total:
            return _signed(self.flush(), event.get("system_fingerprint"))
        if has_counts and choices and self._hides_running:
            raw = _without_usage(raw)
        if not has_counts:
            self.words += _new_words(raw)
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
        before = self._reported if self.has_counts or not any(found) else Usage()
        self._reported = Usage(*map(max, before, found))
        self.has_counts |= any(found)
        if found.output:
            self.counted_words, self.words = self.counted_words + self.words, 0
        return True


def words_in(text: bytes) -> int:
    return len(_WORD.findall(text))


def _new_words(events: bytes) -> int:
    """Counts the words in the events' new text. Any text counts as at least one."""
    return sum([words_in(text) or 1 if text[4:] else 1 for text in _NEW_TEXT.findall(events)])


def _without_usage(event: bytes) -> bytes:
    """Cuts out the usage and keeps all other bytes. Latin-1 makes offsets equal indices."""
    if (key := _USAGE_KEY.search(event)) is None:
        return event
    with contextlib.suppress(ValueError):
        return event[: key.start()] + event[_decode_first(event.decode("latin-1"), key.end())[1] :]
    return event


def _signed(ending: bytes, fingerprint: object) -> bytes:
    """Moves vLLM's fingerprint from the usage event that we hide to the event before it."""
    if not (ending.endswith(b"}\n\n") and fingerprint) or b'"system_fingerprint"' in ending:
        return ending
    return b'%b,"system_fingerprint":%b}\n\n' % (ending[:-3], orjson.dumps(fingerprint))


def _parsed(reply: bytes) -> Json:
    """Parses a reply. If it is very large, as embeddings are, only the usage is parsed."""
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
