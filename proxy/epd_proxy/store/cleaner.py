"""Keeps the folder under its size by deleting the least recently used entries. Calls block."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Container
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import orjson

from epd_proxy.store.entries import delete_if_unused, entries

# A worker tests for a file before it opens it, and dies if it is deleted in between.
MIN_IDLE_SECONDS = 600
PASS_SECONDS = 10
_REPORT_NAME = ".epd-proxy-cleaner"
_BUSY_PART = 0.05  # A large folder is scanned less often, so that scans take this part of the time.


class Report(NamedTuple):
    size: int
    entries: int
    deleted: int = 0
    refused: int = 0  # Entries that this user may not delete.


def clean(
    folder: Path, max_bytes: int | None, stop: threading.Event, spared: Container[str] = ()
) -> Report:
    """Entries in recent use stay, even if the folder is then too large."""
    found = sorted(takewhile(lambda _: not stop.is_set(), entries(folder)))
    size, deleted, refused = sum(entry.size for entry in found), 0, 0
    idle_since = time.time() - MIN_IDLE_SECONDS
    for entry in found if max_bytes is not None else ():
        if size <= (max_bytes or 0) or entry.used_at > idle_since or stop.is_set():
            break
        try:
            if entry.name not in spared and delete_if_unused(folder, entry.name, idle_since):
                size, deleted = size - entry.size, deleted + 1
        except OSError:
            refused += 1
    return Report(size, len(found) - deleted, deleted, refused)


def clean_in_turn(
    folder: Path, max_bytes: int | None, stop: threading.Event, spared: Container[str] = ()
) -> Report | None:
    """Cleans, or returns another process's recent report. None while another is cleaning."""
    with open(
        os.open(folder / _REPORT_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b"
    ) as file:
        with contextlib.suppress(OSError):  # Replicas may run as other users, whatever our umask.
            os.fchmod(file.fileno(), 0o666)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        with contextlib.suppress(ValueError, TypeError):
            at, pause, limit, *figures = orjson.loads(file.read(1024))
            if limit == max_bytes and 0 <= time.time() - at < pause:
                return Report(*map(int, figures))
        began_at = time.time()
        report = clean(folder, max_bytes, stop, spared)
        pause = max((time.time() - began_at) / _BUSY_PART, PASS_SECONDS)
        if not stop.is_set():
            file.seek(0)
            file.truncate()
            file.write(orjson.dumps([began_at, pause, max_bytes, *report]))
        return report
