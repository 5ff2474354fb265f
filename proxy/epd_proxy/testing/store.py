"""The store through which simulated workers pass embeddings and KV caches, and its tables."""

import os
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from .codec import dump_json, parse_json
from .errors import WorkerError
from .job import Json, digest

K = TypeVar("K")
V = TypeVar("V")

TABLE_ENTRIES = 100_000


class Lru(Generic[K, V]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def put(self, key: K, value: V) -> None:
        self._entries.pop(key, None)
        self._entries[key] = value
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)

    def pop(self, key: K) -> V | None:
        return self._entries.pop(key, None)

    def values(self) -> list[V]:
        return list(self._entries.values())

    def clear(self) -> None:
        self._entries.clear()


class Folder:
    """A table that several processes share: one file for each entry."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writes = 0

    def get(self, key: str) -> Json | None:
        return self._read(self._file(key))

    def put(self, key: str, value: Json) -> None:
        self._path.mkdir(parents=True, exist_ok=True)  # A chaos test may have deleted the folder.
        draft = self._path / f"{os.getpid()}.tmp"
        with suppress(FileNotFoundError):
            draft.write_bytes(dump_json(value))
            draft.replace(self._file(key))
        self._writes += 1
        if self._writes % (TABLE_ENTRIES // 10) == 0:
            self._trim()

    def pop(self, key: str) -> Json | None:
        value = self.get(key)
        try:
            self._file(key).unlink()  # If two processes race, only one succeeds here.
        except FileNotFoundError:
            return None
        return value

    def values(self) -> list[Json]:
        return [value for file in self._files() if (value := self._read(file))]

    def clear(self) -> None:
        for file in self._files():
            file.unlink(missing_ok=True)

    def _file(self, key: str) -> Path:
        return self._path / f"{digest(key)}.json"

    def _files(self) -> list[Path]:
        return list(self._path.glob("*.json"))

    def _read(self, file: Path) -> Json | None:
        try:
            return dict(parse_json(file.read_bytes()))
        except (FileNotFoundError, WorkerError):
            return None

    def _trim(self) -> None:
        if len(files := self._files()) > TABLE_ENTRIES:
            with suppress(FileNotFoundError):
                for file in sorted(files, key=os.path.getmtime)[:-TABLE_ENTRIES]:
                    file.unlink()


class Store:
    """Embeddings, pushes and KV leases: in memory, or in `directory` for separate processes."""

    def __init__(self, directory: Path | None = None) -> None:
        def table(name: str) -> Lru[str, Json] | Folder:
            return Folder(directory / name) if directory else Lru(TABLE_ENTRIES)

        self.embeddings = table("embeddings")
        self.pushes = table("pushes")
        self.leases = table("leases")
        self.engines = table("engines")
        self.receivers = table("receivers")

    def __len__(self) -> int:
        """The embeddings, apart from those of probes."""
        return sum(not entry.get("is_probe") for entry in self.embeddings.values())

    def clear(self) -> None:
        """Deletes every embedding. The workers keep their own caches as they are."""
        self.embeddings.clear()
        self.pushes.clear()

    def is_live(self, entry: Json) -> bool:
        """Whether the entry is unexpired and the engine whose memory holds it is still running."""
        engine = self.engines.get(entry["owner"])
        if engine is None or time.time() > entry.get("expires", float("inf")):
            return False
        try:
            os.kill(engine["pid"], 0)  # A killed process leaves its entry in `engines` behind.
        except OSError:
            return False
        return True

    def stranded(self) -> int:
        pushes = [push for push in self.pushes.values() if not push.get("cancelled")]
        return sum(map(self.is_live, [*pushes, *self.leases.values()]))
