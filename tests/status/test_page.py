"""/status in a real browser. One browser serves all, since starting it is most of the cost."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from yarl import URL

from epd_proxy.testing import Fault, SimulatedFleet, Timing
from tests.cluster.servers import PROGRAM, StateServer, replicas
from tests.command.test_serve import CLOSE, logged, serving
from tests.proxy.test_telemetry import scrape
from tests.status.browser import CHROMIUM, open_page
from tests.support import chat, fleet_of, image, merged, proxy_for, rig, until
from tests.tenants.teams import READER, key, teams

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]
MARKUP = "<img/src=x/onerror=alert(1)><b>bold</b>"
PROBES = {"probes": {"interval": 0.1, "timeout": 30}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def page(tmp_path_factory):
    async with open_page(tmp_path_factory.mktemp("profile")) as page:
        yield page
        assert not page.events("Runtime.exceptionThrown")
        # The page's own policy would block an outside asset, and say so here.
        assert "security" not in [e["entry"]["source"] for e in page.events("Log.entryAdded")]
        asked = [URL(each["request"]["url"]) for each in page.events("Network.requestWillBeSent")]
        places = {(each.host, each.path) for each in asked if each.scheme != "data"}
        assert places <= {("127.0.0.1", "/"), ("127.0.0.1", "/status")}


async def visit(page, url):
    await page.call("Page.navigate", url=str(url))

    async def is_there():
        return await page.value("location.port") == str(URL(url).port)

    await until(is_there, 60)
    await page.shows("#state", "Live")


@asynccontextmanager
async def sending(client, bodies, **options):
    tasks = [client.start(body, **options) for body in bodies]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@pytest.mark.parametrize("stage", ["encode", "prefill", "decode"])
async def test_a_slow_stage_is_named_as_the_bottleneck(page, stage):
    timing = Timing(encoder_slots=1, consumer_slots=1)
    async with rig(PROBES, prefills=1, timing=timing) as (client, fleet):
        pools = {"encode": fleet.encoders, "prefill": fleet.prefills, "decode": fleet.decoders}
        await visit(page, client.url)
        await page.shows("#verdict", "Fleet sim is well.")
        for _ in range(12):
            pools[stage][0].inject(Fault(hang=True))
        async with sending(client, [chat(image(n), stream=True) for n in range(12)]):
            await page.shows("#verdict", f"Fleet sim is limited by {stage}: 11 ")
            assert await page.texts(".pool.limits h3") == [stage.title()]
            await page.shows(".pool.limits", "100% used")
            await page.shows(".pool.limits", "11 waiting · more workers wanted if this lasts")
            await page.click("#kinds [value=running]")
            await page.shows("#requests", f"at {stage}")


async def test_streams_that_are_slower_than_the_objective_name_decode(page):
    slow = Timing(decode_token=0.05, batch_tokens=2048)
    async with rig(PROBES, {"objective": {"tpot": 0.01}}, timing=slow) as (client, _):
        await visit(page, client.url)
        await client.post(chat(stream=True, max_tokens=12))
        await page.shows("#verdict", "limited by decode: a token takes")
        widths = "[...document.querySelector('#requests .bar').children].map(i => i.offsetWidth)"
        await page.shows("#requests", "200")
        assert (await page.value(widths))[-1] == max(await page.value(widths))


async def test_a_dead_worker_an_outage_and_a_stale_page(page):
    settings = PROBES | {"auth": {"admin_key": "secret"}}
    async with rig(settings, decoders=2) as (client, fleet):
        await visit(page, URL(client.url).with_user("anyone").with_password("secret") / "status")
        await fleet.decoders[0].stop()
        await page.shows("#verdict", "1 of 2 decode workers is down (connections to it fail)")
        assert (await page.texts("#workers tr"))[0].startswith(
            f"{fleet.decoders[0].url} sim decode ✕ down for"
        )
        await fleet.encoders[0].stop()
        await page.shows("#verdict.down", "cannot serve media: no encode worker is in service")
        assert (await page.value("document.title")).startswith("✕")
    await page.shows("#stale", "Out of date since")


async def test_a_failed_request_is_found_by_keyboard_in_any_process(page, tmp_path):
    async with SimulatedFleet() as fleet:
        settings = fleet.config() | teams() | {"processes": 2, "retries": {"per_request": 1}}
        (file := tmp_path / "epd.yaml").write_text(json.dumps(settings))
        async with serving("--config", file) as (process, client):
            for _ in range(2):
                fleet.decoders[0].inject(Fault(status=500, message="a secret prompt"))
            headers = key("a") | {"X-Request-Id": MARKUP}
            assert (await client.post(chat(text="a secret prompt"), headers=headers)).status == 502
            for _ in range(40):
                await client.post(chat(), headers=key("b") | CLOSE)
            file.write_text("fleets: [")
            await logged(process, "not reloaded")
            await visit(page, client.url.replace("//", "//any:reader@"))
            await page.shows("#notices", "The configuration was not reloaded")
            assert "\nepd_config_ok 0.0" in (await scrape(client)).text
            assert [row[0] for row in await page.texts("#tenants tr")] == ["a", "b"]

            await page.value("document.getElementById('request-search').focus()")
            await page.call("Input.insertText", text="bold")
            await page.shows("#requests tr:only-child", f"{MARKUP} ")
            for name in ("Tab", "Enter"):
                await page.press(name)
            await page.shows("#detail", "Error The decode worker failed with status 500")
            calls = await page.texts("#detail table:first-of-type tbody tr")
            assert [
                call.startswith(f"decode {fleet.decoders[0].url} failed") for call in calls
            ] == [1, 1]
            assert not await page.texts("main img, main b, dialog img, dialog b")
            assert "secret" not in (await page.texts("body"))[0]
            await page.press("Escape")
            assert not await page.texts("dialog[open]")


async def test_two_hundred_workers_and_an_empty_fleet_on_a_phone(page):
    urls = [f"http://127.0.0.1:1/{n}" for n in range(200)]
    workers = [{"url": url, "drain": url == urls[150]} for url in urls]
    fleets = {
        "f": {"decode": {"workers": workers}},
        "new": {"models": "x", "dynamic_registration": True},
    }
    settings = {"fleets": fleets, "probes": {"interval": 0}, "auth": {"admin_key": "secret"}}
    size = {"width": 360, "height": 740, "deviceScaleFactor": 2, "mobile": True}
    await page.call("Emulation.setDeviceMetricsOverride", **size)
    async with proxy_for(merged(fleet_of(), settings)) as client:
        await visit(page, URL(client.url).with_user("a").with_password("secret") / "status")
        await page.shows("#verdict.down", "Fleet new cannot serve: it has no decode workers.")
        rows = await page.texts("#workers tr")
        assert (len(rows), urls[150] in rows[0], "can be stopped" in rows[0]) == (20, True, True)
        await page.click("#all-workers")
        assert len(await page.texts("#workers tr")) == 200
        assert await page.value("document.documentElement.scrollWidth") <= 360
        assert len(await page.texts("#charts canvas")) == 6
        heights = "[...document.querySelectorAll('#kinds button')].map(each => each.offsetHeight)"
        assert max(await page.value(heights)) < 40  # Each is one line.
    await page.call("Emulation.clearDeviceMetricsOverride")


async def test_the_replicas_are_listed_and_a_request_names_its_own(page, tmp_path_factory):
    if PROGRAM is None:
        pytest.skip("needs valkey-server or redis-server")
    await (state := StateServer(tmp_path_factory.mktemp("s"), (), None)).start()
    try:
        async with (
            SimulatedFleet() as fleet,
            replicas(fleet.config() | state.settings, 3) as clients,
        ):
            await clients[2].post(chat(), headers={"X-Request-Id": "elsewhere"})
            await visit(page, clients[0].url)
            for client in clients:
                await page.shows("#replicas", f":{URL(client.url).port}")
            await page.shows("#requests", "elsewhere")
            await page.value("document.querySelector('#requests button').click()")
            await page.shows("#detail-body", f":{URL(clients[2].url).port}")
    finally:
        state.kill()


async def choose(page, name, value):
    script = f"Object.assign(document.getElementById({name!r}), {{value: {value!r}}})"
    await page.value(f"{script}.dispatchEvent(new Event('input'))")


async def test_a_stream_that_ended_in_an_error_is_found_by_its_own_id_and_among_refusals(page):
    settings = teams(a={"requests_per_minute": 1})
    async with rig(settings) as (client, fleet):
        fleet.decoders[0].inject(Fault(stream_error=True, after_tokens=2))
        broken = await client.post(chat(stream=True), headers=key("b"))
        for _ in range(45):
            await client.post(chat(), headers=key("a"))
        await visit(page, client.url.replace("//", "//any:reader@"))
        await page.shows("#workers", "1 of the last 2 calls")
        await page.click("#kinds [value=failed]")
        await page.shows("#requests tr:last-child", " 500 sim, b")
        for name, value in (("request-status", "5xx"), ("request-tenant", "b")):
            await choose(page, name, value)
            await page.shows("#requests tr:only-child", " 500 ")
            await choose(page, "request-status", "")
        await choose(page, "request-search", broken.events[0]["id"])
        await page.shows("#requests tr:only-child", " 500 ")

        middle = "(e => (e.scrollIntoView(), e.getBoundingClientRect().toJSON()))"
        box = await page.value(f"{middle}(document.querySelector('#requests button'))")
        for kind in ("mousePressed", "mouseReleased"):
            place = {"x": box["x"] + 5, "y": box["y"] + 5, "button": "left", "clickCount": 1}
            await page.call("Input.dispatchMouseEvent", type=kind, **place)
        await page.shows("#detail", "Error The decode worker ended its stream with an error event")
        await page.shows("#detail table:first-of-type", f"{fleet.decoders[0].url} failed")
        await page.press("Escape")
        await choose(page, "request-search", "nothing")
        await page.shows("#requests", "No request with this id")


async def test_what_runs_now_counts_now(page):
    timing = Timing(batch_tokens=2048, consumer_slots=2, decode_token=0.02)
    async with rig(PROBES | teams(), timing=timing) as (client, _):
        await visit(page, client.url.replace("//", "//any:reader@"))
        async with sending(client, [chat(stream=True, max_tokens=9000)] * 20, headers=key("a")):

            async def agrees():
                report = (await client.get("/status?data", headers=READER)).json
                tenant, held = report["tenants"][0], report["fleets"][0]["pools"][-1]["held"]
                header = f"{20 - held} under way, {held} waiting in the proxy"
                is_counted = tenant["requests_per_s"] > 0 < tenant["tokens_per_s"]
                return is_counted and held > 0 and header in (await page.texts("#state"))[0]

            await until(agrees, 60)


async def test_every_dead_worker_is_named_but_not_one_that_was_drained_first(page):
    settings = PROBES | {"auth": {"admin_key": "k"}}
    async with rig(settings, encoders=2, prefills=2, decoders=3) as (client, fleet):
        await visit(page, client.url.replace("//", "//any:k@"))
        planned = fleet.decoders[2]
        await client.post({}, f"/drain?url={planned.url}&wait=20", {"X-API-Key": "k"})
        await planned.stop()
        await page.shows("#workers", f"{planned.url} sim decode stopped for")
        await page.shows("#verdict", "Fleet sim is well.")
        for pool in (fleet.encoders, fleet.prefills, fleet.decoders):
            await pool[0].stop()
        for stage in ("encode", "prefill", "decode"):
            await page.shows("#verdict", f"1 of 2 {stage} workers is down")


async def test_failures_are_blamed_on_their_own_cause_and_not_on_one_that_was_retried(page):
    async with rig(PROBES, encoders=2) as (client, fleet):
        for number in range(4):
            fleet.encoders[0].inject(Fault(status=500))
            await client.post(chat(image(number)))
        fleet.decoders[0].inject(Fault(stream_error=True, after_tokens=2), 3)
        for _ in range(3):
            await client.post(chat(stream=True))
        await visit(page, client.url)
        await page.shows("#verdict", "at decode: the decode worker ended its stream with an error")


async def test_streams_that_fall_silent_are_not_well(page, monkeypatch):
    monkeypatch.setattr("epd_proxy.pipeline.observer.SILENT_SECONDS", 0.2)
    async with rig(PROBES) as (client, fleet):
        fleet.decoders[0].inject(Fault(hang=True, after_tokens=2), 3)
        await visit(page, client.url)
        async with sending(client, [chat(stream=True)] * 3):
            await page.shows("#verdict", "limited by decode: 3 of 3 streams have had no token")


async def test_a_skipped_stage_gives_its_true_reason(page):
    async with rig(PROBES, {"prefill": {"bypass": "auto"}}, prefills=1) as (client, fleet):
        await fleet.prefills[0].stop()
        await visit(page, client.url)
        await page.shows("#verdict", "prefill workers is down")
        await client.post(chat())
        await page.shows("#requests", "200")
        await page.click("#requests button")
        await page.shows("#detail", "Skipped, since none of its workers was in service")
