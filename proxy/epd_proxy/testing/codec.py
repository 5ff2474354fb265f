"""Reads, validates and writes JSON.

vLLM uses Python's `json` module, which takes some values that orjson does not. orjson handles the
usual case here because it is faster, and `json` handles the rest.
"""

import json
import re
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import orjson
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from .errors import SchemaError, WorkerError

T = TypeVar("T")
# In an error's location, pydantic also names the member of a union that it tried, such as `str`,
# `list[int]` or `_Block`. This matches only the names of fields.
_FIELD_NAME = re.compile(r"(?!str$)[a-z][a-z0-9_]*")
_adapter = cache(TypeAdapter)


def parse_json(raw: bytes) -> Any:
    try:
        # orjson refuses NaN, a byte order mark and lone surrogates, all of which vLLM accepts.
        with suppress(orjson.JSONDecodeError):
            if not _may_be_rounded(value := orjson.loads(raw)):
                return value
        return json.loads(raw)
    except (ValueError, RecursionError):
        raise WorkerError("The body is not JSON.") from None


def _may_be_rounded(value: object) -> bool:
    """Whether orjson may have lost digits: it reads an integer beyond 64 bits as a float."""
    pending = [value]
    for item in pending:
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
        elif isinstance(item, float) and abs(item) >= 2**63:
            return True
    return False


def dump_json(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # A reply may echo a lone surrogate or a very large integer.
        return json.dumps(value, separators=(",", ":")).encode()


def validated(body: object, schema: type[T]) -> T:
    """Converts `body` to `schema` in pydantic's lax mode, as vLLM does, so "4" passes as 4."""
    try:
        result: T = _adapter(schema).validate_python(body)  # type: ignore[arg-type]
    except ValidationError as error:
        # Each member of a union reports an error. The member that got furthest has the real cause.
        detail = max(error.errors(), key=lambda e: (len(_path(e)), not e["type"].endswith("_type")))
        cause = re.sub(r" or an instance of \w+", "", detail["msg"])
        raise SchemaError(f"Invalid value at ${''.join(_path(detail))}: {cause}") from None
    return result


def _path(detail: ErrorDetails) -> list[str]:
    location = detail["loc"]
    if location[:1] == ("media_io_kwargs",):
        location = location[:1]  # The client chose the keys inside, so they are not quoted.
    return [
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in location
        if isinstance(step, int) or _FIELD_NAME.fullmatch(step)
    ]
