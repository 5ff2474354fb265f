"""Embeddings and scores, from two servers of a pooling model. The last test kills one."""

import pytest

from tests.interop.parts import image, picture_url
from tests.interop.rig import MODEL, capture, kill_while_called, only, setting, through_proxy, user
from tests.interop.test_apis import post
from tests.recording import recording

pytestmark = only("pooling")
PICTURE = image(picture_url((56, 56)))
BODIES = {
    "embeddings": ("/v1/embeddings", {"input": ["One text", "And another"]}),
    "picture": ("/v1/embeddings", {"messages": user(PICTURE)}),
    "score": ("/v1/score", {"text_1": "A cat", "text_2": ["A dog", "A car"]}),
    "rerank": ("/v1/rerank", {"query": "A cat", "documents": ["A dog", "A car"]}),
    "pictures": ("/v1/score", {"text_1": "A cat", "text_2": {"content": [PICTURE]}}),
    "pooling": ("/pooling", {"input": "One text", "task": "embed"}),
    "cohere": ("/v2/embed", {"texts": ["One text"]}),
}


@pytest.fixture
def pools():
    return {"decode": [setting("EPD_SPARE_PLAIN_URL")]}


def numbers(value):
    if isinstance(value, dict):
        return numbers([item for key, item in value.items() if key != "created"])
    if isinstance(value, list):
        return [number for item in value for number in numbers(item)]
    return [value] if isinstance(value, int | float) else []


async def answer(api, path, body):
    status, reply = await post(api, path, body)
    assert status == 200, reply
    return numbers(reply)


@pytest.mark.parametrize("case", BODIES)
async def test_the_numbers_equal_the_plain_servers(proxy, pools, plain, case):
    path, body = BODIES[case]
    with recording() as hops:
        ours = await answer(proxy, path, body)
    assert ours == pytest.approx(await answer(plain, path, body), abs=1e-4)
    if case in ("embeddings", "score", "rerank"):
        capture(case, {"model": MODEL, **body}, hops, pools, path)


async def test_a_killed_worker_costs_no_request(plain):
    doomed, bodies = setting("EPD_SPARE_PLAIN_URL"), list(BODIES.values())
    pools = {"decode": [doomed, setting("EPD_PLAIN_URL")]}
    async with through_proxy(pools, decode={"policy": "round_robin"}) as proxy:
        answers = await kill_while_called(doomed, [answer(proxy, *each) for each in bodies])
    assert answers == [pytest.approx(await answer(plain, *each), abs=1e-4) for each in bodies]
