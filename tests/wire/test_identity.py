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
        ({}, "68dd0eee025b6bd31b0cb0f02947a4e0b2be5b24a381886616daf7f55d7961ad"),
        ({"cache_salt": "s"}, "eddf08bd09a0f59ef5945883fbbfd76a31300a2bcf04ecaf70f891b01896fcdb"),
        ({"model": "m" * 300}, "4684c6bc2966902f22582cea21c6de347e650cb84d0aa9fc31d7a0271856fc33"),
    ],
)
def test_a_pictures_name_is_fixed(fields, uuid):
    assert uuid_of(**fields) == uuid
