"""What one scheduler makes of another's news, which may be lost, late or repeated."""

import pytest
from msgspec import msgpack

from epd_proxy.scheduling.events import Answered, Ended, Heard
from epd_proxy.scheduling.news import SUMMARY_SECONDS, Journal, News
from epd_proxy.scheduling.peers import SILENT_SECONDS
from epd_proxy.tenants.directory import Tenant
from tests.pipeline.fleets import AGAIN, Model, load, prompt_of, shown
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
