"""The encode role: it writes each item's embedding to the store and returns its metadata."""

import json
from collections.abc import Collection

import torch
from blake3 import blake3

from epd_proxy.errors import bad_request
from epd_proxy.workers import media, weights
from epd_proxy.workers.chat import Item
from epd_proxy.workers.metadata import to_json
from epd_proxy.workers.model import Model, blank
from epd_proxy.workers.options import Options
from epd_proxy.workers.store import JsonMetadata, Store


class Encoder:
    def __init__(self, model: Model, store: Store, options: Options) -> None:
        self._model = model
        self._store = store
        settings = [options.model, str(model.dtype), options.mm_processor_kwargs]
        self._settings_hash = blake3(json.dumps(settings, sort_keys=True).encode()).hexdigest(16)
        if options.compile:
            for tower in weights.towers(model.module, model.modalities):
                tower.compile(dynamic=True)
            # torch compiles on the first call. Making that call here spares a client the wait.
            for modality in model.modalities:
                self._embed(modality, model.preprocess(modality, blank(modality))[0])

    def encode(self, item: Item, keep: Collection[str]) -> JsonMetadata:
        """Checks the store on every call, so an entry that was deleted is published again."""
        if item.url is None:
            raise bad_request(item.where, "an encoder takes media, not metadata")
        settings_hash = f"{self._settings_hash}:{item.modality}"
        if (json_metadata := self._store.find(item.identifier, settings_hash)) is not None:
            return json_metadata
        inputs, metadata = self._model.preprocess(item.modality, media.decode(item))
        rows = self._model.rows(item.modality, metadata)
        embedding = self._embed(item.modality, inputs)
        if len(embedding) != rows:
            raise bad_request(item.where, f"{len(embedding)} rows for {rows} placeholders")
        json_metadata = to_json(metadata)
        self._store.publish(item.identifier, embedding, json_metadata, settings_hash, keep)
        return json_metadata

    def _embed(self, modality: str, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        features = getattr(self._model.module.base_model, f"get_{modality}_features")
        with torch.inference_mode():
            on_device = {key: value.to(self._model.device) for key, value in inputs.items()}
            [embedding] = features(**on_device, return_dict=True).pooler_output
        return embedding
