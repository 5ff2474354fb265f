"""Embeddings in a shared folder, laid out as by vLLM 0.35's ec_connector/example_connector.py."""

import contextlib
import os
import secrets
import time
from collections.abc import Collection
from pathlib import Path

import orjson
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from epd_proxy.errors import ProxyError, bad_request

_FILE = "encoder_cache.safetensors"
_TENSOR = "ec_cache"
_ABANDONED_AFTER_SECONDS = 3600

# An item's metadata as plain lists. It is kept in the safetensors header, which vLLM ignores.
JsonMetadata = dict[str, list[float]]


class Store:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._limit = limit_bytes

    def find(self, identifier: str, settings_hash: str) -> JsonMetadata | None:
        """Returns an entry's metadata, or None if it is missing, damaged or from other settings."""
        path = self._folder / identifier / _FILE
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
            if header.get("maker") != settings_hash:
                return None
            os.utime(path)
            return dict(orjson.loads(header["metadata"]))
        except (OSError, SafetensorError):
            return None

    def read(self, identifier: str) -> tuple[torch.Tensor, JsonMetadata | None]:
        path = self._folder / identifier / _FILE
        try:
            with safe_open(path, "pt") as file:
                json_metadata = (file.metadata() or {}).get("metadata")
                embedding = file.get_tensor(_TENSOR).clone()
        except (OSError, SafetensorError):
            raise ProxyError(500, "an embedding is missing from the store") from None
        with contextlib.suppress(OSError):  # A decoder may mount the store read-only.
            os.utime(path)
        return embedding, orjson.loads(json_metadata) if json_metadata else None

    def publish(
        self,
        identifier: str,
        embedding: torch.Tensor,
        metadata: JsonMetadata,
        settings_hash: str,
        keep: Collection[str],
    ) -> None:
        """Writes an entry. `keep` names the request's other entries, which must not be evicted."""
        header = {"metadata": orjson.dumps(metadata).decode(), "maker": settings_hash}
        content = safetensors.torch.save({_TENSOR: embedding.cpu().contiguous()}, header)
        self._make_room(len(content), keep)
        entry = self._folder / identifier
        partial = self._folder / f".{secrets.token_hex(8)}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            entry.mkdir(exist_ok=True)
            partial.replace(entry / _FILE)
        except OSError as error:
            raise ProxyError(500, f"the store cannot be written: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, size: int, keep: Collection[str]) -> None:
        """Evicts the least recently used entries until `size` more bytes fit.

        It lists the folder each time, so that encoders can share the folder and be restarted.
        """
        for path, stat in self._list(".*.partial"):
            if time.time() - stat.st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink(missing_ok=True)
        entries = self._list(f"*/{_FILE}")
        excess = size + sum(stat.st_size for _, stat in entries) - self._limit
        spare = [(path, stat) for path, stat in entries if path.parent.name not in keep]
        if excess > sum(stat.st_size for _, stat in spare):
            raise bad_request("messages", "the embeddings are larger than the worker's --store-mib")
        for path, stat in sorted(spare, key=lambda entry: entry[1].st_mtime_ns):
            if excess <= 0:
                break
            excess -= stat.st_size
            with contextlib.suppress(OSError):  # Another encoder may have evicted it already.
                path.unlink()
                path.parent.rmdir()

    def _list(self, pattern: str) -> list[tuple[Path, os.stat_result]]:
        found = []
        for path in self._folder.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                found.append((path, path.stat()))
        return found
