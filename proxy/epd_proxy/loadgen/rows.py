"""Reads a file of rows line by line, and says what is wrong with a row."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from epd_proxy.errors import ConfigError

_NOT_UTF8 = "not UTF-8 text; unpack it, or save it as UTF-8"


def lines(path: str | Path) -> Iterator[str]:
    """Invalid UTF-8 affects only its own line, since the caller may skip that line anyway."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            first = file.readline()
            if "\0" in first:
                raise ConfigError(f"{path}: {_NOT_UTF8}")
            yield first
            yield from file
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def bad_row(path: str | Path, number: int, error: Exception) -> ConfigError:
    cause = str(error)
    if isinstance(error, ValidationError):
        # The error's own text would quote the whole row.
        detail = error.errors(include_url=False)[0]
        cause = detail["msg"].removeprefix("Value error, ").replace("line 1 column", "column")
        if detail["type"] == "string_unicode":
            cause = _NOT_UTF8
        elif detail["loc"]:
            cause = f"{'.'.join(map(str, detail['loc']))}: {cause}"
    return ConfigError(f"{path}, line {number}: {cause}")
