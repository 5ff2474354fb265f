"""Keeps transfer parameters out of replies."""

import re

from epd_proxy.wire.body import dumps, loads_object

TRANSFER_KEYS = ("ec_transfer_params", "kv_transfer_params")

_FILLED_TRANSFER_KEY = re.compile(rb'_transfer_params"\s*:\s*[^n\s]')


def holds_transfer_params(reply: bytes) -> bool:
    return _FILLED_TRANSFER_KEY.search(reply) is not None


def scrub_reply(reply: bytes) -> bytes:
    """Null the transfer parameters of a JSON reply, since they hold workers' addresses."""
    if not holds_transfer_params(reply):
        return reply
    tree = loads_object(reply)
    filled = [
        (fields, key)
        for fields in (tree, tree.get("response"), tree.get("message"))
        if isinstance(fields, dict)
        for key in TRANSFER_KEYS
        if fields.get(key) is not None
    ]
    for fields, key in filled:
        fields[key] = None
    return dumps(tree) if filled else reply
