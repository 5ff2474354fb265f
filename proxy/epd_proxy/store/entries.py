"""Marks entries as used, and deletes unused ones. Every function here blocks.

An entry is `<identifier>/encoder_cache.safetensors`, and its last use is that file's time. Marking
and deleting both lock the file, so an entry that was marked a moment ago is never deleted.
"""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

FILE_NAME = "encoder_cache.safetensors"
# An entry that shows which weights made the others is never deleted. Such an entry has this text in
# its name, or a file of this name beside it.
KEPT_NAME = "epd-probe-kept"
# With relatime, Linux records a read only if the last is a day old, or predates the last write.
_UNNOTED_READS_SECONDS = 24 * 3600


class Entry(NamedTuple):
    used_at: float
    size: int
    name: str


def mark_used(folder: Path, identifier: str) -> bool:
    """Touches the entry, and returns whether it exists. Raises OSError on any other failure."""
    if "/" in identifier or "\0" in identifier:
        raise OSError("an identifier is not a file's name")
    try:
        with _locked(folder / identifier / FILE_NAME, fcntl.LOCK_SH) as file:
            os.utime(file)
            return os.fstat(file).st_nlink > 0
    except (FileNotFoundError, BlockingIOError):
        return False


def mark_kept(folder: Path, identifier: str) -> None:
    """Protects an entry whose name the workers have hashed from deletion. Raises OSError."""
    if KEPT_NAME not in identifier and mark_used(folder, identifier):
        (folder / identifier / KEPT_NAME).touch()


def entries(folder: Path) -> Iterator[Entry]:
    """Yields the folder's entries, and skips links and all other files."""
    with os.scandir(folder) as listing:
        for each in listing:
            with contextlib.suppress(OSError):
                path = f"{each.path}/{FILE_NAME}"
                if each.is_dir(follow_symlinks=False) and stat.S_ISREG(
                    (info := os.lstat(path)).st_mode
                ):
                    used_at = _used_at(info)
                    if used_at > info.st_mtime and used_at > time.time() - 1:
                        # Touch the file, so that Linux records the next read too. Writing a past
                        # time instead could undo a mark that was made a moment ago.
                        with contextlib.suppress(OSError):
                            os.utime(path)
                    yield Entry(used_at, info.st_size, each.name)


def delete_if_unused(folder: Path, name: str, since: float) -> bool:
    """Raises OSError if the entry may not be deleted."""
    home = folder / name
    if KEPT_NAME in name or (home / KEPT_NAME).exists():
        return False
    try:
        with _locked(home / FILE_NAME, fcntl.LOCK_EX) as file:
            if _used_at(os.fstat(file)) > since:
                return False
            if os.listdir(home) != [FILE_NAME]:
                (home / FILE_NAME).unlink()
                return True
            # Rename first, or an encoder could write into the empty folder as it is removed.
            home = home.rename(folder / f".deleted-{os.urandom(8).hex()}")
            (home / FILE_NAME).unlink()
    except (FileNotFoundError, BlockingIOError):
        return False
    with contextlib.suppress(OSError):
        home.rmdir()
    return True


def _used_at(info: os.stat_result) -> float:
    """The last use. Workers' own reads count too, for proxies that cannot mark entries."""
    if info.st_atime <= info.st_mtime:
        return info.st_mtime
    return max(min(info.st_atime + _UNNOTED_READS_SECONDS, time.time()), info.st_mtime)


@contextlib.contextmanager
def _locked(path: Path, kind: int) -> Iterator[int]:
    # NFS gives an exclusive lock only on a file that is open for writing.
    file = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
        yield file
    finally:
        os.close(file)
