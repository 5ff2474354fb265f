"""Ids for stored responses, which say where the response is, so that the proxy needs no table.

An id ends in a hash of its first part, its worker and its owner. Any replica finds the worker by
hashing each in turn, and with another client's key no worker matches.
"""

import os

from epd_proxy.wire.identity import digest

_TAG_CHARACTERS = 16


def response_id(wished: object, worker_url: str, owner: str) -> str:
    """`wished` is the client's own request_id, which is tagged only if there is an owner."""
    if isinstance(wished, str) and wished:
        return wished + _tag(wished, worker_url, owner) if owner else wished
    start = f"resp_{os.urandom(16).hex()}"
    return start + _tag(start, worker_url, owner)


def is_stored_at(name: str, worker_url: str, owner: str) -> bool:
    return name[-_TAG_CHARACTERS:] == _tag(name[:-_TAG_CHARACTERS], worker_url, owner)


def _tag(start: str, worker_url: str, owner: str) -> str:
    return digest(start, worker_url, owner)[:_TAG_CHARACTERS]
