"""A model's files, from a folder or the hub. Weights are fetched and read only when asked for."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import safe_open

from epd_proxy.errors import ConfigError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, model: str) -> None:
        self._repository = None if Path(model).is_dir() else model
        if self._repository and model.startswith((".", "/")):
            raise ConfigError("no such folder")
        if self._repository:
            small_files = ["*.json", "*.jinja", "*.txt"]
            model = snapshot_download(model, allow_patterns=small_files, ignore_patterns=["*/*"])
        self.folder = Path(model)

    def shards(self) -> dict[str, str]:
        """The name of the file that holds each tensor."""
        if (self.folder / _INDEX).exists():
            return dict(orjson.loads((self.folder / _INDEX).read_bytes())["weight_map"])
        with safe_open(self._fetch(_SINGLE), "pt") as file:
            return dict.fromkeys(file.keys(), _SINGLE)

    def read(self, shard: str, keys: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        with safe_open(self._fetch(shard), "pt") as file:
            for key in keys:
                yield key, file.get_tensor(key)

    def _fetch(self, name: str) -> Path:
        if self._repository and not (self.folder / name).exists():
            # The folder is named after its commit, so this fetches weights of the same revision.
            return Path(hf_hub_download(self._repository, name, revision=self.folder.name))
        return self.folder / name
