"""Metrics, reply headers, the request log and traces."""

import json
import logging
import re
from pathlib import Path

from aiohttp import encode_basic_auth, web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from epd_proxy.telemetry.metrics import METRICS
from epd_proxy.testing import Fault, picture
from tests.support import CHAT, calls, chat, configured, fleet_of, image, rig, scripted, until
from tests.tenants.teams import READER


async def scrape(client, **options):
    """A function that sums the samples of one name that have the given labels."""
    text = (await client.get("/metrics", **{"headers": READER} | options)).raw.decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def total(name, **labels):
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    total.text = text
    return total


async def test_each_request_counts_once_whatever_becomes_of_it():
    async with rig() as (client, fleet):
        decoder = fleet.decoders[0]
        decoder.inject(Fault(status=500))
        await client.post(chat())
        await client.post(b"{")
        await client.post(chat(model="secret-name"))
        await client.get("/secret-route")
        decoder.inject(Fault(drop=True, after_tokens=1))
        await client.post(chat(stream=True))
        decoder.inject(Fault(hang=True))
        hanging = client.start(chat())
        await until(lambda: decoder.active)
        assert (await scrape(client))("epd_in_flight") == 1
        hanging.cancel()
        await client.settle()
        total = await scrape(client)
        for status in ("200", "400", "404", "502", "499"):
            assert total("epd_requests_total", route=CHAT, status=status) == 1
        assert total("epd_requests_total") == total("epd_request_seconds_count") == 5
        assert total("epd_retries_total", worker=decoder.url, cause="failed") == 1
        assert total("epd_time_to_first_token_seconds_bucket", le="+Inf") == 2
        assert total("epd_in_flight") == 0
        assert "secret" not in total.text


async def test_reuse_formats_and_health():
    size = len(picture()) - len("data:image/png;base64,")
    async with rig({"probes": {"interval": 0.05}}, forms=("base64",)) as (client, fleet):
        for _ in range(2):
            await client.post(chat(image(), image()))
        total = await scrape(client)
        outcomes = {
            o: total("epd_media_items_total", outcome=o) for o in ("encoded", "repeated", "cached")
        }
        assert outcomes == {"encoded": 1, "repeated": 1, "cached": 2}
        assert total("epd_spared_bytes_total", stage="encode") == 3 * size
        assert total("epd_spared_bytes_total", stage="decode") == 4 * size
        assert (
            total("epd_metadata_format_total", format="base64")
            == total("epd_metadata_format_total")
            == 2
        )
        assert total("epd_call_seconds_count", stage="encode") == 1
        await fleet.encoders[0].stop()

        async def one_is_down():
            return (await scrape(client))("epd_worker_up") == 1

        await until(one_is_down)
        await client.proxy.reload(configured(fleet_of(decode=fleet.plain.url)))
        assert fleet.encoders[0].url not in (await scrape(client)).text


async def test_metrics_and_status_need_the_admin_key():
    async with rig({"auth": {"admin_key": "a"}}) as (client, _):
        assert (await client.get("/metrics")).status == 403
        for path in ("/status", "/status?data"):
            assert (await client.get(path)).headers["WWW-Authenticate"].startswith("Basic")
        password = {"Authorization": encode_basic_auth("anyone", "a")}
        for path in ("/metrics", "/status", "/status?data"):
            for headers in ({"Authorization": "Bearer a"}, password):
                assert (await client.get(path, headers=headers)).status == 200
        assert (await client.post({}, "/start_profile", password)).status == 403


async def test_headers_and_the_log_account_for_each_stage(caplog):
    caplog.set_level(logging.INFO, "epd_proxy.requests")
    async with rig({"log_requests": True}, prefills=1) as (client, fleet):
        reply = await client.post(chat(image(), stream=True), headers={"X-Request-Id": 'a"b'})
        stages = re.findall(r"(\w+);dur=\d+\.\d", reply.headers["Server-Timing"])
        assert stages == ["queue", "encode", "prefill", "decode"]
        await client.settle()
        (line,) = (json.loads(r.message) for r in caplog.records if r.name.endswith("requests"))
        assert (line["request_id"], list(line["stages_ms"])) == ('a"b', [*stages, "stream"])
        assert line["items"][0]["encoder"] == fleet.encoders[0].url
        assert line["workers"] == {
            "prefill": fleet.prefills[0].url,
            "decode": fleet.decoders[0].url,
        }


def attributes(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}


async def test_spans_reach_a_collector_and_are_the_workers_parents(monkeypatch):
    spans, trace_id, parent = {}, "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"

    async def collector(request):
        (resource,) = ExportTraceServiceRequest.FromString(await request.read()).resource_spans
        spans.update({span.name: span for span in resource.scope_spans[0].spans})
        return web.Response()

    async with scripted(collector) as url:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        async with rig(prefills=1) as (client, fleet):
            reply = await client.post(
                chat(image()), headers={"traceparent": f"00-{trace_id}-{parent}-01"}
            )
    root = spans.pop(f"POST {CHAT}")
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (trace_id, parent)
    assert {
        "http.request.method": "POST",
        "url.scheme": "http",
        "url.path": CHAT,
        "http.response.status_code": 200,
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.model": "m",
        "gen_ai.usage.output_tokens": reply.json["usage"]["completion_tokens"],
    }.items() <= attributes(root).items()
    assert {
        "url.full": fleet.decoders[0].url + CHAT,
        "server.address": "127.0.0.1",
        "http.response.status_code": 200,
    }.items() <= attributes(spans["decode"]).items()
    records = calls(fleet.encoders + fleet.prefills + fleet.decoders)
    for stage, record in zip(("encode", "prefill", "decode"), records, strict=True):
        assert spans[stage].parent_span_id == root.span_id
        assert record.headers["traceparent"].split("-")[1:3] == [
            trace_id,
            spans[stage].span_id.hex(),
        ]


def test_the_manual_lists_every_metric():
    text = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    assert set(re.findall(r"`(epd_\w+)`", text)) == METRICS.keys()


async def test_a_stream_that_fails_after_its_first_token_names_the_worker():
    async with rig() as (client, fleet):
        for fault in (Fault(stream_error=True, after_tokens=1), Fault(drop=True, after_tokens=1)):
            fleet.decoders[0].inject(fault)
            await client.post(chat(stream=True))
        await client.settle()
        total = await scrape(client)
        assert [total("epd_requests_total", status=s) for s in ("200", "500", "502")] == [0, 1, 1]
        assert [total("epd_call_failures_total", cause=c) for c in ("failed", "broken")] == [1, 1]
