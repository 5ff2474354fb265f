"""Which engine each policy picks, and when a request waits for one."""

from collections import Counter

import pytest

from epd_proxy.fleet.pool import pinned_encoder
from epd_proxy.scheduling.events import Answered, Ended, Started
from epd_proxy.scheduling.jobs import SideCall
from epd_proxy.wire.identity import digest
from tests.pipeline.fleets import AGAIN, SCAN, Model, load, name_of, prompt_of, shown
from tests.support import chat, image

TEXT = chat()


def pool_of(weights, policy="affinity"):
    workers = [{"url": f"http://w{i}", "weight": weight} for i, weight in enumerate(weights)]
    return Model("", decode={"workers": workers, "policy": policy}).fleet.decode


def choose(pool, key, release=True):
    job, scheduler = SideCall(pool.engines), pool.dispatcher.scheduler
    job.conversation = lambda: int(digest(str(key))[:16], 16)
    work = scheduler.choose(job, 0).work
    scheduler.apply(Started(work, 0))
    if release:
        scheduler.apply(Ended(work, 0))
    return work.engine.url


def test_a_new_worker_takes_only_its_share():
    four, five = pool_of([1] * 4), pool_of([1] * 5)
    moved = [new for key in range(2000) if (new := choose(five, key)) != choose(four, key)]
    assert set(moved) == {"http://w4"}
    assert len(moved) == pytest.approx(400, rel=0.15)


@pytest.mark.parametrize(
    ("policy", "release"), [("affinity", True), ("round_robin", True), ("least_loaded", False)]
)
def test_weights_set_the_shares(policy, release):
    pool = pool_of([1, 3], policy)
    shares = Counter(choose(pool, key, release) for key in range(2000))
    assert shares["http://w1"] == pytest.approx(1500, rel=0.05)


def test_a_hot_key_spills_at_the_bound_and_an_idle_pool_never():
    pool = pool_of([1] * 4)
    (home,) = {choose(pool, "hot") for _ in range(50)}
    loads = Counter(choose(pool, "hot", release=False) for _ in range(400))
    assert loads[home] == max(loads.values()) == 125


def test_keys_spread_evenly_over_a_large_pool():
    pool = pool_of([1] * 200)
    shares = Counter(choose(pool, key) for key in range(20_000))
    assert len(shares) == 200
    assert 60 < min(shares.values()) <= max(shares.values()) < 140


def test_a_clients_uuid_keeps_its_encoder_from_one_release_to_the_next():
    pool = pool_of([1, 1, 2, 1])
    chosen = [pinned_encoder(pool.up, digest(str(n))) for n in range(24)]
    assert "".join(engine.url[-1] for engine in chosen) == "121132122112103202221220"


@pytest.mark.parametrize(
    ("state", "body", "expected"),
    [
        ("d1:page", AGAIN, "d1"),
        ("d2:page", AGAIN, "d2"),
        ("d2:scan", chat(image(1, 1024), text="And?"), "d2"),
        ("d2:page d2:5000", AGAIN, "d2"),
        ("d2:page d2:100000", AGAIN, "d1"),
        ("d2:page d2:others200", AGAIN, "d1"),
        ("d1:5000", AGAIN, "d2"),
        ("d2:5000", AGAIN, "d1"),
        ("d1:others5", TEXT, "d2"),
        ("d2:others5", TEXT, "d1"),
        ("d1:slow d2:5000", AGAIN, "d2"),
    ],
)
def test_least_work(state, body, expected):
    assert shown(load(Model("d1 d2"), state), body) == expected


@pytest.mark.parametrize("size", [4, 40])
def test_processes_agree_on_a_new_prompt_and_spread_different_ones(size):
    layout = " ".join(f"d{number}" for number in range(size))
    one, other = Model(layout), Model(layout)
    other.fleet.decode.scheduled.turn = 7
    chosen = [[shown(model, chat(text=f"{n}?")) for n in range(60)] for model in (one, other)]
    assert chosen[0] == chosen[1]
    assert len(set(chosen[0])) > size * 0.6


def test_a_large_pool_finds_the_one_worker_that_has_the_prompt():
    layout = " ".join(f"d{number}" for number in range(100))
    assert [shown(load(Model(layout), f"d{n}:page"), AGAIN) for n in (3, 71)] == ["d3", "d71"]


def test_a_restart_empties_the_index():
    model = load(Model("d1 d2"), "d1:page d1:5000")
    model.d1.assume_restarted()
    assert shown(model, AGAIN) == "d2"


@pytest.mark.parametrize(
    ("layout", "state", "ttft", "expected"),
    [
        ("d1", "", 1, "d1"),
        ("d1", "d1:50000", 1, "d1 hold"),
        ("d1 d2", "d1:50000", 1, "d2"),
        ("d1 d2", "d1:50000 d2:90000", None, "d1"),
        ("e1 d1", "e1:50000", 1, "json d1 hold"),
        ("p1 d1", "p1:50000", 1, "p1 d1 hold"),
    ],
)
def test_with_an_objective_a_request_waits_for_room(layout, state, ttft, expected):
    assert shown(load(Model(layout, objective={"ttft": ttft}), state), SCAN) == expected


def with_a_full_holder(body):
    """Only d1 has the prompt cached, but it has no free slot. d2 is idle."""
    model = Model("d1 d2", objective={"ttft": 1})
    model.serve(model.d1, body)
    while not model.d1.engines[0].is_full():
        model.send(model.d1, prompt_of("a", 1), is_stream=False)
    return model


@pytest.mark.parametrize(("words", "expected"), [(400, "d2"), (16_000, "d1 hold")])
def test_a_request_waits_for_its_prefix_only_if_that_is_sooner(words, expected):
    body = chat(text="word " * words)
    assert shown(with_a_full_holder(body), body, now=0.2) == expected


def test_a_request_is_not_held_for_long_beside_an_idle_engine():
    model = with_a_full_holder(body := chat(text="word " * 16_000))
    assert model.scheduler.choose(job := model.job(body), 0.2) is None
    assert not model.tick(0.3)
    assert name_of(model.tick(20)[job].work.engine) == "d2"


def test_with_replicas_the_only_holder_of_a_system_prompt_does_not_get_everything():
    def asked(seed):
        return {
            "messages": [
                {"role": "system", "content": "x" * 300},
                *chat(image(seed, 1024))["messages"],
            ]
        }

    model = Model("d1 d2")
    model.serve(model.d1, asked(0))
    load(model, "d1:others1 d2:others1").tick(0)
    assert model.fleet.decode.scheduled.others == 1
    assert shown(load(model, "d1:2000"), asked(1)) == "d2"


@pytest.mark.parametrize(("tpot", "expected"), [(None, "d1"), (0.1, "d1 hold")])
def test_only_an_objective_for_the_pace_holds_prompts_back_for_streams(tpot, expected):
    model = Model("d1", objective={"ttft": 1, "tpot": tpot})
    work = model.send(model.d1, prompt_of("a", 50_000))
    model.scheduler.apply(Answered(work, work.due))
    assert shown(model, SCAN, now=work.due) == expected


@pytest.mark.parametrize("policy", ["least_work", "affinity", "least_loaded", "round_robin"])
def test_one_requests_items_spread_over_the_encoders_before_any_call_starts(policy):
    model, planned = Model("e1 e2 d1"), {}
    pool = model.scheduler.pools["encode"]
    pool.policy = policy
    works = [
        model.scheduler.choose_encoder(pool.engines, "0", 900, True, planned) for _ in range(4)
    ]
    assert {work.engine for work in works} == {*pool.engines}
    assert sum(planned.values()) == pytest.approx(4 * works[0].seconds)
    assert [engine.open for engine in pool.engines] == [0, 0]
