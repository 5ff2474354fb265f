"""The built-in encoder feeds a real vLLM consumer."""

from pathlib import Path

import pytest

from tests.interop.parts import image, photograph, picture_url
from tests.interop.rig import MODEL, ask, only, setting, through_proxy, user

pytestmark = only("qwen2.5")


@pytest.fixture(scope="module")
def encoder():
    # Not at the top: runs with other workers should not pay for importing torch.
    from epd_proxy.workers.options import Options
    from epd_proxy.workers.server import Worker

    model, store = setting("EPD_MODEL_DIR"), Path(setting("EPD_STORE_DIR"))
    return Worker(Options("encode", model, store, served_model_name=MODEL))


@pytest.mark.parametrize("metadata_format", ["json", "base64"])
@pytest.mark.parametrize("count", [1, 2])
async def test_the_answer_is_the_plain_servers(encoder, plain, metadata_format, count):
    """With metadata alone, the consumer has no pixels that it could encode itself."""
    messages = user(*[image(picture_url((140, 84))), image()][:count])
    async with encoder.serving("127.0.0.1", 0) as url:
        pools = {"encode": [url], "decode": [setting("EPD_PREFILL_DECODE_URL")]}
        async with through_proxy(pools, metadata_format) as proxy:
            assert await ask(proxy, messages) == await ask(plain, messages)


async def test_a_photograph(encoder, plain):
    messages = user(photograph())
    async with encoder.serving("127.0.0.1", 0) as url:
        pools = {"encode": [url], "decode": [setting("EPD_PREFILL_DECODE_URL")]}
        async with through_proxy(pools, "json") as proxy:
            assert await ask(proxy, messages) == await ask(plain, messages)
