"""What is said of a fleet, from its workers' facts and its recent counts."""

import time

import pytest

from epd_proxy.config.schema import WorkerConfig
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.telemetry.metrics import with_samples
from epd_proxy.telemetry.snapshots import Failure, Held, Reading, Snapshot, WorkerFacts, merge
from epd_proxy.telemetry.status.reporter import StatusReporter
from epd_proxy.wire.gauges import Load
from tests.support import configured, fleet_of, merged

URL = "http://w:1"
POOLS = {"encode": URL, "prefill": URL, "decode": URL}
CONFIG = configured(
    merged(
        fleet_of(**POOLS),
        {"fleets": {"f": {"api_key": "k", "objective": {"ttft": 2, "tpot": 0.1}}}},
    )
)
SHED, SERVED = ("epd_requests_total", ("/", "429")), ("epd_fleet_requests_total", ("f", "200"))
QUEUED = {"requests": 9, "unanswered": 9, "oldest": 3}
SOON = time.time() + 3600  # It stays recent however long the tests take.
FAILED = {"failures": ((SOON, "The decode worker failed with status 500"),)}
FAILURE = Failure(SOON, "decode", "The decode worker failed with status 500")
LATE = {
    ("epd_first_token_seconds", ("f",)): with_samples("epd_first_token_seconds", None, [4.5] * 5)
}


def snapshot(series=None, held=None, failures=(), **stages):
    workers = {("f", stage, URL): WorkerFacts(**stages.get(stage, {})) for stage in POOLS}
    return Snapshot(series or {}, workers, held or {}, {"f": failures})


def spent(**stages):
    return {("epd_stage_seconds_total", ("f", stage)): took for stage, took in stages.items()}


@pytest.mark.parametrize(
    ("given", "level", "words"),
    [
        (snapshot(), "well", "is well"),
        (snapshot(decode={"state": "reduced", "cause": "returned"}), "well", "is well"),
        (snapshot(decode={"state": "reduced", "cause": "late"}), "degraded", "workers is slow"),
        (snapshot({("epd_fleet_requests_total", ("f", "401")): 5}), "failing", "another api_key"),
        (snapshot({SHED: 5}), "limited", "refused 5 requests in the last 30 s for lack of room"),
        (snapshot({SHED: 5, ("epd_quota_refusals_total", ("a", "q")): 5}), "well", "is well"),
        (
            snapshot({SERVED: 4} | spent(encode=12, decode=99)),
            "limited",
            "by encode: requests take 3.0 s",
        ),
        (snapshot({SERVED: 4} | spent(encode=1, decode=99)), "well", "is well"),
        (snapshot(decode={"requests": 90}), "well", "is well"),
        (snapshot(decode={"streams": 1, "silent_streams": 1}), "well", "is well"),
        (snapshot(decode={"streams": 9, "silent_streams": 3}), "well", "is well"),
        (
            snapshot(decode={"streams": 9, "silent_streams": 5}),
            "limited",
            "by decode: 5 of 9 streams have had no token for 10 s",
        ),
        (snapshot(encode=QUEUED | {"oldest": 0.2}), "well", "is well"),
        (snapshot(prefill={"requests": 1, "unanswered": 1, "oldest": 9}), "well", "is well"),
        (
            snapshot(encode={"requests": 1, "items": 12, "unanswered": 1, "oldest": 3}),
            "limited",
            "limited by encode: 11 media items wait for 1 worker, the oldest for 3.0 s",
        ),
        (
            snapshot(encode=QUEUED, prefill=QUEUED | {"oldest": 8}),
            "limited",
            "by prefill: 8 requests",
        ),
        (
            snapshot(prefill=QUEUED | {"use": 0.9, "front_end_use": 0.9}),
            "limited",
            "the preprocessing of media at prefill: 8 requests wait for 1 worker, the oldest "
            "for 3.0 s. Add encoders, or start these workers with a higher --api-server-count.",
        ),
        (snapshot(prefill=QUEUED | {"use": 1, "front_end_use": 0.7}), "limited", "by prefill: 8"),
        (snapshot(held={("f", "decode"): Held(5, 4)}), "limited", "by decode: 5 requests wait"),
        (
            snapshot(decode={"requests": 9, "oldest": 3, "reading": Reading(4, 5, 0.99, None)}),
            "limited",
            "5 requests wait for 1 worker, the oldest for 3.0 s, and the KV cache is full",
        ),
        (snapshot(decode={"reading": Reading(4, 0, 0.1, 0.25)}), "limited", "a token takes 250 ms"),
        (
            snapshot(LATE | spent(encode=3, prefill=9, stream=99)),
            "limited",
            "by prefill: 100% of first tokens miss",
        ),
        (snapshot(LATE | spent(fetch=9, decode=1)), "limited", "by media downloads"),
        (
            snapshot({("epd_queued", ()): 3}),
            "limited",
            "The proxy's own limits are reached: 3 requests wait",
        ),
        (
            snapshot(
                {
                    ("epd_fleet_requests_total", ("f", "502")): 4,
                    ("epd_fleet_requests_total", ("f", "200")): 4,
                    ("epd_call_failures_total", ("f", "decode", URL, "failed")): 8,
                    ("epd_call_failures_total", ("f", "encode", URL, "failed")): 20,
                },
                failures=[FAILURE, FAILURE, Failure(SOON, "encode", "A stray error")],
                decode=FAILED,
            ),
            "failing",
            "failing 50% of its requests at decode: the decode worker failed with status 500",
        ),
        (
            snapshot(
                {("epd_call_failures_total", ("f", "decode", URL, "failed")): 8}, decode=FAILED
            ),
            "degraded",
            "1 of 1 decode workers is failing",
        ),
        (
            snapshot(
                {
                    ("epd_fleet_requests_total", ("f", "502")): 4,
                    ("epd_call_failures_total", ("f", "decode", URL, "failed")): 1,
                },
                failures=[FAILURE._replace(at=time.time() - 60)],
                decode={"failures": ((time.time() - 60, "The decode worker dropped it"),)},
            ),
            "failing",
            "they got status 502",
        ),
        (snapshot({("epd_fleet_requests_total", ("f", "400")): 99}), "well", "is well"),
        (
            snapshot(prefill={"state": "reduced", "reason": "it is frozen", "cause": "frozen"}),
            "failing",
            "is stuck at prefill: it is frozen",
        ),
        (
            snapshot(decode={"state": "draining"}, encode=QUEUED),
            "down",
            "no decode worker is in service (it is draining)",
        ),
    ],
)
def test_the_verdict(given, level, words):
    report = StatusReporter(0).report(CONFIG, given, 10)
    assert (report["level"], words in report["summary"]) == (level, True), report["summary"]


def test_a_queue_that_is_spread_over_processes_is_seen():
    one = snapshot(encode={"requests": 1, "items": 1, "unanswered": 1, "oldest": 3})
    levels = [StatusReporter(0).report(CONFIG, merge([one] * n), 10)["level"] for n in (1, 4)]
    assert levels == ["well", "limited"]


def test_history_has_rates_and_percentiles_of_the_last_quarter_hour():
    reporter, name = StatusReporter(0), "epd_first_token_seconds"
    for step in range(1, 200):
        series = {
            ("epd_fleet_requests_total", ("f", "200")): 50 * step,
            ("epd_fleet_requests_total", ("f", "503")): 5 * step,
            (name, ("f",)): with_samples(name, None, ([0.09] * 8 + [1.2] * 2) * step),
        }
        reporter.sample(CONFIG, snapshot(series), 5 * step)
    history = reporter.report(CONFIG, snapshot(series), 1000)["fleets"][0]["history"]
    assert {len(values) for values in history.values()} == {180}
    assert (set(history["requests"]), set(history["failed"])) == ({11}, {1})
    assert (0.08 < history["ttft_p50"][0] < 0.1, 1 < history["ttft_p90"][0] < 1.5) == (True, True)


def test_one_worker_with_a_queue_is_no_lack_of_capacity():
    given = snapshot(decode=QUEUED)
    given.workers.update({("f", "decode", f"http://{n}"): WorkerFacts() for n in "ab"})
    summary = StatusReporter(0).report(CONFIG, given, 10)["summary"]
    assert f"1 of 3 decode workers is behind ({URL} has kept" in summary


def test_a_first_token_in_the_objectives_own_bucket_is_no_miss():
    config = configured(merged(fleet_of(**POOLS), {"fleets": {"f": {"objective": {"ttft": 4.8}}}}))
    assert StatusReporter(0).report(config, snapshot(LATE), 10)["level"] == "well"


def test_a_pace_that_no_number_of_workers_could_keep_asks_for_no_more():
    reporter, given = (
        StatusReporter(0),
        snapshot(decode={"requests": 1, "reading": Reading(1, 0, 0.01, 0.5)}),
    )
    for step in range(1, 30):
        reporter.sample(CONFIG, given, 5 * step)
    assert reporter.metrics(CONFIG, given)["epd_pool_workers_wanted", ("f", "decode")] == 1


@pytest.mark.parametrize(
    ("pace", "usual", "words"),
    [
        (1, 0.02, "is limited by decode: a token takes 1.0 s, against a usual 20 ms"),
        (1, 0.9, "is well"),
        (0.05, 0.005, "is well"),
    ],
)
def test_without_an_objective_a_worker_is_judged_by_its_usual_pace(pace, usual, words):
    given = snapshot(decode={"requests": 92, "reading": Reading(92, 0, 0.5, pace, usual)})
    report = StatusReporter(0).report(configured(fleet_of(**POOLS)), given, 10)
    assert words in report["summary"]
    assert report["fleets"][0]["pools"][-1]["is_full"] is ("limited" in words)


def test_a_queue_does_not_hide_a_dead_worker():
    given = snapshot(decode=QUEUED)
    given.workers["f", "encode", "http://dead"] = WorkerFacts("ejected", "it is gone")
    summary = StatusReporter(0).report(CONFIG, given, 10)["summary"]
    assert summary.endswith("3.0 s. Also, 1 of 2 encode workers is down (it is gone).")


@pytest.mark.parametrize("first_look", [0, 25])
def test_the_usual_pace_is_learned_from_requests_that_no_reading_saw_running(first_look):
    worker = WorkerState("f", "decode", WorkerConfig(url=URL), 0, print)
    for now in range(first_look, 26, 5):
        worker.take_load(Load(0, 0, None, 20 * now, gap_seconds=0.4 * now), now)
    for now in range(26, 60):
        worker.take_load(Load(20, 0, None, 20 * now, gap_seconds=10 + 20 * (now - 25)), now)
    worker.take_load(worker.reading[1], 59.5)  # No token has come since.
    reading = worker.fresh_reading(60)
    assert (reading.token_seconds, reading.usual_token_seconds) == pytest.approx((1, 0.02), 0.1)


def test_short_requests_that_each_reading_happens_to_meet_do_not_look_slow():
    worker = WorkerState("f", "decode", WorkerConfig(url=URL), 0, print)
    for now in range(1, 9):
        worker.take_load(Load(1, 0, None, 20 * now, gap_seconds=0.4 * now), now)
    assert worker.fresh_reading(9).token_seconds == pytest.approx(0.02)
