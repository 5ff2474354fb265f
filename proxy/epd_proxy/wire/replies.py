"""Reads workers' JSON replies, and makes them fit to show to a client."""

import json
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import orjson

from epd_proxy.errors import ProxyError, well_formed
from epd_proxy.wire.body import Buffer, Json, dumps, loads

TRANSFER_KEYS = ("ec_transfer_params", "kv_transfer_params")
FILLED_TRANSFER_KEY = re.compile(rb'_transfer_params"\s*:\s*[^n\s]')
# Given a worker's status and reply, returns a more accurate error if there is one.
Explain = Callable[[int, Json], ProxyError | None]

_USAGE_BYTES = 512
_PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens": ?(\d{1,9})')
_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d{1,9})')
_MAX_MESSAGE = 2000
# Validation errors quote their input, media included.
_PAYLOAD = re.compile(r"(?<=;base64,)[\w+/=,.-]+|[A-Za-z0-9+/]{200,}=*")


def loads_object(data: Buffer) -> Json:
    """Parses a JSON object. Any other data gives an empty dict."""
    try:
        try:
            value = orjson.loads(data)
        except orjson.JSONDecodeError:
            value = json.loads(bytes(data))  # Workers write NaN and Infinity, as Python does.
    except (ValueError, RecursionError):
        return {}
    return value if type(value) is dict else {}


def token_counts(reply: bytes) -> tuple[int, int]:
    """The prompt's and the answer's tokens, or zeros, found without parsing the reply."""
    usage = reply[(at := reply.rfind(b'"usage"')) : at + _USAGE_BYTES]
    prompt, output = _PROMPT_TOKENS.search(usage), _OUTPUT_TOKENS.search(usage)
    return (int(prompt[1]), int(output[1])) if prompt and output else (0, 0)


def scrub_reply(reply: bytes) -> bytes:
    """Null the transfer parameters of a JSON reply, since they hold workers' addresses."""
    if FILLED_TRANSFER_KEY.search(reply) is None:
        return reply
    try:
        tree = loads(reply)  # The reply goes on to the client, so numbers keep their digits.
    except (ValueError, RecursionError):
        return reply
    wrappers = (tree, tree.get("response"), tree.get("message")) if isinstance(tree, dict) else ()
    filled = [
        (fields, key)
        for fields in wrappers
        if isinstance(fields, dict)
        for key in TRANSFER_KEYS
        if fields.get(key) is not None
    ]
    for fields, key in filled:
        fields[key] = None
    return dumps(tree) if filled else reply


class ErrorFields(NamedTuple):
    message: str
    kind: str | None
    param: str | None


def read_error(reply: Json, secrets: Iterable[str | None]) -> ErrorFields:
    """A worker's error, without the media that it quotes and without any of `secrets`."""
    match reply:
        case {"meta_info": {"finish_reason": error}}:  # An error in SGLang's streams.
            pass
        case _:
            error = reply.get("error", reply)
    fields = error if isinstance(error, dict) else {"message": error}
    message = fields.get("message") or fields.get("detail")
    message = _PAYLOAD.sub("...", message[: 64 * _MAX_MESSAGE]) if isinstance(message, str) else ""
    for secret in filter(None, secrets):
        message = re.sub(rf"(?<![\w.-]){re.escape(secret)}(?![\w-])", "[hidden]", message)
    if len(message) > _MAX_MESSAGE:
        message = message[:_MAX_MESSAGE] + "..."
    return ErrorFields(message, _short_text(fields.get("type")), _short_text(fields.get("param")))


def _short_text(value: object) -> str | None:
    return well_formed(value[:200]) if isinstance(value, str) else None


def is_cut_short(reply: bytes, content_type: str) -> bool:
    """Whether a successful reply is empty, or is JSON that stops halfway, without parsing it."""
    if len(reply) <= 64 and reply.strip() in (b"", b"null"):
        return True
    is_json = content_type.startswith("application/json") and reply.startswith((b"{", b"["))
    return is_json and not reply[-64:].rstrip().endswith((b"}", b"]"))
