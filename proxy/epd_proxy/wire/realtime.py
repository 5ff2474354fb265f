"""Filters the events that a client sends to /v1/realtime."""

from collections.abc import Callable
from typing import Any

from epd_proxy.config.schema import Limits
from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Body, dumps

PATH = "/v1/realtime"
MAX_EVENT_BYTES = 2**20

_FIELDS = {
    "session.update": ("model", "language", "prompt"),
    "input_audio_buffer.append": ("audio",),
    "input_audio_buffer.commit": ("final",),
}


def client_event(text: str, limits: Limits, check_model: Callable[[Any], None]) -> str:
    """The event with only the fields that its type takes, none of which can name a URL."""
    body = Body(text.encode(), limits)
    event = body.parse()
    body.restore_unclaimed()
    if (fields := _FIELDS.get(str(event.get("type")))) is None:
        raise bad_request("type", f"expected one of {', '.join(_FIELDS)}")
    if "model" in fields:
        check_model(event.get("model"))
    return dumps({key: event[key] for key in ("type", *fields) if key in event}).decode()
