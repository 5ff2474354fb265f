"""Runs requests through the proxy's own scheduler, on modelled workers and in virtual time.

This stands in for `pipeline/driver.py`: it asks the same `plan`, and takes the same leases. No
worker fails, so there is only one attempt.
"""

import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from epd_proxy.config import load_config
from epd_proxy.config.schema import STAGES, Config
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.policies.least_work import Demand, Offer
from epd_proxy.fleet.scheduler import Lease, choose_encoder
from epd_proxy.fleet.work.readings import let_time_pass, take_reading
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.history import FIRST_ATTEMPT
from epd_proxy.pipeline.holding import LATE_MISSES, PASS_SECONDS, TIMELY_MISSES
from epd_proxy.pipeline.plan import Plan, plan, plan_decoder
from epd_proxy.planning.card import Card
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.recording import Call, Item, Served
from epd_proxy.planning.traffic import Replayed, Session
from epd_proxy.planning.workers import Clock, Encoder, Engine, Wake
from epd_proxy.wire.prefix import USUAL_TOKENS

_POLL_SECONDS = 1


@dataclass(frozen=True)
class Settings:
    """The objective in seconds, and how the proxy is configured."""

    ttft: float
    tpot: float
    bypass: bool = False
    hold: bool = False  # Whether the proxy is given the objective, and so holds requests for it.

    def config(self, layout: Layout) -> Config:
        fleet: dict[str, object] = {}
        for stage, count in zip(STAGES, layout, strict=True):
            if count:
                bypass = {"bypass": "auto"} if self.bypass and stage != "decode" else {}
                fleet[stage] = {"workers": [f"http://{stage}{n}" for n in range(count)], **bypass}
        if self.hold:
            fleet["objective"] = {"ttft": self.ttft, "tpot": self.tpot}
        return load_config({"fleets": {"plan": fleet}})


@dataclass(slots=True, eq=False)
class _Flight:
    """A request on its way. Its life is a generator, which goes on whenever `wake` is called."""

    request: Replayed
    served: Served
    demand: Demand | None
    wake: Wake = tuple
    made: Plan | None = None  # The plan that it is held with.
    late_at: float = 0


class Trial:
    def __init__(
        self, layout: Layout, card: Card, settings: Settings, stored: Iterable[int]
    ) -> None:
        """`stored` names the items that the encoders have done before."""
        self.decisions = 0  # A measure of the CPU time that the trial has taken.
        self.has_refused = False
        self._config, fleets = settings.config(layout), Fleets()
        fleets.configure(self._config)
        (self._fleet,) = fleets
        self._settings, self._clock = settings, Clock()
        workers = fleets.workers()
        self.encoders = {w: Encoder(card, self._clock) for w in workers if w.stage == "encode"}
        self.engines = {w: Engine(card, self._clock) for w in workers if w.stage != "encode"}
        self._stored = set(stored if layout.encode else ())
        self._encoding: dict[int, list[Wake]] = {}  # Who waits for each item that is being encoded.
        self._held: dict[_Flight, None] = {}
        self._ended: list[Served] = []
        self._in_flight = 0
        self._is_polling = self._is_giving_turns = False  # Neither goes on while it has no use.

    def run(
        self, arrivals: list[tuple[float, Session]], until: float = math.inf
    ) -> Iterator[Served]:
        """Yields each request when it has ended. No session takes a turn after `until`."""
        self._until, self._open_sessions = until, len(arrivals)
        for at, session in arrivals:
            self._clock.call_at(at, partial(self._arrive, session))
        while self._open_sessions and not self.has_refused:
            self._clock.advance()
            if self._ended:
                yield from self._ended
                self._ended.clear()

    def held_too_long(self, since: float) -> int:
        """How many of the requests that came after that are held, and late already."""
        until = self._clock.now - self._settings.ttft
        return sum(since <= flight.served.at < until for flight in self._held)

    def _arrive(self, session: Session) -> None:
        (_, request), fleet, now, demand = session[0], self._fleet, self._clock.now, None
        if fleet.decode.is_tracked or (fleet.prefill and fleet.prefill.is_tracked):
            demand = Demand(request, request.chain)
            if fleet.may_hold:
                demand.ttft, demand.due = self._settings.ttft, now + self._settings.ttft
        flight = _Flight(request, Served(request.prompt, now), demand)
        self._in_flight += 1
        if not self._is_polling:
            self._poll()
        flight.wake = partial(next, self._serve(flight, session[1:]), None)
        flight.wake()

    def _serve(self, flight: _Flight, later: Session) -> Iterator[None]:
        request, served, clock = flight.request, flight.served, self._clock
        made = yield from self._plan(flight, is_encoded=False)
        if made.encodes:
            yield from self._encode(flight)
            made = yield from self._plan(flight, is_encoded=True)
        assert made.consumer is not None
        raw = [item for item in request.prompt.items if item.name not in self._stored]
        yield from self._call(flight, made.consumer, raw, reads_prompt=True)
        if made.consumer.worker.stage == "prefill":
            self.decisions += 1
            decoder = plan_decoder(request, self._fleet, FIRST_ATTEMPT, clock.now, flight.demand)
            yield from self._call(flight, decoder, [], reads_prompt=False)
        served.end = clock.now
        self._ended.append(served)
        self._in_flight -= 1
        if later and (at := clock.now + later[0][0]) <= self._until:
            clock.call_at(at, partial(self._arrive, later))
        else:
            self._open_sessions -= 1

    def _plan(self, flight: _Flight, *, is_encoded: bool) -> Generator[None, None, Plan]:
        request, demand = flight.request, flight.demand

        def replan() -> Plan:
            self.decisions += 1 + self._settings.bypass  # It weighs twice as many options.
            left = (
                None
                if is_encoded
                else {
                    media
                    for media, item in request.items.items()
                    if item.name not in self._stored and item.name not in self._encoding
                }
            )
            return plan(request, self._fleet, FIRST_ATTEMPT, self._clock.now, demand, left)

        made = replan()
        if demand is None or demand.ttft is None:
            return made
        if made.wait or (made.seconds and any(not _is_late(other) for other in self._held)):
            flight.late_at = demand.late_at(made.seconds)
            self._held[flight] = None
            if not self._is_giving_turns:
                self._is_giving_turns = True
                self._clock.call_at(self._clock.now + PASS_SECONDS, self._give_turns)
            while True:
                flight.made = made
                yield
                if not (made := replan()).wait:
                    break
            del self._held[flight]
        return made

    def _give_turns(self) -> None:
        """The order is that of `pipeline/holding.py`, for a single tenant."""
        now, self._is_giving_turns = self._clock.now, bool(self._held)
        if self._is_giving_turns:
            self._clock.call_at(now + PASS_SECONDS, self._give_turns)
        for flight in self._held:
            assert flight.demand is not None
            flight.demand.is_late |= now > flight.late_at
            self.has_refused |= now > flight.served.at + self._config.timeouts.queue
        timely = [flight for flight in self._held if not _is_late(flight)]
        timely.sort(key=lambda flight: flight.made.seconds if flight.made else 0)
        late = list(filter(_is_late, self._held))
        for line, most_misses in ((timely, TIMELY_MISSES), (late, LATE_MISSES)):
            misses = [0, 0]
            for flight in line:
                if misses[encodes := bool(flight.made and flight.made.encodes)] < most_misses:
                    flight.wake()
                    misses[encodes] += flight in self._held

    def _encode(self, flight: _Flight) -> Iterator[None]:
        """An item that is stored or under way needs no call. The others share one per encoder."""
        pool, now = self._fleet.pools["encode"], self._clock.now
        calls: dict[WorkerState, tuple[Lease, list[Item]]] = {}
        awaited = 0
        for media, item in flight.request.items.items():
            if item.name in self._stored:
                continue
            if item.name not in self._encoding:
                worker = choose_encoder(pool, pool.up, media.uuid, item.pixels, False)
                pool.turn += 1
                if worker not in calls:
                    calls[worker] = (Lease(pool, worker, None, 0), [])
                calls[worker][0].add(item.pixels)
                calls[worker][1].append(item)
            self._encoding.setdefault(item.name, []).append(flight.wake)
            awaited += 1
        for worker, (lease, items) in calls.items():
            if pool.is_tracked:
                lease.track(0, lease.cost * USUAL_TOKENS[2], now)
            call = Call("encode", worker.url, now, math.nan, tuple(items))
            self.encoders[worker].submit(items, partial(self._encoded, flight, lease, call))
        for _ in range(awaited):
            yield

    def _encoded(self, flight: _Flight, lease: Lease, call: Call) -> None:
        flight.served.calls.append(call._replace(end=self._clock.now))
        if lease.work is not None:
            lease.work.answered(self._clock.now)
        lease.release()
        self._stored.update(item.name for item in call.items)
        for wakes in [self._encoding.pop(item.name) for item in call.items]:
            for wake in wakes:
                wake()

    def _call(
        self, flight: _Flight, offer: Offer, raw: list[Item], *, reads_prompt: bool
    ) -> Iterator[None]:
        served, clock, worker = flight.served, self._clock, offer.worker
        prompt, start, pool = served.prompt, clock.now, self._fleet.pools[worker.stage]
        output = prompt.output if worker.stage == "decode" else 1
        is_watched = prompt.is_stream or worker.stage == "prefill"
        lease, work = Lease(pool, worker, None, 1), None
        pool.turn += 1
        if flight.demand is not None and pool.is_tracked:
            work = lease.track(offer.tokens * reads_prompt, offer.media, start)
            work.reads(flight.demand.prefix, offer.held)
            work.is_watched = is_watched
        engine = self.engines[worker]
        sequence = engine.submit(prompt, output, raw, flight.wake, has_handoff=not reads_prompt)
        yield
        served.first = clock.now
        if reads_prompt:
            served.cached = sequence.cached
        if work is not None and is_watched:
            work.answered(clock.now)
        if output > 1:
            yield
        if work is not None and not is_watched:
            work.answered(clock.now, 0, output)
        elif work is not None:
            work.finished(clock.now)
        lease.release()
        answered = served.first if is_watched else clock.now
        served.calls.append(Call(worker.stage, worker.url, start, answered, tuple(raw)))

    def _poll(self) -> None:
        now, self._is_polling = self._clock.now, bool(self._in_flight)
        if self._is_polling:
            self._clock.call_at(now + _POLL_SECONDS, self._poll)
        for pool in self._fleet.pools.values():
            let_time_pass([w.ranks[0] for w, _ in pool.engines], pool.rates, now, _POLL_SECONDS)
            for worker, _ in pool.engines:
                if worker in self.engines:
                    rank, gauges = worker.ranks[0], self.engines[worker].gauges()
                    take_reading(rank, pool.rates, gauges, rank.open, now, True)


def _is_late(flight: _Flight) -> bool:
    return flight.demand is not None and flight.demand.is_late
