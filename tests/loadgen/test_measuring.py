import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from epd_proxy import Proxy, load_config
from epd_proxy.commands.traffic_flags import workload_of
from epd_proxy.loadgen.client import Reply, ask, client
from epd_proxy.loadgen.driver import Driver, Run
from epd_proxy.loadgen.experiment import Experiment
from epd_proxy.loadgen.summary import Objective, summarise
from epd_proxy.testing import Fault, SimulatedFleet

SMALL = workload_of(requests=4, image_size=(32, 32), max_tokens=4)
DONE = "data: [DONE]\n\n"


def event(finish_reason=None, **delta):
    return (
        f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish_reason}]})}\n\n"
    )


async def reply_to(stream, **headers):
    async def handle(request):
        return web.Response(text=stream, content_type="text/event-stream", headers=headers)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    async with TestServer(app) as server, client() as session:
        return await ask(session, f"http://127.0.0.1:{server.port}", {"stream": True})


@pytest.mark.parametrize(
    ("stream", "end", "tokens"),
    [
        (event(role="assistant") + event(content="a") + event("stop") + DONE, "done", 1),
        ((": hi\n\n" + event(reasoning="a") * 2 + DONE).replace("\n", "\r\n"), "done", 2),
        (event(content="ab") + 'data: {"usage": {"completion_tokens": 2}}\n\n' + DONE, "done", 2),
        (event("stop") + "data: [DONE]", "done", 1),
        (event(content="a"), "cut off", 1),
        (event(content="a") + event("abort") + DONE, "error event", 1),
        ('data: {"object": "error"}\n\n' + DONE, "error event", 0),
        (event(role="assistant") + DONE, "bad reply", 0),
        ("data: {\n\n" + DONE, "bad reply", 0),
        (event(content=1) + DONE, "bad reply", 0),
        ("data: [1]\n\n" + DONE, "bad reply", 0),
    ],
)
async def test_how_a_stream_ends(stream, end, tokens):
    reply = await reply_to(stream)
    assert (reply.end, reply.tokens) == (end, tokens)


async def test_stages_come_from_server_timing():
    timing = 'queue;dur=0.1, miss, fetch;desc="x";dur=12, odd;dur=soon'
    reply = await reply_to(event(content="a") + DONE, **{"Server-Timing": timing})
    assert reply.stages_ms == {"queue": 0.1, "fetch": 12}


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Fault(status=503), "status 503"),
        (Fault(stream_error=True, after_tokens=2), "error event"),
        (Fault(drop=True, after_tokens=2), "cut off"),
    ],
)
async def test_a_failure_is_counted_and_not_timed(fault, kind):
    async with SimulatedFleet() as fleet:
        fleet.plain.inject(fault)
        (result,) = await Experiment(SMALL).measure([fleet.plain.url])
    assert (result["completed"], result["failed"]) == (3, 1)
    assert result["failures"][0]["kind"] == kind
    assert (result["ttft_ms"]["count"], result["itl_ms"]["count"]) == (3, 9)


async def test_a_stream_that_hangs_times_out():
    async with SimulatedFleet() as fleet:
        fleet.plain.inject(Fault(hang=True, after_tokens=1), times=None)
        (result,) = await Experiment(SMALL, timeout=0.1).measure([fleet.plain.url])
    assert [(f["kind"], f["count"]) for f in result["failures"]] == [("timed out", 4)]
    assert result["ttft_ms"] is None


async def test_a_late_request_is_timed_from_its_scheduled_start():
    async with SimulatedFleet() as fleet, client() as session:
        driver = Driver(session, [fleet.plain.url])
        run = await driver.on_schedule(SMALL.conversations("m", ""), [-3600] * 4)
    assert min(run.max_lag, *(reply.ttft for reply in run.replies)) >= 3600


async def test_a_stopped_run_sends_no_more_turns():
    async with SimulatedFleet() as fleet, client() as session:
        driver = Driver(session, [fleet.plain.url], lambda reply: driver.stop())
        run = await driver.with_users(workload_of(requests=4, turns=2).conversations("m", ""), 1)
        assert len((await driver.on_schedule(SMALL.conversations("m", ""), [0] * 4)).replies) == 1
    assert [reply.end for reply in run.replies] == ["done"]


async def test_urls_take_turns_and_no_run_warms_another():
    async with SimulatedFleet() as fleet:
        config = load_config({"listen": {"host": "127.0.0.1", "port": 0}, **fleet.config()})
        async with Proxy(config) as proxy:
            experiment = Experiment(SMALL, rates=[500], rounds=2, warmup=1)
            ours, plain = await experiment.measure([proxy.url, fleet.plain.url])
    assert [r["completed"] for r in ours["rounds"] + plain["rounds"]] == [4] * 4
    assert fleet.encoders[0].stats.encodes == fleet.plain.stats.encodes == 9
    assert "encode" in ours["stages_ms"]
    assert not plain["stages_ms"]
    assert [url for _, _, url in experiment._steps(["a", "b"])] == list("abba")


def test_the_figures():
    def done(*times):
        return Reply(end="done", token_times=list(times), latency=times[-1])

    replies = [done(0.1, 0.11), done(0.2, 0.5), done(2, 2.01), Reply(token_times=[0.001])]
    summary = summarise([Run(replies, duration=2)], Objective(ttft_ms=1000, tpot_ms=50))
    rates = [summary[f"{name}_per_s"] for name in ("requests", "output_tokens", "goodput")]
    assert rates == [1.5, 3, 0.5]
    assert summary["ttft_ms"] == {"count": 3, "mean": 766.667, "p50": 200, "p90": 2000, "p99": 2000}
