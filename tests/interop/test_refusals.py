"""Bad requests get a useful 400 and harm no worker.

Some of these kill a worker that receives them: never send them to the plain server.
"""

import aiohttp
import openai
import pytest

from tests.interop.parts import b64, image, picture
from tests.interop.rig import ask, only, user

SOUND = b64(b"RIFF")


@pytest.fixture
def assert_unharmed(proxy, plain, pools):
    async def check():
        messages = user(image())
        assert await ask(proxy, messages) == await ask(plain, messages)
        for url in (url for urls in pools.values() for url in urls):
            async with aiohttp.request("GET", f"{url}/health") as reply:
                assert reply.status == 200, url

    return check


async def refusal(api, messages, **options):
    with pytest.raises(openai.BadRequestError) as caught:
        await ask(api, messages, **options)
    return caught.value.body["message"]


@pytest.mark.parametrize(
    ("fields", "grid"),
    [
        ({"type": "image_embeds"}, [1.0, 4.0, 4.0]),
        ({"type": "image_embeds"}, [1, 4]),
        ({"type": "text", "text": "Hello"}, [1.0, 4.0, 4.0]),
        ({}, [1.0, 4.0, 4.0]),
    ],
    ids=["float grid", "short grid", "hidden in a text part", "untyped"],
)
async def test_client_embeds_are_refused(proxy, assert_unharmed, fields, grid):
    part = fields | {"image_embeds": {"image_grid_thw": grid}, "uuid": "mine"}
    assert "client_embeds" in await refusal(proxy, user(part))
    await assert_unharmed()


@pytest.mark.parametrize("uuid", ["u" * 300, "mine"], ids=["300 characters", "short"])
async def test_client_uuids_are_ignored(proxy, plain, assert_unharmed, uuid):
    for part in image(), image():
        assert await ask(proxy, user(part | {"uuid": uuid})) == await ask(plain, user(part))
    await assert_unharmed()


@pytest.mark.parametrize("stream", [False, True])
async def test_the_decoders_400_arrives(proxy, plain, stream):
    await ask(proxy, user(image()))  # until a format has worked, its refusal would come first
    messages, options = user(image()), {"top_p": 7, "stream": stream}
    assert await refusal(proxy, messages, **options) == await refusal(plain, messages, **options)


@only("qwen3", "smolvlm")
@pytest.mark.parametrize("stream", [False, True])
async def test_the_encoders_400_arrives(proxy, plain, stream):
    messages = user(image(f"data:image/png;base64,{b64(picture()[:100])}"))
    assert await refusal(proxy, messages, stream=stream) == await refusal(plain, messages)


@only("qwen3", "smolvlm")
@pytest.mark.parametrize(
    "part",
    [
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{SOUND}"}},
        {"type": "input_audio", "input_audio": {"data": SOUND, "format": "wav"}},
        {"audio_url": f"data:audio/wav;base64,{SOUND}"},
    ],
    ids=["audio_url", "input_audio", "untyped"],
)
async def test_a_model_without_audio_says_so(proxy, plain, part):
    assert await refusal(proxy, user(part)) == await refusal(plain, user(part))
