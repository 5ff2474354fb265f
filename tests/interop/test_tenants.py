"""Usage and isolation on real vLLM."""

import re
import secrets

import pytest

from epd_proxy.testing import picture
from tests.interop import tenants
from tests.interop.rig import counter, only, setting, through_proxy
from tests.proxy.test_telemetry import scrape
from tests.streams import BODIES
from tests.support import client_of
from tests.tenants.teams import key, teams

pytestmark = only("qwen3")
HITS = "vllm:prefix_cache_hits_total"


@pytest.mark.parametrize("path", list(BODIES)[:4])
async def test_usage_is_counted_and_hidden(pools, path):
    async with through_proxy(pools, general=tenants.GENERAL) as api:
        plain = setting("EPD_PLAIN_URL")
        await tenants.assert_usage_is_counted_and_hidden(api.proxy, plain, path, picture(7))


def guess(path, text):
    if path == "/v1/completions":
        return {"model": "m", "prompt": text, "max_tokens": 1}
    messages = [{"role": "user", "content": text}]
    if path == "/v1/responses":
        return {"model": "m", "input": text, "max_output_tokens": 1}
    if path == "/inference/v1/generate":
        return {
            "model": "m",
            "token_ids": list(text.encode()),
            "sampling_params": {"max_tokens": 1},
        }
    is_batch = path.endswith("batch")
    return {"model": "m", "messages": [messages] if is_batch else messages, "max_tokens": 1}


@pytest.mark.parametrize("path", [*BODIES, "/v1/chat/completions/batch"])
async def test_a_right_guess_at_anothers_prompt_looks_like_a_wrong_one(pools, path):
    (reader,) = (path in BODIES and pools.get("prefill")) or pools["decode"]
    secret, wrong = secrets.token_hex(150), secrets.token_hex(150)
    async with through_proxy(pools, general=teams()) as api, client_of(api.proxy.url) as client:
        seen = []
        for name, text in (("a", secret), ("b", wrong), ("b", secret), ("a", secret)):
            before = await counter(reader, HITS)
            reply = await client.post(guess(path, text), path, key(name))
            assert reply.status == 200, reply.raw
            counts = re.findall(rb'"cache(?:d_|_read_input_)tokens": ?(\d+)', reply.raw)
            seen.append((await counter(reader, HITS) > before, counts))
    assert [is_hit for is_hit, _ in seen] == [False, False, False, True]
    assert seen[1][1] == seen[2][1]


async def test_a_background_response_is_awaited_and_counted():
    pools = {"decode": [url := setting("EPD_PREFILL_DECODE_URL")]}
    body = {"model": "m", "input": "Hi", "background": True, "max_output_tokens": 300}
    async with (
        through_proxy(pools, general=tenants.GENERAL) as api,
        client_of(api.proxy.url) as client,
    ):
        name = (await client.post(body | {"ignore_eos": True}, "/v1/responses", key("a"))).json[
            "id"
        ]
        assert not (await client.post({}, f"/drain?url={url}", tenants.ADMIN)).json["empty"]
        assert (await client.post({}, f"/drain?url={url}&wait=120", tenants.ADMIN)).json["empty"]
        usage = (await client.get(f"/v1/responses/{name}", headers=key("a"))).json["usage"]
        total = await scrape(client, headers=tenants.ADMIN)
        assert total("epd_tokens_total", tenant="a") == usage["total_tokens"]
