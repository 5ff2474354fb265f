"""Most events of a stream differ from the one before only in their text and one number.

Comparing their bytes is far cheaper than parsing them, and a run is then parsed as one event.
"""

import re
from collections.abc import Callable
from typing import Self

_MAX_EVENTS = 64
_TEXT = re.compile(rb'"(?:content|reasoning|text|thinking|delta)": ?"([^"]+)"')
_NUMBER = re.compile(rb'"(?:token_ids": ?\[|sequence_number": ?)([\d, ]*)')
_QUOTE = ord('"')


class TokenRun:
    """Events of the form: head, text, middle, the token's ids or a sequence number, tail."""

    def __init__(self, head: bytes, middle: bytes, tail: bytes, shown: bytes | None) -> None:
        self._head, self._middle, self._tail = head, middle, tail
        self._shown = shown  # Replaces the bytes after the text, if ids are hidden from the client.
        self._texts: list[bytes] = []
        self._ends: list[bytes] = []

    @classmethod
    def like(cls, event: bytes, hide: Callable[[bytes], bytes] | None) -> Self | None:
        """A run of events like this one. None unless it has one text and at most one number."""
        if b"\\" in event or event.find(b"\n\n") != len(event) - 2:
            return None
        texts, numbers = list(_TEXT.finditer(event)), list(_NUMBER.finditer(event))
        if len(texts) != 1 or len(numbers) > 1:
            return None
        start, end = texts[0].span(1)
        before, after = numbers[0].span(1) if numbers else (len(event) - 1,) * 2
        if before < end:
            return None
        return cls(event[:start], event[end:before], event[after:], hide and hide(event[end:]))

    def add(self, event: bytes) -> bytes | None:
        """Adds an event and returns the client's bytes. None if it differs or the run is full."""
        # If the event had another head or an extra field, `text` would contain a quote.
        text, _, end = event.removeprefix(self._head).partition(self._middle)
        is_alike = _QUOTE not in text and end.lstrip(b"0123456789, ") == self._tail
        if not is_alike or len(self._texts) == _MAX_EVENTS:
            return None
        self._texts.append(text)
        self._ends.append(end)
        return self._head + text + self._shown if self._shown else event

    def pop(self) -> bytes:
        """Merges the events added so far into one, and forgets them. Empty if there are none."""
        if not self._texts:
            return b""
        text, ends, self._texts, self._ends = b"".join(self._texts), self._ends, [], []
        kept = ends if self._middle.endswith(b"[") else ends[-1:]
        numbers = filter(None, b"".join(kept).split(self._tail))
        return b"".join((self._head, text, self._middle, b",".join(numbers), self._tail))
