"""Stored embeddings are found by these names, so they must never change."""

import json

import pytest

from epd_proxy import load_config
from epd_proxy.wire.apis.chat import Chat
from epd_proxy.wire.body import Body
from epd_proxy.wire.request import JsonRequest

CONFIG = load_config({"fleets": {"f": {"decode": {"workers": ["http://d:1"]}}}})


def uuid_of(**fields):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 400}}
    body = {"model": "m", "messages": [{"role": "user", "content": [part]}], **fields}
    request = JsonRequest(Chat(), Body(json.dumps(body).encode(), CONFIG.limits), CONFIG)
    request.name_media("f", "", "")
    return request.media[0].uuid


@pytest.mark.parametrize(
    ("fields", "uuid"),
    [
        ({}, "a3dc2349f935b6bc93869f85de4f91d239defff3613f814f43c015f555830449"),
        ({"cache_salt": "s"}, "51768f0521ab104f763b5e688f657feccaafb8c41982bebf7e82f902d76e656c"),
        ({"model": "m" * 300}, "f439abe46f9aa28a342a4f8673fbf69329ea222ebe97b10ee8730d8ab02c7e37"),
    ],
)
def test_a_pictures_name_is_fixed(fields, uuid):
    assert uuid_of(**fields) == uuid
