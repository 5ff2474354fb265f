"""Connectors: the ways in which workers hand embeddings or a KV cache to one another.

Each is a module here that offers its class as `CONNECTOR`. A KV connector is listed by its name in
`config.schema.KvConnectorName`, or in its engine's entry. An embedding connector needs no
setting, and is listed below.
"""

from importlib import import_module
from typing import Any, get_args

from epd_proxy.config.engines import ENGINES
from epd_proxy.config.schema import KvConnectorName
from epd_proxy.connectors.base import EmbeddingConnector, KvConnector

# They are asked in this order whether an encoder's reply is theirs.
_EMBEDDING_CONNECTORS = ("shared_storage", "mooncake_push", "pull")


def _load(name: str) -> Any:
    return import_module(f"{__name__}.{name}").CONNECTOR()


def embedding_connectors() -> list[EmbeddingConnector]:
    return [_load(name) for name in _EMBEDDING_CONNECTORS]


def kv_connectors() -> dict[str, KvConnector]:
    names = [*get_args(KvConnectorName), *(engine.kv_connector for engine in ENGINES.values())]
    return {name: _load(name) for name in names if name}
