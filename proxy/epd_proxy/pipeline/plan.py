"""Decides what an attempt does next: which stage, on which worker, with media in which format.

Each worker is chosen as late as it can be, so `plan` is asked again after every stage. Nothing
here does I/O, reads a clock or changes its arguments.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from epd_proxy.config.schema import Stage
from epd_proxy.fleet.failures import NoWorkerError
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.health import EVERYTHING
from epd_proxy.fleet.policies.least_work import Demand, Offer, Task
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.scheduler import assess, candidates, choose, offer
from epd_proxy.fleet.worker import Ability, WorkerState
from epd_proxy.pipeline.history import History, Repair
from epd_proxy.wire.media import Media
from epd_proxy.wire.request import Request
from epd_proxy.wire.rewrite import Format, Formats, Kind

_RECENT_SECONDS = 60
# A stage is backed up beyond this part of the objective, which without one is taken as a second.
_BACKED_UP_PART = 0.1
_STAND_IN_WEIGHT = 1.3  # Prefill on a decoder also stalls its streams.
_ENCODER_WEIGHT = 1.5  # An encoder's queue grows with each request that joins it.
_DECODE = Task(prefills=False)


@dataclass(slots=True)
class Plan:
    encodes: bool = False  # Whether the encoders come next.
    # The worker that reads the prompt. Before encoding it is None, unless encoders push to it.
    consumer: Offer | None = None
    bypassed: dict[Stage, str] = field(default_factory=dict)  # Each with the reason.
    ability: Ability | None = None  # What the bypass asks of the consumer.
    wait: float = 0  # If not zero, the request is better held for about that many seconds.
    seconds: float = 0  # The work that is left before its first token.
    lacks_decoder: bool = False  # Whether it waits for a decoder, though its consumer has room.

    @property
    def waits_for(self) -> Stage:
        if self.lacks_decoder:
            return "decode"
        return "encode" if self.encodes or self.consumer is None else self.consumer.worker.stage


def plan(
    request: Request,
    fleet: Fleet,
    history: History,
    now: float,
    demand: Demand | None = None,
    unencoded: Collection[Media] | None = (),
) -> Plan:
    """Raises NoWorkerError if a stage that the request needs has no worker left.

    `demand` is given if a pool is tracked. `unencoded` are the items that no encoder has done or
    is doing, and None once this attempt's encoding is over.
    """
    is_split = request.api.is_disaggregated
    if is_split and fleet.prefill is not None and fleet.engine.decoder_can_prefill:
        # The decoder then does it all, since behind a prefill pool it may load no embeddings.
        is_split = request.can_hand_off() and not (
            fleet.prefill.holders and fleet.prefill.lacks(request.model)
        )
        if is_split and is_left_out(fleet.prefill, request, history, now):
            scene = _Scene(request, fleet, history, now, demand, fleet.decode)
            made = scene.reading(frozenset(request.media), is_raw=True)
            made.bypassed["prefill"] = "revision"
            return made
    pool = fleet.prefill if is_split and fleet.prefill else fleet.decode
    scene = _Scene(request, fleet, history, now, demand, pool)
    if pool is not fleet.decode:
        scene.check(fleet.decode)
    if not (
        request.media and fleet.encode and is_split and _may_encode(request, fleet, history, now)
    ):
        return scene.reading(frozenset(request.media), is_raw=True)
    if unencoded is None:
        return scene.reading((), is_raw=False)
    return scene.encoding(fleet.encode, unencoded)


def plan_decoder(
    request: Request, fleet: Fleet, history: History, now: float, demand: Demand | None
) -> Offer:
    """The decoder for a prompt that a prefill worker reads."""
    return _Scene(request, fleet, history, now, demand, fleet.decode).best(fleet.decode, _DECODE)


def best_formats(
    request: Request, fleet: Fleet, history: History, worker: WorkerState, now: float
) -> Formats:
    """The best format of each modality that the worker is not known to refuse."""
    setting = fleet.config.metadata_format
    formats: Formats = dict.fromkeys([media.modality for media in request.media], Format.RAW)
    kinds: list[Kind] = [*formats] if request.api.takes_metadata else []
    if request.api.takes_layout:
        kinds, setting = ["layout"], "raw" if setting == "raw" else "auto"
    for kind in kinds:
        if setting != "auto":
            formats[kind] = Format[setting.upper()]
        else:
            formats[kind] = history.formats.get((worker, kind)) or worker.formats.first_format(
                kind, now
            )
    return formats


def eligible(pool: Pool, request: Request, history: History, now: float) -> list[WorkerState]:
    """The workers of a pool that the next attempt may use."""
    if (holder := history.holder) is not None:
        return [holder] if holder.health.is_up and holder not in history.excluded else []
    revision = history.revision
    among = None if revision is None or revision.is_whole else revision.workers
    if among is None and not (
        history.attempts or history.excluded or pool.has_backoffs or pool.holders
    ):
        return pool.up
    subjects = (EVERYTHING, *request.subjects().values())
    model = request.encoder_fields.get("model") if pool.stage == "encode" else request.model
    workers = candidates(pool, history.excluded, history.failed, subjects, now, model, among)
    if any(refusal.worker.stage == pool.stage for refusal in history.refusals):
        # Workers that refuse look idle, so the next choice would likely be another of them.
        return [w for w in workers if now - w.health.delivered_at < _RECENT_SECONDS] or workers
    return workers


def is_left_out(pool: Pool, request: Request, history: History, now: float) -> bool:
    """Whether the pool has workers for the request, but none that is of its revision."""
    if history.revision is None or history.revision.is_whole:
        return False
    others = eligible(pool, request, replace(history, revision=None), now)
    # One that cannot be reached is not left out but down, which has rules of its own.
    return any(not worker.health.is_unreached for worker in others) and not eligible(
        pool, request, history, now
    )


def _may_encode(request: Request, fleet: Fleet, history: History, now: float) -> bool:
    if history.repair is Repair.RAW or not request.can_use_encoders:
        return False
    if request.stored_id is not None and fleet.is_pushed_to:
        return False  # The consumer would wait for pushes of the earlier turns' media too.
    return now >= fleet.decode.own_towers.get(request.model, now)


@dataclass(slots=True)
class _Scene:
    request: Request
    fleet: Fleet
    history: History
    now: float
    demand: Demand | None
    consumers: Pool

    def check(self, pool: Pool) -> None:
        """A request that cannot end well should not begin."""
        if not eligible(pool, self.request, self.history, self.now):
            raise NoWorkerError(pool.stage)

    def best(self, pool: Pool, task: Task, among: list[WorkerState] | None = None) -> Offer:
        request, history, demand = self.request, self.history, self.demand
        workers = among or eligible(pool, request, history, self.now)
        # Changing only the worker that failed shows whose fault it was.
        if history.attempts and (kept := history.kept.get(pool.stage)) and kept[0] in workers:
            if demand and pool.is_tracked:
                return assess(pool, kept, "retry", demand, task, self.now)
            return Offer(*kept, "retry")
        if demand and pool.is_tracked:
            return offer(pool, workers, demand, task, self.now)
        # A conversation stays with the worker that reads its prompt, because that one caches it.
        return Offer(*choose(pool, workers, request.conversation_key if task.prefills else None))

    def encoding(self, encoders: Pool, unencoded: Collection[Media]) -> Plan:
        """Encode, unless that would take longer than the consumer's doing it."""
        fleet, demand, made = self.fleet, self.demand, Plan(encodes=True)
        self.check(self.consumers)
        if fleet.is_pushed_to:
            made = self._usual(())
            made.encodes = True
        if not (demand and unencoded and encoders.is_tracked and encoders.engines):
            return made
        backlog = min([w.ranks[rank].backlog(self.now) for w, rank in encoders.engines])
        per_call, _, per_media, _ = encoders.rates.seconds.rates
        tokens = sum([tokens for _, media, tokens in demand.prefix.media if media in unencoded])
        seconds = per_call + tokens * per_media
        made.seconds += seconds
        made.wait = max(made.wait, backlog - demand.most_backlog)
        may_go_raw = not any(media.is_reference for media in self.request.media)
        if not (fleet.may_skip_encode and may_go_raw and not self.history.attempts):
            return made
        raw = self._standing_in(unencoded)
        if raw is None or raw.consumer is None or raw.wait:
            return made
        if not raw.consumer.media:
            raw.bypassed["encode"] = "cached"
            return raw
        if self._is_backed_up(backlog):
            later = self.reading((), is_raw=False).consumer
            assert later is not None
            if made.wait or raw.consumer.score < later.score + _ENCODER_WEIGHT * (
                backlog + seconds
            ):
                raw.bypassed["encode"] = "backlog"
                return raw
        return made

    def reading(
        self, encodes: Collection[Media], *, is_raw: bool, among: list[WorkerState] | None = None
    ) -> Plan:
        """Prefill where it is meant to be done, unless a decoder would do better."""
        made, fleet, demand = self._usual(encodes, among), self.fleet, self.demand
        if self.consumers is fleet.decode or demand is None:
            return made
        if fleet.may_hold and not made.wait:  # A prefill is wasted while no decoder has room.
            made.wait = self.best(fleet.decode, _DECODE).wait
            made.lacks_decoder = made.wait > 0
        if not fleet.may_skip_prefill or self.history.attempts:
            return made
        ability: Ability = "prefill"
        if self.request.media:
            ability = "encode" if is_raw else "embeddings"
        if not (able := self._able(fleet.decode, "prefill", ability)):
            return made
        usual, decoder = made.consumer, self.best(fleet.decode, Task(encodes, stands_in=True), able)
        assert usual is not None
        is_cached = decoder.tokens <= min(demand.prefix.tokens / 2, usual.tokens + 1)
        score = decoder.score * (1 if is_cached else _STAND_IN_WEIGHT)
        is_sooner = usual.wait or score < usual.score + _handoff_seconds(fleet)
        if decoder.wait or not (is_sooner and (is_cached or self._is_backed_up(usual.backlog))):
            return made
        why: dict[Stage, str] = {"prefill": "cached" if is_cached else "backlog"}
        return Plan(False, decoder, why, ability, 0, decoder.seconds)

    def _usual(self, encodes: Collection[Media], among: list[WorkerState] | None = None) -> Plan:
        task = Task(encodes, True, self.consumers is self.fleet.decode, among is not None)
        consumer = self.best(self.consumers, task, among)
        return Plan(False, consumer, {}, None, consumer.wait, consumer.seconds)

    def _standing_in(self, unencoded: Collection[Media]) -> Plan | None:
        """The best way to serve the request with no encoder."""
        if not (able := self._able(self.consumers, "encode")):
            return None
        made = self.reading(unencoded, is_raw=True, among=able)
        made.ability = "encode"
        return made

    def _able(self, pool: Pool, *abilities: Ability) -> list[WorkerState]:
        workers = eligible(pool, self.request, self.history, self.now)
        if not any(worker.unable for worker in workers):
            return workers
        return [w for w in workers if all(w.is_able(each, self.now) for each in abilities)]

    def _is_backed_up(self, backlog: float) -> bool:
        return backlog > _BACKED_UP_PART * (self.fleet.config.objective.ttft or 1)


def _handoff_seconds(fleet: Fleet) -> float:
    return fleet.decode.rates.seconds.rates[0]
