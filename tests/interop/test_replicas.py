"""What one replica learned from a real encoder serves another."""

import secrets

import pytest

from tests.cluster.servers import PROGRAM, StateServer, in_touch
from tests.interop.parts import image
from tests.interop.rig import ask, only, through_proxy, user
from tests.recording import by_stage, recording
from tests.support import until

pytestmark = [only("qwen3"), pytest.mark.skipif(not PROGRAM, reason="needs Valkey or Redis")]


async def test_a_picture_is_encoded_once_and_both_replicas_give_the_plain_answer(
    pools, plain, tmp_path_factory
):
    await (state := StateServer(tmp_path_factory.mktemp("s"), (), None)).start()
    shared, messages = (
        {"general": state.settings, "cache_epoch": secrets.token_hex(8)},
        user(image()),
    )
    try:
        async with (
            through_proxy(pools, **shared) as first,
            through_proxy(pools, **shared) as second,
        ):
            await in_touch([first, second])
            with recording() as hops:
                answer = await ask(first, messages)
                await until(lambda: second.proxy._server.runtime.encoders.cache.entries)
                assert await ask(second, messages) == answer == await ask(plain, messages)
    finally:
        state.kill()
    assert [each["hop"] for each in by_stage(hops, pools)].count("encode") == 1
