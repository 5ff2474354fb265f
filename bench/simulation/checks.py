"""The invariants of every run. They read the workers and clients, not the scheduler's state.

Only the checks of invariant 6 look inside the scheduler, to see that nothing is left there.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from epd_proxy.fleet.polls import POLLS_PER_SECOND
from epd_proxy.planning.proxy import Flight
from epd_proxy.scheduling.peers import SILENT_SECONDS
from epd_proxy.scheduling.shares import PATIENCE_PART

from .scenarios import Scenario, draw
from .world import Machine, World, in_time, true_work

_LOOK_SECONDS, _COUNT_SECONDS = 0.02, 2
_IDLE_SECONDS = 0.1  # A pass over the queue, and a message between replicas, take less than this.
_ROOMY_SECONDS = 3.5  # Two readings of the metrics take less than this.
_LONG_RUN, _BRIEF_SECONDS = 8, 4
_SHARE_ERROR, _SHARE_REQUESTS = 0.15, 150


class InvariantError(AssertionError):
    pass


class Checker:
    def __init__(self, world: World) -> None:
        self._world, self._scenario, self._looked_at = world, world.scenario, 0.0
        self._patience = self._scenario.queue_seconds * PATIENCE_PART
        self._pools = {
            stage: [each for each in world.machines.values() if each.stage == stage]
            for stage in ("encode", "prefill", "decode")
        }
        self._waits: dict[Flight, float] = {}  # Since when each request has been in the queue.
        self._passed: list[float] = []  # When a request was sent past one of a higher priority.
        self._contested: list[Flight] = []  # The requests sent while both tenants had a queue.
        self._counted_at = 0.0
        self._calls_at: dict[Machine, list[Flight]] = defaultdict(list)
        self._spoiled_at: list[float] = []
        self._intake: Counter[Machine] = Counter()
        self._calls: list[tuple[Flight, Machine]] = []
        world.on_call = self._on_call

    def after_step(self) -> None:
        if (now := self._world.clock.now) - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at, waiting = now, self._waiting()
        self._waits = {flight: self._waits.get(flight, now) for flight in waiting}
        for machine in self._world.machines.values() if waiting else ():
            if not self._has_room(machine):
                machine.crowded_at = now
        # Only the oldest request of each client and stage is checked, since it goes first.
        oldest: dict[object, Flight] = {}
        for flight in waiting:
            oldest.setdefault((id(flight.request.sender), flight.job.done), flight)
        for flight in oldest.values():
            self._check_wait(flight, now)
        self._check_ejections()
        if self._scenario.replicas > 1 and now - self._counted_at > _COUNT_SECONDS:
            self._counted_at = now
            self._check_counts(now)

    def at_the_end(self) -> None:
        for broken in (*self._refusals(), *self._turns(), *self._bad_workers(), *self._caches()):
            raise InvariantError(broken)
        for broken in self._leftovers():
            raise InvariantError(f"6: {broken} is left when all is over")

    def _waiting(self) -> list[Flight]:
        return [flight for proxy in self._world.proxies for flight in proxy.waiting.values()]

    def _on_call(self, flight: Flight, machine: Machine) -> None:
        self._calls.append((flight, machine))
        self._calls_at[machine].append(flight)
        now, tenant = self._world.clock.now, flight.request.tenant
        # After a long prompt, the worker may take no more work until its streams catch up.
        if "tpot" in self._scenario.objective:
            seconds = self._reading_seconds(flight.request.prompt.tokens, flight)
            machine.catching_up_until = max(machine.catching_up_until, now + 2 * seconds)
        if machine.fault in ("spoils", "errors", "refuses"):
            self._spoiled_at.append(now)
        if (
            flight.job.done == "prefill"
            or flight.job.history.attempts
            or not self._scenario.tenants
        ):
            return
        # A decoder that stands in for a prefill worker does work that counts towards a share too.
        reader = "prefill" if self._scenario.layout.prefill else "decode"
        rivals = [
            other
            for other in self._waiting()
            if other.request.tenant.name != tenant.name
            and now - self._waits.get(other, now) > _IDLE_SECONDS
            and self._needs(other)[0] == reader
            and self._may_serve(machine, other)
            and not self._avoids(other, machine)
        ]
        own = tenant.config.priority
        if machine.stage == reader and any(
            r.request.tenant.config.priority < own and not self._saving(r, machine) for r in rivals
        ):
            self._passed.append(now)
        if len(rivals) > 2 and flight in self._waits:
            self._contested.append(flight)

    def _avoids(self, flight: Flight, machine: Machine) -> bool:
        """Whether the request avoids this decoder as a suspect, or would prefill for a suspect."""
        worker = flight.job.fleet.decode.suspicion.suspect(flight.request.client())
        return worker is not None and (machine.stage == "prefill" or machine.url == worker.url)

    def _needs(self, flight: Flight) -> list[str]:
        """The pools in which the request needs room for its next step."""
        layout, stored = self._scenario.layout, self._world.stored
        if layout.encode and any(item.name not in stored for item in flight.request.prompt.items):
            return ["encode"]
        return ["prefill", "decode"] if layout.prefill else ["decode"]

    def _may_serve(self, machine: Machine, flight: Flight) -> bool:
        return machine.has_adapter or flight.request.model is None

    def _has_room(self, machine: Machine) -> bool:
        """Only a worker with ample room counts, since the scheduler may keep a margin."""
        if machine.stage == "encode":
            return (
                not machine.model.gauges().running
                and machine.model.front_end_until < self._looked_at
            )
        batch, card = machine.model.batch, machine.model.card
        step = card.costs.step + card.costs.decode_sequence * len(batch.running)
        step += card.costs.context_token * batch.used_tokens
        return (
            not batch.waiting
            and batch.decoding == len(batch.running) < card.sequences / 2
            and batch.used_tokens < card.cache_tokens / 2
            and step < self._scenario.objective.get("tpot", math.inf) / 2
            and machine.model.front_end_until < self._looked_at
        )

    def _saving(self, flight: Flight, machine: Machine) -> float:
        """The most seconds that another worker's cache, now or soon, would save the request."""
        keys = dict(flight.request.prompt.pieces)
        sent = (
            other for other, at in self._calls if at is not machine and at.stage == machine.stage
        )
        shared = max((keys.get(k, 0) for f in sent for k, _ in f.request.prompt.pieces), default=0)
        return self._reading_seconds(shared, flight)

    def _reading_seconds(self, tokens: int, flight: Flight) -> float:
        card = self._scenario.card
        per_token = card.costs.prefill_token + card.costs.attention_pair * tokens
        for_media = card.costs.picture_megapixel / 1e3 + card.costs.picture_pair * 6e3
        return tokens * (per_token + for_media * bool(flight.request.prompt.items))

    def _check_wait(self, flight: Flight, now: float) -> None:
        """Invariants 1 and 5. A bad client may be kept from the worker that it last failed on."""
        if flight.request.sender.is_bad or (waited := now - self._waits[flight]) < _IDLE_SECONDS:
            return
        if flight.request.model and self._scenario.adapter_seconds:
            return  # On the worker, the request would only wait for its adapter.
        # A large fleet is polled less often.
        slowly = max(len(self._world.machines) / POLLS_PER_SECOND, 1)
        # A replica on a bad link may miss the end of a call.
        stale = 0 if self._scenario.link.is_sound else SILENT_SECONDS
        for name, seconds in (("1", _IDLE_SECONDS + stale), ("5", _ROOMY_SECONDS * slowly + stale)):
            free = [
                self._free(stage, flight, now - seconds, name == "1")
                for stage in self._needs(flight)
            ]
            # Estimates of the saving are rough, above all while little has been learned.
            if (
                all(free)
                and free[0]
                and waited > seconds + max(4 * self._saving(flight, free[0]), 0)
            ):
                state = "is idle" if name == "1" else "has room"
                when = f"{waited:.1f} s at {now:.1f} s"
                raise InvariantError(
                    f"{name}: a request waited {when}, while {free[0].url} {state}"
                )

    def _free(self, stage: str, flight: Flight, since: float, is_idle: bool) -> Machine | None:
        for machine in self._pools[stage]:
            if not machine.fault and self._may_serve(machine, flight):
                catching_up_until = 0 if is_idle else machine.catching_up_until
                has_room = max(machine.crowded_at, machine.given_at, catching_up_until) < since
                if has_room and not (is_idle and (machine.calls or machine.idle_since > since)):
                    return machine
        return None

    def _check_counts(self, now: float) -> None:
        """No replica may go on counting a call that has ended, whatever news was lost."""
        for engine in (e for proxy in self._world.proxies for e in proxy.fleet.decode.engines):
            calls = self._calls_at[self._world.machines[engine.url, engine.rank]]
            lately = sum(now - (each.served.end or now) < 3 * SILENT_SECONDS for each in calls)
            if engine.open > lately or engine.tokens < -1:
                raise InvariantError(
                    f"6: a replica counts calls that have long ended on {engine.url}"
                )

    def _check_ejections(self) -> None:
        for proxy in self._world.proxies:
            for worker in proxy.fleet.decode.workers.values():
                if not (
                    worker.health.is_up
                    or self._world.machines[worker.url, worker.engines[0].rank].fault
                ):
                    raise InvariantError(f"4: {worker.url} is sound, and was ejected")

    def _refusals(self) -> Iterator[str]:
        scenario, flights = self._scenario, self._world.ended
        refused = [each for each in flights if each.request.outcome == "refused"]
        is_light = (scenario.load or 1) <= 0.5 and not scenario.faults
        for flight in refused if is_light else ():
            yield f"2: a prompt of {flight.request.prompt.tokens} tokens is refused below capacity"
        # Only a worker's metrics can show that its slots are full.
        is_sound = scenario.seconds > 10 and not (scenario.faults or scenario.metrics)
        if (scenario.load or 0) > 1 and scenario.objective and is_sound:
            calm, share = _share_at(scenario, 0.5), in_time(scenario, flights)
            if share * scenario.load < calm / 3:  # A few requests may just have had bad luck.
                longer = replace(scenario, seconds=_LONG_RUN * scenario.seconds)
                calm, share = _share_at(longer, 0.5), _share_at(longer, scenario.load)
            if share * scenario.load < calm / 3:
                yield f"2: {share:.2f} is in time under overload, and {calm:.2f} at half load"

    def _turns(self) -> Iterator[str]:
        if not (scenario := self._scenario).link.is_sound:
            return  # Replicas that cannot hear each other in time cannot take turns.
        if (
            self._passed
            and len(self._passed) > (self._passed[-1] - self._passed[0]) / self._patience + 2
        ):
            yield f"3: {len(self._passed)} requests were sent past others of a higher priority"
        if len(scenario.tenants) < 2 or any(
            each.get("priority") for each in scenario.tenants.values()
        ):
            return
        done = Counter[str]()
        for flight in self._contested:
            name = flight.request.tenant.name
            done[name] += true_work(flight) / scenario.tenants[name].get("weight", 1)
        counts = Counter(flight.request.tenant.name for flight in self._contested)
        if len(counts) < 2 or min(counts.values()) <= _SHARE_REQUESTS or scenario.adapter_holders:
            return
        # An answer's length is known only at its end, which must come early enough in the run.
        answers = (each.served.end - each.served.first for each in self._contested)
        if (
            max(answers) < scenario.seconds / 2
            and abs(done["a"] / done.total() * 2 - 1) > _SHARE_ERROR
        ):
            yield f"3: the tenants' work over their weights is {done['a'] / done['b']:.2f} to 1"

    def _bad_workers(self) -> Iterator[str]:
        scenario, total = self._scenario, len(self._world.ended)
        share = total / scenario.layout.decode
        replicas = len(self._world.proxies)  # Each replica finds a bad worker out by itself.
        if len(self._spoiled_at) > share + 10 * scenario.ranks * replicas:
            if scenario.seconds < _BRIEF_SECONDS:  # A share of so few requests says little.
                check(replace(scenario, seconds=2 * _BRIEF_SECONDS))
                return
            yield f"4: a bad worker got {len(self._spoiled_at)} of {total} requests"
        late = sum(at > scenario.seconds / 2 for at in self._spoiled_at)
        if scenario.seconds > 10 and late > max(share / 8, 12 * replicas):
            yield f"4: a bad worker still got {late} of the last {total // 2} requests"

    def _caches(self) -> Iterator[str]:
        """With traffic that repeats, no worker should evict much while another's cache is empty."""
        scenario, decoders = self._scenario, self._pools["decode"]
        if (
            scenario.policy != "least_work"
            or scenario.faults
            or scenario.metrics  # Only they give the size of a cache.
            or scenario.layout.prefill
            or scenario.tenants
        ):
            return
        for flight, machine in self._calls:
            self._intake[machine] += flight.request.prompt.tokens - flight.served.cached
        most, mean = max(self._intake.values()), self._intake.total() / len(decoders)
        if (
            scenario.clients[0].mix.turns[1] > 1
            and most > 1.6 * mean + 2 * scenario.card.cache_tokens
        ):
            yield f"1: one worker's cache took {most / mean:.1f} times its part of the prompts"

    def _leftovers(self) -> Iterator[str]:
        for proxy in self._world.proxies:
            queue = proxy.scheduler.queue
            if (
                proxy.waiting
                or queue.waiters
                or queue.claims
                or any(each.waiting for each in queue.shares.values())
            ):
                yield "a request in the queue"
            for pool in proxy.fleet.pools.values():
                for engine in (e for worker in pool.workers.values() for e in worker.engines):
                    if (
                        engine.open
                        or engine.heard
                        or engine.unread
                        or engine.work
                        or engine.backlog(self._looked_at)
                    ):
                        yield f"load on {engine.url}"


def _share_at(scenario: Scenario, load: float) -> float:
    """The share in time at `load` times the fleet's capacity. Some prompts are always late."""
    clients = [c._replace(rate=c.rate * load / (scenario.load or 1)) for c in scenario.clients]
    other = replace(scenario, clients=tuple(clients))
    return in_time(other, World(other).run())


def check(scenario: Scenario) -> World:
    """Raises InvariantError, whose text begins with the invariant's number."""
    checker = Checker(world := World(scenario))
    world.run(checker.after_step)
    checker.at_the_end()
    return world


def failure_of(seed: int) -> str | None:
    logging.disable(logging.WARNING)
    try:
        check(draw(seed))
    except InvariantError as error:
        return str(error)
    finally:
        logging.disable(logging.NOTSET)
    return None
