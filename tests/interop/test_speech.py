"""Transcriptions, from two servers of Whisper. The last test kills one."""

import base64
import os

import pytest

from tests.interop.parts import wav
from tests.interop.rig import MODEL, kill_while_called, only, setting, through_proxy

# OpenAI's client calls translations deprecated.
pytestmark = [only("speech"), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


@pytest.fixture
def pools():
    return {"decode": [setting("EPD_SPARE_PLAIN_URL")]}


def new_sound(samples=os.urandom):
    return "sound.wav", base64.b64decode(wav(samples=samples))


async def text(api, route, file, stream=False):
    reply = await getattr(api.audio, route).create(
        model=MODEL,
        file=file,
        temperature=0,
        extra_body={"language": "en", "max_completion_tokens": 12},
        **({"stream": True} if stream else {}),
    )
    if stream:
        return "".join([each.choices[0]["delta"].get("content", "") async for each in reply])
    return reply.text


@pytest.mark.parametrize(
    ("route", "stream"),
    [("transcriptions", False), ("transcriptions", True), ("translations", False)],
)
async def test_the_text_equals_the_plain_servers(proxy, plain, route, stream):
    file = new_sound()
    assert await text(proxy, route, file, stream) == await text(plain, route, file, stream) != ""


async def test_a_killed_worker_costs_no_request(plain):
    # Noise is a near tie for Whisper, which a batch's rounding can tip. Silence is not.
    doomed, files = setting("EPD_SPARE_PLAIN_URL"), [new_sound(bytes)] * 4
    pools = {"decode": [doomed, setting("EPD_PLAIN_URL")]}
    async with through_proxy(pools, decode={"policy": "round_robin"}) as proxy:
        texts = await kill_while_called(doomed, [text(proxy, "transcriptions", f) for f in files])
    assert texts == [await text(plain, "transcriptions", file) for file in files]
