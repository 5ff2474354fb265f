"""Replaces ${NAME} and ${file:PATH} with values from the environment or from files."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from typing import Any

from epd_proxy.config.yaml_file import decode

_REFERENCE = re.compile(r"\$(\$?)\{(?:(\w+)\}|file:([^{}\x00]+)\})?")
_MAX_BYTES = 64 * 1024


def substituted(text: str) -> str:
    """Raises ValueError, whose text never quotes a value."""

    def read(match: re.Match[str]) -> str:
        escaped, name, path = match.groups()
        if escaped:
            return match[0][1:]
        if path is not None:
            return read_value(path.strip())
        if name is None:  # Otherwise the text `${KEY:-}` would itself become the key.
            raise ValueError("expected ${NAME} or ${file:PATH}, with no default")
        if name not in os.environ:
            raise ValueError(f"set {name} in the environment")
        return os.environ[name]

    return _REFERENCE.sub(read, text)


def read_value(path: str) -> str:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Reading a pipe would block the proxy.
            raise ValueError(f"{path} is not a file")
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{path} has more than {_MAX_BYTES} bytes")
    if not (text := decode(content).strip()):
        raise ValueError(f"{path} is empty")
    return text


def files_in(value: Any) -> Iterator[str]:
    """The paths that a configuration's values refer to."""
    if isinstance(value, str):
        matches = _REFERENCE.findall(value)
        yield from (path.strip() for escaped, _, path in matches if path and not escaped)
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from files_in(item)
