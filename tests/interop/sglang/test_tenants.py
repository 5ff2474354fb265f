"""Usage and isolation on real SGLang."""

from epd_proxy.testing import picture
from tests.interop import tenants
from tests.interop.sglang.servers import GREEDY, sglang_proxy, url
from tests.proxy.test_telemetry import scrape
from tests.support import CHAT, client_of
from tests.tenants.teams import key


async def test_usage_is_counted_and_hidden(pools):
    async with sglang_proxy(pools, tenants.GENERAL) as api:
        await tenants.assert_usage_is_counted_and_hidden(api.proxy, url("mono"), CHAT, picture(7))


async def test_an_isolated_tenant_has_a_prefix_cache_of_its_own(pools):
    async with sglang_proxy(pools, tenants.GENERAL) as api, client_of(api.proxy.url) as client:
        client.proxy = api.proxy
        text, cached = api.settings["fleets"]["real"]["cache_epoch"] * 20, []
        for name, stream in zip("abab", (False, False, True, True), strict=True):
            body = {"text": text, "stream": stream, **GREEDY}
            assert (await client.post(body, "/generate", key(name))).status == 200
            await client.settle()
            total = await scrape(client, headers=tenants.ADMIN)
            cached.append(total("epd_tokens_total", tenant=name, kind="cached") > 16)
        assert cached == [False, False, True, True]
