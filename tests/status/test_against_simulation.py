"""The page's verdict, on modelled fleets in which the fault is known."""

import random
from dataclasses import replace

import pytest

from bench.simulation.mixes import MIXES
from bench.simulation.scenarios import CARDS, Scenario
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.synthetic import sessions_of
from epd_proxy.planning.traffic import Replayed
from epd_proxy.planning.trial import Settings, Trial
from epd_proxy.scheduling.events import Answered, Started
from epd_proxy.scheduling.use import Use
from epd_proxy.telemetry.metrics import with_samples
from epd_proxy.telemetry.snapshots import Held, Snapshot, WorkerFacts
from epd_proxy.telemetry.status.reporter import StatusReporter
from epd_proxy.wire.gauges import Load

BEGINS_AT, LOOKS_AT, SLOWDOWN = 15, 30, 30
SLOWED = {
    "encode": ("encode_item", "picture_megapixel", "picture_pair"),
    "prefill": ("prefill_token", "attention_pair"),
    "decode": ("step", "decode_sequence", "context_token"),
    "preprocessing": ("front_end_token",),
}


def slow_down(model, names):
    costs = model.card.costs
    slower = costs._replace(**{name: SLOWDOWN * getattr(costs, name) for name in names})
    model.card = replace(model.card, costs=slower)
    if hasattr(model, "batch"):
        model.batch._timing = model.card.timing()


def snapshot_of(trial, uses, now):
    """What `Observer` reads from calls and metrics is here read from the models."""
    workers, held, fleet = {}, {}, trial.proxy.fleet
    for pool in fleet.pools.values():
        for worker in pool.workers.values():
            (engine,), gauges = worker.engines, trial.models[worker.url, None].gauges()
            counts = (gauges.output_tokens, gauges.rendered, gauges.render_seconds)
            worker.take_load(Load(gauges.running, gauges.waiting, None, *counts), now)
            (use := uses.setdefault(engine, Use(engine))).follow(engine, 1)
            unanswered = [work for work in trial.works if work.engine is engine]
            workers[worker.labels] = WorkerFacts(
                requests=engine.open,
                unanswered=len(unanswered),
                oldest=max((now - work.sent_at for work in unanswered), default=0),
                use=min(max(use.card, use.front_end), 1),
                front_end_use=min(use.front_end, 1),
                reading=worker.fresh_reading(now),
            )
    for waiter in fleet.scheduler.queue.waiters.values():
        count, oldest = held.get(key := (fleet.name, waiter.stage), Held())
        held[key] = Held(count + 1, max(oldest, now - waiter.since))
    series = {key: with_samples(key[0], None, times) for key, times in trial.times.items()}
    return Snapshot(series, workers, held)


def verdict_of(seed, fault):
    """A fleet at a third of its capacity, in which `fault` then becomes far slower."""
    rng = random.Random(seed)
    layout = Layout(rng.randint(1, 2), rng.randint(1, 3), rng.randint(3, 5))
    card, mix = CARDS[rng.choice(("slow", "fast"))], MIXES["photos"]
    rate = Scenario(layout, card, ()).uncached_capacity(mix) / 3
    trial = Trial(layout, card, Settings(3, 0.1, hold=rng.random() < 0.5), ())
    trial.works, apply, reporter, uses = set(), trial.proxy.apply, StatusReporter(0), {}
    clock, sessions, at = trial.proxy.clock, sessions_of(mix, rng), 0

    def watch(event):
        if work := getattr(event, "work", None):
            (trial.works.add if isinstance(event, Started) else trial.works.discard)(work)
        if isinstance(event, Answered):
            key = ("epd_call_seconds", work.engine.worker.labels)
            trial.times.setdefault(key, []).append(event.at - work.sent_at)
        apply(event)

    trial.proxy.apply, trial.times = watch, {}
    while (at := at + rng.expovariate(rate)) < LOOKS_AT:
        request = Replayed(next(sessions)[0][1])
        clock.call_at(at, lambda request=request: trial.proxy.submit(request, id))
    for second in range(1, LOOKS_AT + 1):
        clock.call_at(second, tuple)
        while clock.now < second:
            clock.advance()
        snapshot = snapshot_of(trial, uses, second)
        for (url, _), model in trial.models.items() if second == BEGINS_AT else ():
            stage = "encode" if fault == "preprocessing" else fault
            if fault and stage in url:
                slow_down(model, SLOWED[fault.rstrip("0")])
    return reporter.report(trial.proxy.config, snapshot, LOOKS_AT)["fleets"][0]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("fault", "stage", "words"),
    [
        (None, None, "is well"),
        ("encode", "encode", "limited by encode"),
        ("preprocessing", "encode", "limited by the preprocessing"),
        ("prefill", "prefill", "limited by prefill"),
        ("decode", "decode", "limited by decode"),
        ("decode0", "decode", "http://decode0"),
    ],
)
def test_the_verdict_names_what_is_at_fault(seed, fault, stage, words):
    fleet = verdict_of(seed, fault)
    assert (fleet["stage"], words in fleet["summary"]) == (stage, True), fleet["summary"]
