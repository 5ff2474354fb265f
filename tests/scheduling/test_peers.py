"""What one scheduler makes of another's news, which may be lost, late or repeated."""

import pytest
from msgspec import msgpack

from epd_proxy.scheduling.events import Answered, Ended, Heard, Recalled
from epd_proxy.scheduling.memory import Memory, memory_of
from epd_proxy.scheduling.news import SUMMARY_SECONDS, Journal, News
from epd_proxy.scheduling.peers import SILENT_SECONDS
from epd_proxy.tenants.directory import Tenant
from tests.pipeline.fleets import AGAIN, SCAN, Model, load, prompt_of, shown
from tests.scheduling.test_score import queued, tiny_calls
from tests.support import chat


def pair(layout="d1 d2", **fleet):
    models = [Model(layout, **fleet) for _ in range(2)]
    for model in models:
        model.scheduler.journal = Journal()
        model.tenants = {"t": model.tenant, "u": Tenant("u")}
    return models


def news_of(model, now):
    return msgpack.decode(msgpack.encode(model.scheduler.journal.take(now)), type=News)


def hear(model, news, now):
    model.scheduler.apply(Heard("other", news, now, model.tenants))


def opened(model):
    return [engine.open for engine in model.fleet.decode.engines]


@pytest.mark.parametrize("worker", ["d1", "d2"])
def test_a_prompt_follows_the_other_replicas(worker):
    ours, theirs = pair()
    hear(ours, news_of(load(theirs, f"{worker}:page"), 0), 0)
    assert (shown(ours, AGAIN), opened(ours)) == (worker, [0, 0])


def test_a_summary_repairs_a_lost_start_and_a_lost_end():
    ours, theirs = pair()
    first = theirs.send(theirs.d1, prompt_of("a"))
    hear(ours, repeated := news_of(theirs, 0), 0)
    theirs.scheduler.apply(Ended(first, 0.1))
    theirs.scheduler.apply(Answered(theirs.send(theirs.d2, prompt_of("b"), 0.1), 0.2))
    news_of(theirs, 0.2)
    assert opened(ours) == [1, 0]
    hear(ours, news_of(theirs, SUMMARY_SECONDS), SUMMARY_SECONDS)
    hear(ours, repeated, SUMMARY_SECONDS)
    assert opened(ours) == [0, 1]
    assert not ours.d2.engines[0].unread
    assert ours.d2.load == 0, "a drain counts each process's own calls"


def test_a_silent_peers_load_expires():
    ours, theirs = pair()
    hear(ours, news_of(load(theirs, "d1:9000"), 0), 0)
    ours.tick(SILENT_SECONDS / 2)
    assert opened(ours) == [1, 0]
    ours.tick(SILENT_SECONDS * 2)
    assert opened(ours) == [0, 0]


def test_late_news_keeps_its_times_whatever_the_clocks_say():
    ours, theirs = pair()
    work = theirs.send(theirs.d1, prompt_of("a"), 5)
    hear(ours, news_of(theirs, 5), 1005)
    (mirrored,) = ours.d1.engines[0].unread
    theirs.scheduler.apply(Answered(work, 5.2))
    hear(ours, news_of(theirs, 5.3), 1006)
    assert mirrored.answered_at - mirrored.sent_at == pytest.approx(0.2, abs=0.01)


def contest(their_priority, our_priority=0):
    """Both replicas have a request that waits for the only engine. Ours came later."""
    ours, theirs = pair("d1", objective={"ttft": 100})
    for model in (ours, theirs):
        for name, priority in (("t", our_priority), ("u", their_priority)):
            tenant = model.tenants[name]
            tenant.config = tenant.config.model_copy(update={"priority": priority})
    running, theirs.tenant = tiny_calls(ours, ours.d1, 2), theirs.tenants["u"]
    hear(theirs, news_of(ours, 0), 0)
    queued(theirs, chat())
    theirs.tick(0)
    hear(ours, news_of(theirs, 0), 0)
    return ours, queued(ours, chat()), running


@pytest.mark.parametrize(("their_priority", "goes"), [(-1, False), (1, True)])
def test_a_free_slot_is_left_to_a_higher_priority_elsewhere(their_priority, goes):
    ours, job, running = contest(their_priority)
    ours.scheduler.apply(Ended(running[0], 0.01))
    assert (job in ours.tick(0.01)) == goes


def test_a_claim_that_is_not_renewed_lapses():
    ours, job, running = contest(-1)
    ours.scheduler.apply(Ended(running[0], 0.01))
    assert job in ours.tick(0.5)


def test_no_claim_keeps_an_engine_idle():
    ours, job, running = contest(-1)
    for work in running:
        ours.scheduler.apply(Ended(work, 0.01))
    assert job not in ours.tick(0.02)
    assert job in ours.tick(0.08)


def test_a_call_that_is_known_only_from_a_summary_leaves_no_debt():
    ours, theirs = pair()
    work = theirs.send(theirs.d1, prompt_of("a"))
    news_of(theirs, 0)
    hear(ours, news_of(theirs, 1), 1)
    ours.send(ours.d1, prompt_of("b", 10), 1)
    theirs.scheduler.apply(Ended(work, 1.1))
    hear(ours, news_of(theirs, 1.1), 1.1)
    assert ours.d1.engines[0].tokens == pytest.approx(10, abs=1)


def test_a_claim_keeps_no_engine_that_its_process_lacks():
    (theirs, _), (ours, _) = pair("d1", objective={"ttft": 100}), pair(objective={"ttft": 100})
    tiny_calls(theirs, theirs.d1, 2)
    queued(theirs, chat())
    theirs.tick(0)
    tiny_calls(ours, ours.d2, 1)
    hear(ours, news_of(theirs, 0), 0)
    job = queued(ours, chat(text="A longer question. " * 9))
    assert ours.tick(0.01)[job].work.engine.worker is ours.d2


def test_requests_that_await_the_same_engines_make_one_claim():
    ours, theirs = pair(objective={"ttft": 100})
    tiny_calls(load(theirs, "d1:page"), theirs.d1, 2)
    for _ in range(8):
        queued(theirs, AGAIN)
    theirs.tick(0)
    hear(ours, news_of(theirs, 0), 0)
    assert (len(theirs.scheduler.queue.waiters), len(ours.scheduler.queue.claims)) == (8, 1)


def test_load_is_shared_where_only_a_bypass_depends_on_it():
    ours, theirs = pair("e1 d1", encode={"bypass": "auto"})
    hear(ours, news_of(load(theirs, "e1:90000"), 0), 0)
    assert shown(ours, SCAN) == shown(theirs, SCAN) == "d1 encode:backlog"


def test_a_newcomer_gets_the_prefixes_in_the_order_of_their_use():
    ours, theirs = pair()
    for letter in "aba":
        theirs.send(theirs.d1, prompt_of(letter))
    memory = msgpack.encode(memory_of(theirs.scheduler.pools))
    ours.scheduler.apply(Recalled(msgpack.decode(memory, type=Memory)))
    assert [*ours.d1.engines[0].index.blocks] == [*theirs.d1.engines[0].index.blocks] != []
