"""Two fleets that serve one model."""

from contextlib import asynccontextmanager

import pytest

from epd_proxy import ConfigError
from epd_proxy.testing import Fault, SimulatedFleet
from epd_proxy.wire.stored import response_id
from tests.support import (
    assert_right,
    calls,
    chat,
    configured,
    fleet_of,
    image,
    merged,
    proxy_for,
    until,
)

FOLLOW_UP = [{"role": "assistant", "content": "A cat."}, {"role": "user", "content": "Sure?"}]


@asynccontextmanager
async def rollout():
    async with SimulatedFleet() as old, SimulatedFleet() as new:

        def settings(*weights):
            fleets = {
                name: side.config()["fleets"]["sim"] | {"weight": weight}
                for name, side, weight in zip(("old", "new"), (old, new), weights, strict=True)
            }
            return {"fleets": fleets, "probes": {"interval": 0.05, "timeout": 30}}

        async def goes_to_new(body, **options):
            before = len(calls(new.decoders))
            assert (await client.post(body, **options)).status == 200
            return len(calls(new.decoders)) > before

        async with proxy_for(settings(3, 1)) as client:
            client.goes_to_new = goes_to_new
            client.weigh = lambda *weights: client.proxy.reload(configured(settings(*weights)))
            client.old = old
            yield client, new


async def test_conversations_are_split_by_weight_and_stay_on_their_side():
    async with rollout() as (client, new):
        openings = [chat(image(n)) for n in range(60)]
        sides = [await client.goes_to_new(body) for body in openings]
        assert 6 <= sum(sides) == len(calls(new.encoders)) <= 24
        later = [body | {"messages": body["messages"] + FOLLOW_UP} for body in openings]
        assert [await client.goes_to_new(body) for body in later] == sides
        await client.weigh(1, 1)
        moved = [await client.goes_to_new(body) for body in later]
        assert sum(moved) > sum(sides)
        assert all(now for before, now in zip(sides, moved, strict=True) if before)
        session = {"headers": {"X-Session-ID": "s"}}
        assert len({await client.goes_to_new(body, **session) for body in openings[:12]}) == 1


async def test_a_stored_response_stays_where_it_is_and_weight_zero_gets_nothing_else():
    async with rollout() as (client, new):
        name = response_id(None, new.decoders[0].url, "")
        await client.weigh(1, 0)
        follows = {"model": "m", "input": "And?", "previous_response_id": name}
        await client.post(follows, "/v1/responses")
        assert any(
            name.encode() in call.raw and b"And?" in call.raw for call in calls(new.decoders)
        )
        assert not any([await client.goes_to_new(chat(text=str(n))) for n in range(12)])


async def test_a_side_that_is_down_is_passed_over():
    async with rollout() as (client, new):
        await client.weigh(1, 100)
        await new.encoders[0].stop()
        await until(lambda: not list(client.proxy._server.runtime.fleets)[1].can_encode)
        assert [await client.goes_to_new(body) for body in (chat(image()), chat())] == [False, True]


@pytest.mark.parametrize(
    ("weights", "words"), [((1, None), "or each a weight"), ((0, 0), "weight 0")]
)
def test_weights_must_leave_no_doubt(weights, words):
    fleet = fleet_of(decode="http://d:1")["fleets"]["f"]
    with pytest.raises(ConfigError, match=words):
        configured(
            {"fleets": {str(n): merged(fleet, {"weight": w}) for n, w in enumerate(weights)}}
        )


@pytest.mark.parametrize("stage", ["encoders", "decoders"])
@pytest.mark.parametrize(
    "fault", [{"status": 503}, {"status": 500}, {"status": 400}, {"drop": True}], ids=str
)
async def test_a_canary_that_passes_probes_but_fails_loses_nothing(stage, fault):
    async with rollout() as (client, new):
        await client.weigh(1, 1)
        getattr(new, stage)[0].inject(Fault(**fault), times=None)
        for seed in range(12):
            await assert_right(client, new, chat(image(seed), stream=seed % 2 == 0))
        assert calls(getattr(new, stage))


@pytest.mark.parametrize(
    ("weights", "status", "sides"), [((1, 1), 500, 2), ((1, 1), 400, 2), ((0, 1), 500, 1)]
)
async def test_each_side_with_a_weight_gets_one_try(weights, status, sides):
    async with rollout() as (client, new):
        await client.weigh(*weights)
        for side in (client.old, new):
            side.decoders[0].inject(Fault(status=status), times=None)
        assert (await client.post(chat())).status == {500: 502}.get(status, status)
        assert sum(bool(calls(side.decoders)) for side in (client.old, new)) == sides
