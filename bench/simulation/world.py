"""Runs a scenario: its clients, the proxy, and workers that may misbehave."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from msgspec import msgpack

from epd_proxy.config.schema import STAGES
from epd_proxy.fleet.health import Reason
from epd_proxy.pipeline.history import History
from epd_proxy.planning.card import Costs
from epd_proxy.planning.proxy import Flight, VirtualProxy
from epd_proxy.planning.recording import Item, Prompt
from epd_proxy.planning.synthetic import Prompts, sessions_of
from epd_proxy.planning.traffic import Replayed
from epd_proxy.planning.workers import Clock, Encoder, ModelledEngine
from epd_proxy.scheduling.engines import Engine, Work
from epd_proxy.scheduling.events import Answered, Charged, Ended, Event, Measured, Recalled, Started
from epd_proxy.scheduling.memory import Memory, memory_of
from epd_proxy.scheduling.news import Journal
from epd_proxy.scheduling.peers import SILENT_SECONDS
from epd_proxy.tenants.directory import Directory, work_of

from .network import Network
from .scenarios import ADAPTER, Client, Scenario, url

_SLOWDOWN = 4
_AT_ONCE = 0.003
DOWN_FROM, DOWN_UNTIL = 4, 7  # For a worker that restarts.


class Request(Replayed):
    # It becomes "spoiled", "refused" by the proxy, or "retry" until the next attempt.
    outcome = "served"

    def __init__(self, prompt: Prompt, sender: Client) -> None:
        super().__init__(prompt)
        self.sender, self.model, chain = sender, sender.model, self.chain
        if sender.overestimate != 1:
            chain.ends = [end * sender.overestimate for end in chain.ends]
            chain.tokens = chain.ends[-1]

    def client(self) -> int:
        return hash((self.sender.tenant, self.sender.is_bad))


@dataclass(eq=False)
class Machine:
    """One engine's true state. The checks read this, and never the scheduler's estimates."""

    stage: str
    url: str
    model: Any
    fault: str | None = None
    metrics: str | None = None
    has_adapter: bool = False
    calls: int = 0
    idle_since: float = 0
    crowded_at: float = 0  # When it was last seen with no room.
    given_at: float = 0
    catching_up_until: float = 0


class Proxy(VirtualProxy):
    """The planner's proxy, with the driver's handling of tenants and failures added."""

    def __init__(self, world: "World") -> None:
        models = {key: machine.model for key, machine in world.machines.items()}
        super().__init__(world.config, world.clock, models, world.stored)
        self.world, self.tenants = world, {t.name: t for t in Directory(world.config)}
        self._frozen: dict[Engine, Any] = {}
        for worker in self.fleet.decode.up if world.scenario.adapter_holders else ():
            has_adapter = world.machines[worker.url, worker.engines[0].rank].has_adapter
            worker.models = {"base": {}} | ({ADAPTER: {"parent": "base"}} if has_adapter else {})
        self.fleet.index_models()
        self.name = str(len(world.proxies))
        world.proxies.append(self)
        if world.scenario.replicas > 1:
            self.scheduler.journal = Journal()
            world.network.join(self)

    def apply(self, event: Event) -> None:
        super().apply(event)
        self._tell_news()

    def _tick(self) -> None:
        super()._tick()
        self._tell_news()

    def _tell_news(self) -> None:
        if (journal := self.scheduler.journal) and journal.has_news:
            self.world.network.hurry(self)

    def serve(self, flight: Flight) -> Iterator[None]:
        request, job = flight.request, flight.job
        yield from super().serve(flight)
        while request.outcome == "retry":
            request.outcome, job.may_wait = "served", False
            yield from super().serve(flight)
        if isinstance(flight.verdict, Exception):
            request.outcome = "refused"
        elif self.config.tenants:
            work = true_work(flight)
            job.tenant.learn(request.prompt.output, work)
            if flight.charged:
                self.apply(Charged(job.tenant, work - flight.charged))

    def call(self, flight: Flight, work: Work, raw: list[Item]) -> Iterator[None]:
        request, engine, clock = flight.request, work.engine, self.clock
        machine = self.world.machines[engine.url, engine.rank]
        pool = self.fleet.pools[engine.pool.stage]
        is_down = machine.fault == "restarts" and DOWN_FROM < clock.now < DOWN_UNTIL
        self.world.on_call(flight, machine)
        machine.calls, machine.given_at = machine.calls + 1, clock.now
        if is_down or machine.fault in ("spoils", "refuses"):
            yield from self._fail(flight, work, is_answered=False)
            request.outcome = "spoiled" if machine.fault == "spoils" else "retry"
        elif machine.stage == "decode" and (machine.fault == "errors" or request.sender.is_bad):
            yield from self._fail(flight, work, is_answered=True)
            request.outcome = "spoiled"
        else:
            machine.model.delay = self.world.scenario.adapter_seconds * (request.model == ADAPTER)
            yield from super().call(flight, work, raw)
        machine.calls, machine.idle_since = machine.calls - 1, clock.now
        if request.outcome == "retry":
            history = flight.job.history
            excluded = history.excluded | {engine.worker}
            flight.job.history = History(attempts=history.attempts + 1, excluded=excluded)
            if is_down:
                pool.unreachable(engine.worker, clock.now)
            else:
                pool.suspicion.spoiled(engine.worker, request.client(), work.sent_at, clock.now)
        elif request.outcome == "spoiled":
            pool.spoiled(engine.worker, request.client(), work.sent_at, clock.now)
        elif pool.suspicion.runs:
            pool.suspicion.served(engine.worker, request.client())

    def poll(self, engine: Engine) -> None:
        machine, now = self.world.machines[engine.url, engine.rank], self.clock.now
        gauges = machine.model.gauges()
        if machine.metrics == "frozen":
            gauges = self._frozen.setdefault(engine, replace(gauges, waiting=16))
        elif machine.metrics == "inflated":
            gauges.waiting += 16
        gauges = None if machine.metrics == "missing" else gauges
        self.apply(Measured(engine, gauges, now, now, engine.open))

    def probe(self) -> None:
        now = self.clock.now
        for worker in self.fleet.decode.workers.values():
            fault = self.world.machines[worker.url, worker.engines[0].rank].fault
            if fault == "restarts" and DOWN_FROM < now < DOWN_UNTIL:
                self.fleet.decode.probe_failed(worker, Reason.UNREACHABLE, now, is_sure=False)
            else:
                self.fleet.decode.probe_passed(worker, now)
        self.fleet.decode.tick(now)
        # Even an idle replica must tick, to keep other replicas' load current.
        if self.scheduler.journal:
            self._tick_at(now)

    def _fail(self, flight: Flight, work: Work, *, is_answered: bool) -> Iterator[None]:
        self.apply(Started(work, self.clock.now))
        self.clock.call_at(self.clock.now + _AT_ONCE + 0.05 * is_answered, flight.wake)
        yield
        if is_answered and work.is_watched:
            self.apply(Answered(work, self.clock.now))
        self.apply(Ended(work, self.clock.now))


class _Engine(ModelledEngine):
    delay = 0.0  # The next request waits this long for its adapter, and delays no other request.

    def _preprocess(self, raw: list[Item], then: Callable[[], object], delay: float) -> None:
        def loaded() -> None:
            self._counts.deferred -= 1
            then()

        self._counts.deferred += bool(self.delay)
        super()._preprocess(raw, loaded if self.delay else then, delay + self.delay)


def true_work(flight: Flight) -> float:
    prompt, cached = flight.request.prompt, flight.served.cached
    fresh = (item for item in prompt.items if prompt.pieces[item.piece][1] > cached)
    media = sum(item.tokens for item in fresh)
    return work_of(prompt.tokens - cached + media, prompt.output)


class World:
    def __init__(self, scenario: Scenario, proxy: type[Proxy] = Proxy) -> None:
        self.scenario, self.config, self.clock = scenario, scenario.config(), Clock()
        self.stored: set[int] = set()
        self.ended: list[Flight] = []
        self.on_call: Callable[[Flight, Machine], None] = lambda flight, machine: None
        self.machines = {
            (url(stage, number), rank): self._machine(stage, number)
            for stage, count in zip(STAGES, scenario.layout, strict=True)
            for number in range(count)
            for rank in (
                range(scenario.ranks) if stage == "decode" and scenario.ranks > 1 else [None]
            )
        }
        self.network = Network(scenario.link, self.clock, random.Random(scenario.seed))
        self.proxies: list[Proxy] = []
        self._serving = [proxy(self) for _ in range(scenario.replicas)]
        if scenario.restarts_at is not None:
            self.clock.call_at(scenario.restarts_at, self._restart)
        self._rng = random.Random(scenario.seed)
        self._sessions = 0  # The number of sessions that have not ended.

    def run(self, after_step: Callable[[], None] = tuple) -> list[Flight]:
        clock = self.clock
        for number, client in enumerate(self.scenario.clients):
            self._begin(client, random.Random(f"{self.scenario.seed} {number}"))
        self._probe()
        while self._sessions:
            clock.advance()
            after_step()
        quiet_at = clock.now + (SILENT_SECONDS + 2) * (self.scenario.replicas > 1)
        while clock.now < quiet_at:
            clock.advance()
        return self.ended

    def _restart(self) -> None:
        """Replaces a replica. The old replica finishes its requests, as on SIGTERM."""
        memory = msgpack.encode(memory_of(self._serving[-1].scheduler.pools))
        self._serving[0] = Proxy(self)
        self._serving[0].apply(Recalled(msgpack.decode(memory, type=Memory)))

    def _machine(self, stage: str, number: int) -> Machine:
        scenario, card = self.scenario, self.scenario.card
        machine = Machine(stage, url(stage, number), None)
        if stage == "decode":
            machine.fault = scenario.faults.get(number)
            machine.metrics = scenario.metrics.get(number)
            machine.has_adapter = number < scenario.adapter_holders
        if machine.fault == "slow":
            card = replace(card, costs=Costs(*(each * _SLOWDOWN for each in card.costs)))
        machine.model = (Encoder if stage == "encode" else _Engine)(card, self.clock)
        return machine

    def _probe(self) -> None:
        for proxy in self.proxies:
            proxy.probe()
        self.clock.call_at(self.clock.now + 1, self._probe)

    def _begin(self, client: Client, rng: random.Random) -> None:
        sessions, at = sessions_of(client.mix, rng), client.begins_at
        for _ in range(client.users):
            self._sessions += 1
            later = None if client.is_burst else sessions
            self.clock.call_at(at, partial(self._send, client, next(sessions), later))
        while client.rate and at < self.scenario.seconds:
            self._sessions += 1
            self.clock.call_at(at, partial(self._send, client, session := next(sessions), None))
            at += rng.expovariate(client.rate / len(session))

    def _send(self, client: Client, session: Prompts, later: Iterator[Prompts] | None) -> None:
        def ended(flight: Flight) -> None:
            self.ended.append(flight)
            rest = session[1:] or (next(later) if later else [(math.inf, flight.request.prompt)])
            if (at := self.clock.now + rest[0][0]) < self.scenario.seconds:
                self.clock.call_at(at, partial(self._send, client, rest, later))
            else:
                self._sessions -= 1

        proxy, is_stream = self._rng.choice(self._serving), self._rng.random() < client.stream_share
        if self.scenario.is_pinned:
            proxy = self._serving[client.tenant == "b"]
        request = Request(session[0][1]._replace(is_stream=is_stream), client)
        request.tenant = proxy.tenants[client.tenant]
        proxy.submit(request, ended)


def in_time(scenario: Scenario, flights: list[Flight], warm_up: float = 0.2) -> float:
    """The share of the requests after the warm-up that met the objective."""
    ttft, tpot = (scenario.objective.get(name, math.inf) for name in ("ttft", "tpot"))
    counted = [each for each in flights if each.served.at > warm_up * scenario.seconds]
    served = (each.served for each in counted if each.request.outcome == "served")
    return sum(each.ttft <= ttft and each.tpot <= tpot for each in served) / (len(counted) or 1)
