"""Reads the proxy's request log, for `bench --trace` and `plan`."""

from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic_core import SchemaValidator, ValidationError
from pydantic_core import core_schema as schema

from epd_proxy.errors import ConfigError
from epd_proxy.loadgen.rows import bad_row, lines
from epd_proxy.wire.body import Json
from epd_proxy.wire.media import Modality

_NEWEST_VERSION = 2
_VERSION_1_NOTE = (
    "Lines of format version 1 have no token counts, shared prefixes, media hashes, "
    "picture sizes or times of single calls."
)


def _object(**fields: schema.CoreSchema) -> schema.CoreSchema:
    return schema.typed_dict_schema(
        {name: schema.typed_dict_field(field) for name, field in fields.items()},
        extra_behavior="allow",
    )


def _or_null(value: schema.CoreSchema) -> schema.CoreSchema:
    return schema.with_default_schema(schema.nullable_schema(value), default=None)


def _list(item: schema.CoreSchema) -> schema.CoreSchema:
    return schema.with_default_schema(schema.list_schema(item), default_factory=list)


def _mapping(value: schema.CoreSchema) -> schema.CoreSchema:
    return schema.with_default_schema(schema.dict_schema(_TEXT, value), default_factory=dict)


_TEXT, _FLAG = schema.str_schema(), schema.bool_schema()
_MODALITY = schema.literal_schema(list(get_args(Modality)))
_COUNT = schema.int_schema(ge=0, le=2**40)
_AMOUNT = schema.float_schema(ge=0, le=2**40, allow_inf_nan=False)
# Core schemas give plain dicts, several times as fast as models that are then dumped.
_LINE = SchemaValidator(
    _object(
        format_version=schema.with_default_schema(
            schema.int_schema(ge=1, le=_NEWEST_VERSION), default=1
        ),
        time=_AMOUNT,
        route=_TEXT,
        status=_COUNT,
        ms=_AMOUNT,
        first_token_ms=_or_null(_AMOUNT),
        fleet=_or_null(_TEXT),
        tenant=_or_null(_TEXT),
        model=_or_null(_TEXT),
        stream=_or_null(_FLAG),
        stages_ms=_mapping(_AMOUNT),
        workers=_mapping(_TEXT),
        estimated_tokens=_or_null(_AMOUNT),
        kv_cache_tokens=_or_null(_COUNT),
        tokens=_or_null(_object(prompt=_COUNT, cached=_COUNT, output=_COUNT, estimated=_FLAG)),
        prefix=_list(schema.tuple_schema([_TEXT, _AMOUNT])),
        items=_list(_object(part=_TEXT, outcome=_TEXT, bytes=_COUNT)),
        inputs=_list(
            _object(hash=_TEXT, modality=_MODALITY, bytes=_COUNT, pixels=_COUNT, piece=_COUNT)
        ),
        calls=_list(
            _object(stage=_TEXT, worker=_TEXT, outcome=_TEXT, start_ms=_AMOUNT, ms=_AMOUNT)
        ),
    )
)


def read_log(path: str | Path, notes: list[str]) -> Iterator[Json]:
    """Yields each request's line, in the order in which the requests ended.

    A field that a line's version lacks is null or empty, and `notes` gains a sentence about it.
    """
    is_empty = True
    for number, text in enumerate(lines(path), 1):
        # Standard error has other messages too, and a collector may put a time before each line.
        if not text.startswith('{"') and '"stages_ms"' not in text:
            continue
        try:
            line: Json = _LINE.validate_json(text[max(text.find("{"), 0) :].rstrip())
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] in ("json_invalid", "string_unicode") and not text.endswith("\n"):
                notes.append(f"Line {number}, the last, is cut short and was left out.")
                break
            if first["loc"] == ("format_version",) and first["type"] == "less_than_equal":
                raise ConfigError(
                    f"{path}, line {number}: format version {first['input']} is newer than "
                    f"{_NEWEST_VERSION}, the last that this release reads; upgrade epd-proxy"
                ) from None
            raise bad_row(path, number, error) from None
        if line["format_version"] == 1 and _VERSION_1_NOTE not in notes:
            notes.append(_VERSION_1_NOTE)
        is_empty = False
        yield line
    if is_empty:
        raise ConfigError(f"{path} holds no request: run the proxy with --log-requests")
