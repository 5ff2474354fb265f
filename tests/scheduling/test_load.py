"""What is learned of an engine's load, from our calls and from its metrics."""

import pytest

from epd_proxy.scheduling.events import Answered, Ended, Measured, Restarted
from epd_proxy.wire.gauges import Gauges
from tests.pipeline.fleets import Model, prompt_of, shown
from tests.support import chat


def one_engine(**objective):
    model = Model("d1", objective=objective)
    return model, model.d1.engines[0]


def test_work_that_fails_leaves_no_trace():
    model, engine = one_engine()

    def state():
        load = (engine.open, engine.work, engine.tokens)
        return engine.backlog(0), engine.stalled_until, engine.index.tokens, *load

    model.send(model.d1, prompt_of("a"))
    before = state()
    model.scheduler.apply(Ended(model.send(model.d1, prompt_of("b", 9000)), 0))
    assert state() == pytest.approx(before)


def test_the_index_is_no_larger_than_the_cache_and_drops_the_oldest():
    (model, engine), prompts = one_engine(), [prompt_of(letter) for letter in "abcd"]
    model.measure(model.d1, 0, cache_tokens=2500)
    for each in [*prompts, prompt_of("z", 3000)]:
        model.finish(model.send(model.d1, each), 1)
    cached = [each.ends[engine.index.cached(each.hashes)] for each in prompts]
    assert cached == pytest.approx([0, 500, 1000, 1000], abs=70)


@pytest.mark.parametrize(
    ("counter", "count", "is_kept"),
    [
        ("output_tokens", 600, True),
        ("output_tokens", 400, False),
        ("prompt_tokens", 600, True),
        ("prompt_tokens", 400, False),
    ],
)
def test_counters_that_fall_show_a_restart(counter, count, is_kept):
    model, engine = one_engine()
    model.measure(model.d1, 0, running=0, **{counter: 500})
    model.finish(model.send(model.d1, prompt_of("a")), 0.5)
    model.measure(model.d1, 1, running=0, **{counter: count})
    assert bool(engine.index.tokens) == is_kept


def test_other_senders_load_is_seen_and_then_forgotten():
    model, engine = one_engine()
    model.scheduler.apply(Measured(engine, Gauges(running=9, waiting=3), 0, 0, open=2))
    model.tick(1)
    assert (engine.foreign, engine.pool.others) == (10, 1)
    model.tick(60)
    assert (engine.foreign, engine.pool.others) == (0, 0)


def test_an_engine_that_is_slow_is_known_for_it_until_the_evidence_is_old():
    model, now = Model("d1 d2 d3 d4"), 0
    model.tick(now)
    for number in range(100):
        for worker, seconds in zip(model.fleet.decode.up, (0.15, 0.15, 0.15, 0.9), strict=True):
            work = model.send(worker, prompt_of(f"{number:02}", 500), now)
            model.finish(work, now := now + seconds)
    quick, *_, slow = model.fleet.decode.engines
    assert slow.slowness > 2.5 * quick.slowness
    model.tick(now + 120)
    assert slow.slowness == 1


@pytest.mark.parametrize("is_stream", [True, False])
@pytest.mark.parametrize(
    ("waiting", "ended", "expected"),
    [(0, 0, "d1"), (10, 0, "d1 hold"), (10, 10, "d1 hold"), (10, 11, "d1")],
)
def test_requests_that_keep_waiting_there_show_that_it_is_full(is_stream, waiting, ended, expected):
    model, _ = one_engine(ttft=100)
    works = [model.send(model.d1, prompt_of("a", 1), 0, is_stream) for _ in range(8 + waiting)]
    for work in works[:8] if is_stream else ():
        model.scheduler.apply(Answered(work, 0.05))
    for now in (1, 2, 3):
        model.measure(model.d1, now, running=8, waiting=waiting, output_tokens=400 * now)
    for work in works[::-1][:ended]:
        model.scheduler.apply(Ended(work, 3))
    assert shown(model, chat(), now=3) == expected


def test_slower_streams_leave_less_time_for_prompts():
    def share(seconds_per_token):
        model, engine = one_engine(tpot=0.1)
        for _ in range(10):
            model.scheduler.apply(Answered(model.send(model.d1, prompt_of("a", 1)), 0.05))
        for now in range(1, 30):
            model.measure(model.d1, now, running=10, output_tokens=now * 10 / seconds_per_token)
        return engine.prefill_share()

    assert share(0.02) > share(0.05) > share(0.2) > 0


def test_a_prompt_that_was_far_quicker_than_expected_is_not_paid_for():
    model, engine = one_engine()
    model.scheduler.apply(Answered(model.send(model.d1, prompt_of("a", 200_000)), 0.1))
    assert (engine.backlog(0.1), engine.stalled_until) == pytest.approx((0, 0.2))


def test_a_hang_up_leaves_the_prefix_that_a_later_request_shares():
    (model, engine), shared = one_engine(), prompt_of("a")
    first = model.send(model.d1, shared)
    model.send(model.d1, shared)
    model.scheduler.apply(Ended(first, 0))
    assert engine.index.cached(shared.hashes) == len(shared.hashes)


def test_calls_that_never_wait_here_keep_no_request_out():
    model, _ = one_engine(ttft=100)
    for _ in range(12):
        model.send(model.d1, None)
    assert shown(model, chat()) == "d1"


def test_a_worker_without_metrics_gets_no_limit_from_a_restart():
    model, engine = one_engine(ttft=100)
    model.measure(model.d1, 0)
    model.scheduler.apply(Restarted(engine))
    for _ in range(12):
        model.send(model.d1, prompt_of("a", 1), is_stream=False)
    assert shown(model, chat()) == "d1"


def test_one_slow_call_does_not_close_an_encoder():
    model = Model("e1 d1", objective={"ttft": 1})
    model.send(model.e1, prompt_of("a", 100))
    model.measure(model.e1, 5, running=1)
    model.tick(5)
    assert model.e1.engines[0].backlog(5) == 0


def test_prompts_get_less_time_while_streams_are_seen_to_be_too_slow():
    model, engine = one_engine(tpot=0.1)
    model.scheduler.apply(Answered(model.send(model.d1, prompt_of("a", 1)), 0.05))
    for now in range(1, 20):
        model.measure(model.d1, now, running=1, output_tokens=now * 5)
    assert engine.pool.trust < 0.7
    for now in range(20, 100):
        model.measure(model.d1, now, running=1, output_tokens=now * 50)
    assert engine.pool.trust == 1


@pytest.mark.parametrize(("pace", "step"), [(0.2, 0.06), (0.05, 0.06), (0.032, 0.04), (1e-4, 0.03)])
def test_the_streams_measured_pace_lowers_the_estimate_of_a_step(pace, step):
    model, engine = one_engine()
    model.send(model.d1, prompt_of("a", 400_000))
    model.measure(model.d1, 1, running=1, output_tokens=10)
    model.measure(model.d1, 2, running=1, output_tokens=10 + 1 / pace)
    assert engine.step() == pytest.approx(step, rel=0.02)
    model.scheduler.apply(Measured(engine, None, 3, 3, open=1))
    assert engine.step() == pytest.approx(0.06, rel=0.02)


@pytest.mark.parametrize(
    ("found_full", "rest"),
    [([4], 2), ([4, 4], 4), ([4, 4, 4], 8), ([4, 4, 4, 4], 8), ([9, 9, 9, 4], 2)],
)
def test_a_higher_limit_is_tried_less_often_while_the_limit_stays_the_same(found_full, rest):
    _, engine = one_engine()
    for number, running in enumerate(found_full):
        engine.was_full(running, now := 10 * number)
    engine.has_run(5, now + rest - 0.1)
    assert engine.limit == 4
    engine.has_run(4, now + rest + 0.1)
    assert engine.limit == 5
