"""Reads a worker's error so that it can be shown to a client."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_MAX_MESSAGE = 2000
# Validation errors quote their input, media included.
_PAYLOAD = re.compile(r"(?<=;base64,)[\w+/=,.-]+|[A-Za-z0-9+/]{200,}=*")


class WorkerError(NamedTuple):
    message: str
    kind: str | None
    param: str | None


def read_error(reply: dict[str, Any], secrets: Iterable[str | None]) -> WorkerError:
    error = reply.get("error", reply)
    fields = error if isinstance(error, dict) else {"message": error}
    message = fields.get("message") or fields.get("detail")
    message = _PAYLOAD.sub("...", message[: 64 * _MAX_MESSAGE]) if isinstance(message, str) else ""
    for secret in filter(None, secrets):
        message = re.sub(rf"(?<![\w.-]){re.escape(secret)}(?![\w-])", "[hidden]", message)
    if len(message) > _MAX_MESSAGE:
        message = message[:_MAX_MESSAGE] + "..."
    return WorkerError(message, _short_text(fields.get("type")), _short_text(fields.get("param")))


def _short_text(value: object) -> str | None:
    return value[:200] if isinstance(value, str) else None
