"""Usage and isolation on real vLLM."""

import secrets

import pytest

from epd_proxy.testing import picture
from tests.interop import tenants
from tests.interop.rig import counter, only, setting, through_proxy
from tests.streams import BODIES
from tests.support import client_of
from tests.tenants.teams import key

pytestmark = only("qwen3")
HITS = "vllm:prefix_cache_hits_total"


@pytest.mark.parametrize("path", list(BODIES)[:4])
async def test_usage_is_counted_and_hidden(pools, path):
    async with through_proxy(pools, general=tenants.GENERAL) as api:
        plain = setting("EPD_PLAIN_URL")
        await tenants.assert_usage_is_counted_and_hidden(api.proxy, plain, path, picture(7))


async def test_an_isolated_tenant_has_a_prefix_cache_of_its_own(pools):
    (reader,) = pools.get("prefill") or pools["decode"]
    body, seen = {"model": "m", "prompt": secrets.token_hex(150), "max_tokens": 1}, []
    async with (
        through_proxy(pools, general=tenants.GENERAL) as api,
        client_of(api.proxy.url) as client,
    ):
        for name in "abab":
            before = await counter(reader, HITS)
            assert (await client.post(body, "/v1/completions", key(name))).status == 200
            seen.append(await counter(reader, HITS) > before)
    assert seen == [False, False, True, True]
