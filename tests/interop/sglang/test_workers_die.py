"""Choosing among SGLang's servers, and retries. It runs last, since it kills some of them."""

import openai
import pytest

from tests.interop.parts import image, picture_url
from tests.interop.rig import ask, kill, kill_while_called, listener, user
from tests.interop.sglang.servers import pools_of, sglang_proxy, url
from tests.recording import by_stage, recording

PAIRS = {
    "decode": {"decode": "mono lang"},
    "prefill": {"prefill": "p lang-p", "decode": "d"},
    "encode": {"encode": "enc enc2", "decode": "handoff"},
}


@pytest.mark.parametrize("stage", PAIRS)
async def test_questions_about_one_picture_stay_with_one_worker(stage):
    pools = pools_of(PAIRS[stage])
    async with sglang_proxy(pools) as proxy:
        for _ in range(3):
            page = image(picture_url((448, 448)))
            with recording() as hops:
                for question in "abc":
                    await ask(proxy, user(page, {"type": "text", "text": question}))
            stages = zip(hops, by_stage(hops, pools), strict=True)
            assert len({hop["url"] for hop, named in stages if named["hop"] == stage}) == 1


async def test_a_server_without_its_only_encoder_is_not_blamed():
    async with sglang_proxy(pools_of({"decode": "lang"})) as proxy:
        kill(listener(url("enc")))
        with pytest.raises(openai.InternalServerError, match="no answer from its encoder"):
            await ask(proxy, user(image()))
        await ask(proxy, user())


@pytest.mark.parametrize("stage", PAIRS)
async def test_a_killed_worker_costs_no_request(plain, stage):
    pools, chats = pools_of(PAIRS[stage]), [user(image()) for _ in range(6)]
    async with sglang_proxy(pools, **{stage: {"policy": "round_robin"}}) as proxy:
        calls = [ask(proxy, messages, stream=n % 3 == 0) for n, messages in enumerate(chats)]
        answers = await kill_while_called(url(PAIRS[stage][stage].split()[-1]), calls)
    assert answers == [await ask(plain, messages) for messages in chats]
