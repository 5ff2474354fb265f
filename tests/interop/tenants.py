"""What tenants need of real workers, of either engine."""

from tests.proxy.test_telemetry import scrape
from tests.streams import BODIES
from tests.support import client_of
from tests.tenants.teams import key, teams
from tests.tenants.test_accounts import without_ids

ADMIN = {"X-API-Key": "admin"}
GENERAL = teams() | {"auth": {"admin_key": "admin"}}


def question(path, picture):
    return BODIES[path](picture, temperature=0) | {"stream_options": None}


async def assert_usage_is_counted_and_hidden(proxy, plain_url, path, picture):
    async with client_of(proxy.url) as client:
        client.proxy = proxy
        body = question(path, picture)
        whole = (await client.post(body | {"stream": False}, plain_url + path)).json["usage"]
        expected = [
            whole.get("prompt_tokens")
            or sum(n for k, n in whole.items() if "input_tokens" in k and type(n) is int),
            whole.get("completion_tokens") or whole["output_tokens"],
        ]
        plain = without_ids(await client.post(body, plain_url + path))
        for name in "ab":
            ours = await client.post(body | {"priority": -5}, path, key(name))
            assert ours.status == 200, ours.raw
            assert fields(without_ids(ours)) == fields(plain), ours.raw
            await client.post(body | {"stream": False}, path, key(name))
            await client.settle()
            total = await scrape(client, headers=ADMIN)
            counted = [total("epd_tokens_total", tenant=name, kind=k) for k in ("prompt", "output")]
            assert counted == [2 * each for each in expected], (counted, expected)


def fields(events):
    """Workers put several tokens in one event now and then, so only the fields are compared."""
    return {name for event in events for name, value in event.items() if value is not None}
