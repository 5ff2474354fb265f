"""A scheduler that is told the truth: each worker's real cache, costs, queue and answers' lengths.

The oracle keeps our queue, and replaces the score and the test for room. It sends a prompt only
where no running answer would then miss its TPOT. It knows nothing of future requests.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from epd_proxy.planning.proxy import Flight
from epd_proxy.planning.recording import Item, Prompt
from epd_proxy.scheduling.engines import Engine, Work
from epd_proxy.scheduling.jobs import Job, Plan

from .world import Proxy, World

_WORK_WEIGHT = 10
_BACKLOG_PART = 0.1
_STEP_MARGIN = 1.1  # Steps get longer as more answers join them.


class _Call(NamedTuple):
    flight: Flight
    seconds: float
    sent_at: float


class Oracle(Proxy):
    """Works only with plain workers."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._calls: dict[Engine, list[_Call]] = {each: [] for each in self.fleet.decode.engines}
        self._done_at = dict.fromkeys(self._calls, 0.0)  # When each engine will end its prefills.
        self.scheduler._plan = self._plan

    def call(self, flight: Flight, work: Work, raw: list[Item]) -> Iterator[None]:
        engine, now = work.engine, self.clock.now
        self._calls[engine].append(call := _Call(flight, work.seconds, now))
        self._done_at[engine] = now + self._backlog(engine, now) + work.seconds
        yield from super().call(flight, work, raw)
        self._calls[engine].remove(call)

    def _plan(self, job: Job, now: float, ttft: float | None, reserved: Collection[Engine]) -> Plan:
        works = [self._weigh(each, job, now, each in reserved) for each in self._calls]
        best = min(works, key=lambda work: work.score)
        is_full = all(work.wait for work in works)
        return Plan(best, best.seconds, best.wait, [*self._calls] if is_full else [best.engine])

    def _backlog(self, engine: Engine, now: float) -> float:
        unread = sum(call.seconds for call in self._calls[engine] if not call.flight.served.first)
        return max(min(self._done_at[engine] - now, unread), unread / 4)

    def _weigh(self, engine: Engine, job: Job, now: float, is_reserved: bool) -> Work:
        model = self.models[engine.url, engine.rank]
        calls, prompt = self._calls[engine], job.request.prompt
        card, objective = model.card, self.world.scenario.objective
        work, (cached, front_end) = Work(engine), self._cached(engine, prompt)
        fresh = [item for item in prompt.items if prompt.pieces[item.piece][1] > cached]
        work.seconds = card.costs.prefill(prompt.tokens, cached) + card.costs.encoding(fresh)
        work.is_watched, backlog = prompt.is_stream, self._backlog(engine, now)
        tokens = sum(call.flight.request.prompt.tokens for call in calls) + prompt.tokens
        step = card.costs.step + card.costs.decode_sequence * (len(calls) + 1)
        step = (step + card.costs.context_token * tokens) * _STEP_MARGIN
        delay = max(backlog, (model.front_end_until - now) * bool(front_end))
        if calls:
            room = objective["ttft"] * _BACKLOG_PART / (1 + job.is_late)
            work.wait = max(delay - room, self._harm(engine, now, backlog, work.seconds, step), 0)
            is_full = len(calls) >= card.sequences or tokens > card.cache_tokens
            if is_full or step > objective["tpot"] or is_reserved:
                work.wait = max(work.wait, 2 * step)
        work.score = delay + _WORK_WEIGHT * work.seconds + 0.3 * work.wait + 10 * step
        if (
            now + max(delay, work.wait) + front_end + work.seconds + 2 * step
            > job.arrived_at + objective["ttft"]
            and not job.is_late
        ):
            work.score += objective["ttft"] * 0.2
        if len(calls) > 2 * min(map(len, self._calls.values())) + 8:
            work.score += _WORK_WEIGHT * card.costs.prefill_token * cached
        return work

    def _cached(self, engine: Engine, prompt: Prompt) -> tuple[int, float]:
        """The tokens that the engine has or will have cached, and the rest's preprocessing time."""
        model = self.models[engine.url, engine.rank]
        cached, own = model.batch.cache.hits(prompt.pieces, prompt.tokens), set(prompt.pieces[:-1])
        for call in (each for each in self._calls[engine] if not each.flight.served.first):
            cached = max(
                [cached, *(end for _, end in own.intersection(call.flight.request.prompt.pieces))]
            )
        tokens = sum(item.tokens for item in prompt.items if prompt.pieces[item.piece][1] > cached)
        return cached, model.card.costs.front_end_token * tokens

    def _harm(
        self, engine: Engine, now: float, backlog: float, seconds: float, step: float
    ) -> float:
        """How long until `seconds` more of prefill would make no running answer miss its TPOT."""
        model = self.models[engine.url, engine.rank]
        tpot, wait = self.world.scenario.objective["tpot"], 0.0
        made = {wake: model.generated(sequence) for sequence, wake in model.wakes.items()}
        for call in self._calls[engine]:
            served = call.flight.served
            left = served.prompt.output - made.get(call.flight.wake, 0)
            due = (served.first or now + backlog) + tpot * (served.prompt.output - 1)
            ends_at = now + backlog + left * step
            is_timely = (served.first or now) - served.at < self.world.scenario.objective["ttft"]
            if is_timely and ends_at <= due < ends_at + seconds:
                wait = max(wait, ends_at - now)
        return wait
