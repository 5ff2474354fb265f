"""Takes requests through the proxy's own scheduler, on modelled workers and in virtual time.

It stands in for the I/O of `pipeline/driver.py`, `fleet/dispatch.py` and `fleet/polls.py`.
"""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from epd_proxy.config.schema import Config
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.polls import POLLS_PER_SECOND
from epd_proxy.pipeline.plan import Done, RequestJob
from epd_proxy.planning.recording import Call, Item, Served
from epd_proxy.planning.traffic import Replayed
from epd_proxy.planning.workers import Clock, Encoder, ModelledEngine, Wake
from epd_proxy.scheduling.engines import Engine, Work
from epd_proxy.scheduling.events import Answered, Ended, Event, Measured, Started
from epd_proxy.scheduling.jobs import Job, Plan
from epd_proxy.scheduling.readings import reading_interval
from epd_proxy.scheduling.scheduler import TICK_SECONDS
from epd_proxy.wire.media import Media

_UPKEEP_SECONDS = 0.125
_PASS_SECONDS = 0.002  # The delay from an event to the next pass over the queue.

Models = Mapping[tuple[str, int | None], Encoder | ModelledEngine]  # By URL and rank.


@dataclass(slots=True, eq=False)
class Flight:
    """A request in flight. A generator serves it, and `wake` resumes that generator."""

    request: Replayed
    served: Served
    job: RequestJob
    wake: Wake = tuple
    verdict: Plan | Exception | None = None
    charged: float = 0


class VirtualProxy:
    def __init__(self, config: Config, clock: Clock, models: Models, stored: set[int]) -> None:
        """`stored` names the items that are in the encoders' store."""
        self.decisions = 0  # This count stands in for the CPU time that a trial takes.
        self.config, self.clock, self.models = config, clock, models
        (fleets := Fleets()).configure(config)
        (self.fleet,) = fleets
        self.scheduler = self.fleet.scheduler
        self.waiting: dict[Job, Flight] = {}
        self.in_flight = 0
        self._stored = stored
        self._encoding: dict[int, list[Wake]] = {}  # Who waits for each item that is being encoded.
        self._ticks_at = math.inf
        self._polled_at = -math.inf

    def submit(self, request: Replayed, ended: Callable[[Flight], object]) -> Flight:
        """`ended` is also called for a refused request, whose `verdict` is then the error."""
        job, now = RequestJob(request, self.fleet), self.clock.now
        flight = Flight(request, Served(request.prompt, now), job)
        job.prompt, job.tenant, job.may_wait = request.chain, request.tenant, True
        job.arrived_at, job.refused_at = now, now + self.config.timeouts.queue
        job.client, job.unencoded = request.client, partial(self._unencoded, request)
        job.output = request.tenant.usual_output

        def life() -> Iterator[None]:
            self.in_flight += 1
            yield from self.serve(flight)
            self.in_flight, flight.served.end = self.in_flight - 1, self.clock.now
            ended(flight)

        flight.wake = partial(next, life(), None)
        self._tick_at(now + _UPKEEP_SECONDS)
        flight.wake()
        return flight

    def apply(self, event: Event) -> None:
        self.scheduler.apply(event)
        if self.waiting:
            self._tick_at(self.clock.now + _PASS_SECONDS)

    def serve(self, flight: Flight) -> Iterator[None]:
        plan = yield from self._step(flight, None)
        if plan and plan.encodes:
            yield from self._encode(flight)
            plan = yield from self._step(flight, "encode")
        if plan and plan.work:
            raw = [item for item in flight.request.prompt.items if item.name not in self._stored]
            yield from self.call(flight, plan.work, raw)
        if plan and plan.work and plan.work.engine.pool.stage == "prefill":
            flight.job.may_wait = False
            if (plan := (yield from self._step(flight, "prefill"))) and plan.work:
                yield from self.call(flight, plan.work, [])

    def call(self, flight: Flight, work: Work, raw: list[Item]) -> Iterator[None]:
        served, clock, engine = flight.served, self.clock, work.engine
        prompt, stage, has_handoff = served.prompt, engine.pool.stage, flight.job.done == "prefill"
        output = prompt.output if stage == "decode" else 1
        model = self.models[engine.url, engine.rank]
        assert isinstance(model, ModelledEngine)
        self.apply(Started(work, clock.now))
        sequence = model.submit(prompt, output, raw, flight.wake, has_handoff=has_handoff)
        yield
        served.first, served.cached = clock.now, served.cached if has_handoff else sequence.cached
        if work.is_watched:
            self.apply(Answered(work, clock.now))
        if output > 1:
            yield
        if not work.is_watched:
            self.apply(Answered(work, clock.now, (0, output)))
        self.apply(Ended(work, clock.now, stage == "decode"))
        served.calls.append(Call(stage, engine.url, work.sent_at, work.answered_at, tuple(raw)))

    def poll(self, engine: Engine) -> None:
        gauges, now = self.models[engine.url, engine.rank].gauges(), self.clock.now
        self.apply(Measured(engine, gauges, now, now, engine.open))

    def _step(self, flight: Flight, done: Done) -> Generator[None, None, Plan | None]:
        flight.job.done, self.decisions = done, self.decisions + 1
        flight.verdict = self.scheduler.choose(flight.job, self.clock.now)
        if flight.verdict is None:
            self.waiting[flight.job] = flight
            self._tick_at(self.clock.now + _PASS_SECONDS)
            waiter = self.scheduler.queue.waiters[flight.job]
            yield
            flight.charged += waiter.charged
        return flight.verdict if isinstance(flight.verdict, Plan) else None

    def _unencoded(self, request: Replayed) -> set[Media]:
        self.decisions += 1
        names = ((media, item.name) for media, item in request.items.items())
        return {m for m, name in names if name not in self._stored and name not in self._encoding}

    def _encode(self, flight: Flight) -> Iterator[None]:
        """Items that are stored or being encoded need no call. The rest are batched by encoder."""
        engines, now = self.fleet.pools["encode"].engines, self.clock.now
        calls: dict[Engine, tuple[Work, list[Item]]] = {}
        planned: dict[Engine, float] = {}
        awaited = 0
        for media, item in flight.request.items.items():
            if item.name in self._stored:
                continue
            if item.name not in self._encoding:
                work = self.scheduler.choose_encoder(
                    engines, media.uuid, item.tokens, item.is_picture, planned
                )
                batch, items = calls.setdefault(work.engine, (work, []))
                if items:
                    batch.join(work)
                items.append(item)
            self._encoding.setdefault(item.name, []).append(flight.wake)
            awaited += 1
        for engine, (work, items) in calls.items():
            model = self.models[engine.url, engine.rank]
            assert isinstance(model, Encoder)
            self.apply(Started(work, now))
            model.submit(items, partial(self._encoded, flight, work, items))
        for _ in range(awaited):
            yield

    def _encoded(self, flight: Flight, work: Work, items: list[Item]) -> None:
        now = self.clock.now
        call = Call("encode", work.engine.url, work.sent_at, now, tuple(items))
        flight.served.calls.append(call)
        self.apply(Answered(work, now))
        self.apply(Ended(work, now))
        self._stored.update(item.name for item in call.items)
        for wakes in [self._encoding.pop(item.name) for item in call.items]:
            for wake in wakes:
                wake()

    def _tick_at(self, at: float) -> None:
        if at < self._ticks_at:
            self._ticks_at = at
            self.clock.call_at(at, self._tick)

    def _tick(self) -> None:
        if (now := self.clock.now) < self._ticks_at:
            return  # An earlier tick has replaced this tick.
        if most := int(min(now - self._polled_at, _UPKEEP_SECONDS) * POLLS_PER_SECOND):
            self._polled_at, has_queue = now, bool(self.waiting)
            engines = [engine for pool in self.fleet.pools.values() for engine in pool.engines]
            due = [
                engine
                for engine in engines
                if min(now - engine.read_at, 1e9) > 0.9 * reading_interval(engine, has_queue, now)
            ]
            for engine in sorted(due, key=lambda each: each.read_at)[:most]:
                self.poll(engine)
        self.decisions += min(len(self.waiting), 8)
        for job, verdict in self.scheduler.tick(now):
            (flight := self.waiting.pop(job)).verdict = verdict
            flight.wake()
        self._ticks_at = math.inf
        if self.in_flight:
            self._tick_at(now + (TICK_SECONDS if self.waiting else _UPKEEP_SECONDS))
