"""For each constant of the score, a situation that is decided wrongly without it.

Until an engine shows otherwise, 1,000 tokens take it about 0.1 s, and its streams need twice that
to make up for them. The page has 5,000 tokens.
"""

import math

import pytest

from epd_proxy.scheduling import score
from epd_proxy.scheduling.engines import FIRST_LIMIT
from epd_proxy.scheduling.events import Answered, Configured, Ended
from epd_proxy.scheduling.jobs import Plan
from epd_proxy.tenants.directory import Tenant
from tests.pipeline.fleets import AGAIN, PAGE, Model, load, prompt_of, shown
from tests.support import chat

BYPASS = {"bypass": "auto"}
NEARLY = 0.9  # A limit is tested with this much of the whole room in use.
ROWS = []


def row(constant, neutral, right, wrong):
    """The situation is decided `right`, and `wrong` when the constant has its `neutral` value."""

    def add(situation):
        ROWS.append(pytest.param(situation, constant, neutral, right, wrong, id=constant))
        return situation

    return add


def one_engine(ttft, queue_seconds):
    model = Model("d1", objective={"ttft": ttft})
    objective = model.fleet.config.objective
    model.scheduler.apply(
        Configured(objective, queue_seconds, has_rivals=False, reads_metrics=True)
    )
    return model


def tiny_calls(model, worker, count, now=0):
    return [model.send(worker, prompt_of("a", 1), now) for _ in range(count)]


def streams(model, worker, count, now=0):
    works = tiny_calls(model, worker, count, now)
    for work in works:
        model.scheduler.apply(Answered(work, now + 0.05))
    return works


def queued(model, body, now=0):
    job = model.job(body)
    assert model.scheduler.choose(job, now) is None
    return job


def leaves_when_there_is_just_room(model, job):
    now = model.d1.engines[0].busy_until - NEARLY * score._BACKLOG_PART * model.scheduler.ttft
    return "go" if job in model.tick(now) else "hold"


def first_to_leave(pages, *times):
    """Some pages are queued ahead of a small request, and then one leaves at each time."""
    model = one_engine(ttft=100, queue_seconds=12)
    running = tiny_calls(model, model.d1, FIRST_LIMIT)
    names = {queued(model, AGAIN): "page" for _ in range(pages)}
    names[queued(model, chat(), now=0.5)] = "small"
    for work in running:
        model.scheduler.apply(Ended(work, 1))
    return " ".join(names[next(model.scheduler.tick(now))[0]] for now in times)


def after_taking_in_much(cache_tokens):
    model = Model("d1 d2")
    for worker in (model.d1, model.d2):
        model.measure(worker, 0, cache_tokens=cache_tokens)
    model.serve(model.d1, chat(text="Other " * 60_000))
    load(model, "d1:page").tick(0)
    return shown(model, AGAIN)


@row("score._WORK_WEIGHT", 1, "d1", "d2")
def a_cached_prefix_is_worth_a_longer_wait_than_it_saves():
    return shown(load(Model("d1 d2"), "d1:page d1:7000"), AGAIN)


@row("score._MOST_DELAYED", 0, "d1", "d2")
def it_is_worth_more_while_many_requests_are_held():
    model = load(Model("d1 d2"), "d1:page d1:30000")
    for _ in range(60):
        model.scheduler.queue.add(model.job(chat()), Plan(None), 1, 0)
    return shown(model, AGAIN)


@row("score._STALL_WEIGHT", 0, "d2", "d1")
def streams_that_a_prompt_has_just_stalled_are_spared_the_next():
    model = Model("d1 d2")
    streams(model, model.d2, 5)
    work = model.send(model.d1, prompt_of("z", 9000))
    model.scheduler.apply(Answered(work, work.due))
    return shown(model, AGAIN, now=work.due)


@row("score._CROWD", math.inf, "d2", "d1")
def a_prefix_that_draws_a_crowd_is_copied():
    model = load(Model("d1 d2"), "d1:page")
    streams(model, model.d1, 40)
    return shown(model, AGAIN, now=1)


def test_a_full_engine_with_few_requests_does_not_make_the_others_look_crowded():
    model = load(Model("d1 d2 d3"), "d1:page")
    for worker, count in ((model.d1, 40), (model.d2, 35), (model.d3, 3)):
        streams(model, worker, count)
    model.d3.engines[0].limit = 3
    assert shown(model, AGAIN, now=1) == "d1"


@pytest.mark.parametrize(("asked_after", "limit"), [(0.05, None), (0.5, 5)])
def test_a_call_that_waits_only_for_the_current_step_sets_no_limit(asked_after, limit):
    model = Model("d1")
    streams(model, model.d1, 5)
    (work,) = tiny_calls(model, model.d1, 1, now=1)
    model.measure(model.d1, work.due + asked_after, running=5, waiting=1)
    assert model.d1.engines[0].limit == limit


@row("score._INTAKE_WEIGHT", 0, "d2", "d1")
def a_prefix_does_not_draw_to_a_cache_that_takes_in_everything():
    return after_taking_in_much(cache_tokens=100_000)


@row("readings._FREE_INTAKE", 0, "d1", "d2")
def it_still_draws_while_that_cache_is_nearly_empty():
    return after_taking_in_much(cache_tokens=2_000_000)


@row("readings._SPARE_INTAKE", math.inf, "unused", "used")
def a_prefix_that_several_engines_share_is_copied_to_a_cache_that_goes_to_waste():
    model = Model("d1 d2 d3 d4 d5 d6")
    for worker in (model.d1, model.d2, model.d3, model.d4, model.d5):
        model.measure(worker, 0, cache_tokens=100_000)
        model.serve(worker, chat(text="Other " * 50_000))
        model.serve(worker, chat(text=PAGE))
    model.tick(0)
    return "unused" if shown(model, AGAIN) == "d6" else "used"


@pytest.mark.parametrize("cache_tokens", [0, 100, 1e12])
def test_a_cache_that_never_fills_does_not_draw_every_request(cache_tokens):
    model = Model("d1 d2 d3 d4 d5 d6")
    model.measure(model.d6, 0, cache_tokens=cache_tokens)
    for worker in (model.d1, model.d2, model.d3, model.d4, model.d5):
        model.measure(worker, 0, cache_tokens=100_000)
        model.serve(worker, chat(text="Other " * 50_000))
        model.serve(worker, chat(text=PAGE))
    chosen = []
    for number in range(30):
        model.tick(number)
        chosen.append(shown(model, body := chat(text=f"{PAGE}{number}")))
        model.serve(getattr(model, chosen[-1]), body)
    assert chosen.count("d6") < 15


def test_calls_that_are_given_up_cannot_make_the_index_grow_for_ever():
    model = Model("d1 d2")
    model.measure(model.d1, 0, cache_tokens=10_000)
    for work in [model.send(model.d1, prompt_of(f"{n:03}")) for n in range(100)]:
        model.scheduler.apply(Ended(work, 1))
    assert model.d1.engines[0].index.tokens <= 10_000


@row("score._CACHED_BY_OTHERS", 0, "home", "elsewhere")
def a_prompt_waits_a_little_where_other_replicas_would_have_sent_it():
    model = Model("d1 d2")
    for worker in (model.d1, model.d2):
        model.measure(worker, 0, running=4)
    model.tick(0)
    home = shown(model, AGAIN)
    return "home" if shown(load(model, f"{home}:3000"), AGAIN) == home else "elsewhere"


def test_of_two_engines_with_the_prefix_the_one_with_a_free_slot_is_better():
    model, body = Model("d1 d2 d3", objective={"ttft": 100}), chat(text=PAGE * 3)
    for worker in (model.d1, model.d2):
        model.serve(worker, body)
    tiny_calls(model, model.d1, FIRST_LIMIT)
    assert shown(load(model, "d2:200"), body) == "d2"


def test_text_that_overtakes_a_long_prompt_does_not_clear_the_backlog():
    model = load(Model("d1", objective={"ttft": 2}), "d1:20000")
    model.finish(model.send(model.d1, prompt_of("a", 1)), 0.05)
    assert shown(model, chat(), now=0.1) == "d1 hold"


@row("score._BACKLOG_PART", 1, "d1 hold", "d1")
def a_request_is_held_well_before_the_backlog_would_make_it_late():
    return shown(load(Model("d1", objective={"ttft": 2}), "d1:12000"), chat())


@row("score._BURST_PART", 1e3, "d1 hold", "d1")
def a_request_is_held_while_the_streams_are_far_behind_their_pace():
    return shown(load(Model("d1", objective={"ttft": 100, "tpot": 0.1}), "d1:20000"), chat())


@row("score._LEAST_BURST", 0, "d1", "d1 hold")
def a_large_prompt_need_not_wait_for_the_streams_to_catch_up_wholly():
    model = load(Model("d1", objective={"ttft": 100, "tpot": 0.1}), "d1:100")
    return shown(model, chat(text=PAGE * 3))


@row("score._SECOND_PART", 1, "hold", "go")
def a_tenant_with_a_queue_leaves_room_for_another():
    model = Model("d1", objective={"ttft": 20})
    shown(model, chat())
    model.tenant = Tenant("eager")
    queued(load(model, "d1:50000"), chat())
    return leaves_when_there_is_just_room(model, queued(model, chat()))


@row("score._LATE_BACKLOG", 1, "hold", "go")
def a_late_request_leaves_room_for_timely_ones():
    model = load(one_engine(ttft=2, queue_seconds=600), "d1:50000")
    return leaves_when_there_is_just_room(model, queued(model, chat()))


@row("score._BYPASS_PART", 1, "p1 d1", "d1 prefill:backlog")
def a_bypass_leaves_room_for_requests_that_have_no_other_way():
    model = Model("p1 d1", prefill=BYPASS)
    model.send(model.d1, prompt_of("z", 20_000), is_stream=False)
    (engine,) = model.d1.engines
    now = engine.stalled_until - NEARLY * score._BURST_PART * engine.pool.costs.answer_seconds
    model.send(model.p1, prompt_of("z", 20_000), now)
    return shown(model, chat(), now=now)


@row("stages._BACKED_UP_PART", 0, "p1 d1", "d1 prefill:backlog")
def a_short_backlog_is_no_reason_to_skip_a_stage():
    return shown(load(Model("p1 d1", prefill=BYPASS, objective={"ttft": 10}), "p1:2000"), AGAIN)


def after_calls_that_took(took):
    """The pool has learned that a call takes 0.02 s, and with 1,000 tokens this long."""
    model = Model("d1 d2")
    for tokens, seconds in [(1000, took), (1, 0.02)] * 200:
        model.fleet.decode.scheduled.costs.learn_call((tokens, 0, 0, 0), 0, (0, 0, 0), seconds, 0)
    return model


@row("costs._OPEN_TOKENS", 0, "d2", "d1")
def many_streams_weigh_more_than_one_short_prompt():
    model = after_calls_that_took(0.3)
    streams(model, model.d1, 30)
    model.send(model.d2, prompt_of("z", 500), 1)
    return shown(model, chat(), now=1)


@row("costs._OPEN_PART", 0, "d2", "d1")
def many_streams_weigh_more_than_a_little_slowness_where_prefill_is_free():
    model = after_calls_that_took(0.02)
    streams(model, model.d1, 20)
    model.d2.engines[0].set_lag(0.9)
    return shown(model, chat(), now=1)


@row("engines._PACE_MARGIN", 1, "d1 hold", "d1")
def streams_that_only_just_keep_their_pace_have_little_time_for_prompts():
    model = Model("d1", objective={"ttft": 100, "tpot": 0.1})
    streams(model, model.d1, 20)
    for now in range(1, 50):
        model.measure(model.d1, now, running=20, output_tokens=now * 20 / 0.085)
    model.send(model.d1, prompt_of("z", 250), 50)
    return shown(model, chat(), now=50)


@row("engines._REST_SECONDS", 0, "d1 hold", "d1")
def an_engine_that_was_just_full_is_not_tried_with_one_more():
    model = Model("d1", objective={"ttft": 100})
    running, waiting = streams(model, model.d1, 8), tiny_calls(model, model.d1, 2)
    model.measure(model.d1, 1, running=8, waiting=2)
    for work in (*waiting, running[0]):
        model.scheduler.apply(Ended(work, 1))
    streams(model, model.d1, 1, now=1.1)
    return shown(model, chat(), now=1.2)


@row("engines._NOISE", 0, "d1", "d2")
def a_slightly_slower_engine_that_is_idle_beats_a_busy_one():
    model = Model("d1 d2")
    for now in range(40):
        for worker, seconds in ((model.d1, 0.11), (model.d2, 0.1)):
            model.finish(model.send(worker, prompt_of(f"{now:02}", 250), now), now + seconds)
    tiny_calls(model, model.d2, 4, now=40)
    return shown(model, AGAIN, now=40)


@row("queue._LIGHT_WORK", 100, "small", "page")
def the_oldest_does_not_jump_early_while_much_else_waits():
    return first_to_leave(8, 6)


@row("queue._LAST_CALL", math.inf, "page", "small")
def the_oldest_jumps_before_it_would_be_refused():
    return first_to_leave(8, 8)


@row("queue._OVERLOAD_WORK", math.inf, "small", "page")
def the_oldest_does_not_jump_a_queue_that_cannot_be_cleared():
    return first_to_leave(30, 8)


@row("queue._AGED_PART", 1e9, "page small", "page page")
def one_jump_of_the_queue_is_not_followed_at_once_by_another():
    return first_to_leave(2, 8, 8.3)


def test_a_late_request_goes_on_waiting_for_its_prefix():
    model = Model("d1 d2", objective={"ttft": 1})
    load(model, "d1:page")
    streams(model, model.d2, 1)
    tiny_calls(model, model.d1, 4)
    job = queued(model, AGAIN)
    job.arrived_at, job.is_late = -100, True
    assert job not in model.tick(0.05)
    job.aged_at = -50
    assert job in model.tick(0.06)


@pytest.mark.parametrize(("situation", "constant", "neutral", "right", "wrong"), ROWS)
def test_each_constant_decides_something(monkeypatch, situation, constant, neutral, right, wrong):
    assert situation() == right
    monkeypatch.setattr(f"epd_proxy.scheduling.{constant}", neutral)
    assert situation() == wrong
