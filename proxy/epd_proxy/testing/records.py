"""What a worker remembers of the requests it got."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

MAX_RECORDS = 4096
MAX_RECORDED_BYTES = 64 << 20


@dataclass
class Record:
    path: str
    headers: Mapping[str, str] = field(repr=False)
    raw: bytes = field(repr=False)
    status: int | None = None
    disconnected: bool = False

    @cached_property
    def body(self) -> Any:
        """The parsed body, or None if it is not JSON."""
        try:
            return json.loads(self.raw)
        except ValueError:
            return None


class Records(list[Record]):
    """The latest records, oldest first. The newest is kept however large it is."""

    _bytes = 0

    def add(self, record: Record) -> None:
        self.append(record)
        self._bytes += len(record.raw)
        while len(self) > 1 and (len(self) > MAX_RECORDS or self._bytes > MAX_RECORDED_BYTES):
            self._bytes -= len(self.pop(0).raw)

    def clear(self) -> None:
        super().clear()
        self._bytes = 0
