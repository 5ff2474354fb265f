"""Which workers may take a request's next step, and with media in which format.

The scheduler picks among them. It asks again after every stage, so that each worker is chosen as
late as possible. Nothing here does I/O or reads a clock.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Literal

from epd_proxy.fleet.failures import NoWorkerError
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.health import EVERYTHING
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import Ability, WorkerState
from epd_proxy.pipeline.history import FIRST_ATTEMPT, History, Repair
from epd_proxy.scheduling.engines import Engine
from epd_proxy.scheduling.jobs import Job, Options, Plan
from epd_proxy.wire.media import Media
from epd_proxy.wire.request import Request
from epd_proxy.wire.rewrite import Format, Formats, Kind

_RECENT_SECONDS = 60

Done = Literal[None, "encode", "prefill"]


class MisroutedError(Exception):
    """The request must be routed again, since its fleet or its model's workers have changed."""


class RequestJob(Job):
    """A request as the scheduler sees it."""

    history = FIRST_ATTEMPT
    done: Done = None  # The last stage that this attempt is past.
    client: Callable[[], int]  # Returns an id for the request's client.
    # Returns the items that are neither cached nor being encoded. None if no choice needs that.
    unencoded: Callable[[], Collection[Media]] | None = None
    # `options` sets these two.
    is_raw = False
    lacks_prefiller: Literal[None, "revision", "down"] = None
    encodes = False  # Whether the latest plan sent the request to the encoders.

    def __init__(self, request: Request, fleet: Fleet) -> None:
        self.request, self.fleet, self.is_stream = request, fleet, request.is_stream

    def conversation(self) -> int | None:
        return self.request.conversation_key()

    def kind(self) -> Hashable:
        pool, model = self.fleet.decode, self.request.model
        return model if model in pool.listed_by else None, pool.suspicion.suspect(self.client())

    def options(self, now: float) -> Options:
        """Raises NoWorkerError if a stage that the request needs has no worker left."""
        request, fleet, history = self.request, self.fleet, self.history
        if fleet.is_replaced and not (self.done or history.attempts):
            raise MisroutedError
        options, self.lacks_prefiller = Options(self._engines(fleet.decode, now)), None
        if self.done == "prefill":
            options.prefills = False
            return options
        is_split = request.api.is_disaggregated
        if is_split and (prefill := fleet.prefill) is not None:
            # A decoder that does its own prefill also encodes, since it may load no embeddings.
            is_split = not fleet.engine.decoder_can_prefill or self._may_hand_off(prefill, now)
            if is_split:
                options.engines, options.decoders = self._engines(prefill, now), options.engines
                if fleet.may_skip_prefill and not history.attempts:
                    able = _able(options.decoders, "prefill", now)
                    options.raw_prefillers = _able(able, "encode", now)
                    options.self_prefillers = (
                        _able(able, "embeddings", now) if request.media else able
                    )
        if not request.media:
            return options
        self.is_raw = not (fleet.encode and is_split and _may_encode(request, fleet, history, now))
        if self.is_raw:
            options.raw = frozenset(request.media)
        elif not self.done and fleet.encode:
            options.encodes, options.is_pushed_to = True, fleet.is_pushed_to
            if self.unencoded is not None:
                options.raw, options.encoders = self.unencoded(), fleet.encode.engines
                may_go_raw = not (history.attempts or any(m.is_reference for m in request.media))
                if fleet.may_skip_encode and may_go_raw:
                    options.self_encoders = _able(options.engines, "encode", now)
        return options

    def ability(self, plan: Plan) -> Ability | None:
        """What the plan's bypass asks of its worker, or None if there is no bypass."""
        if not plan.bypassed:
            return None
        if not self.request.media:
            return "prefill"
        return "encode" if self.is_raw or "encode" in plan.bypassed else "embeddings"

    def _may_hand_off(self, pool: Pool, now: float) -> bool:
        request = self.request
        is_able = request.can_hand_off() and not (pool.listed_by and pool.lacks(request.model))
        is_able = is_able and not (request.media and self.fleet.decode.prunes)
        if is_able and is_left_out(pool, request, self.history, now):
            self.lacks_prefiller = "revision"
        elif is_able and self.fleet.may_skip_prefill:
            self.lacks_prefiller = None if eligible(pool, request, self.history, now) else "down"
        return is_able and not self.lacks_prefiller

    def _engines(self, pool: Pool, now: float) -> Sequence[Engine]:
        history = self.history
        workers = eligible(pool, self.request, history, now)
        if pool.suspicion.runs and (avoided := pool.suspicion.avoided(self.client(), now)):
            workers = [worker for worker in workers if worker is not avoided] or workers
        if not workers:
            raise NoWorkerError(pool.stage)
        # Changing only the worker that failed shows whose fault it was.
        if history.attempts and (kept := history.kept.get(pool.stage)) and kept[0] in workers:
            return [kept[0].engines[(kept[1] or 0) % len(kept[0].engines)]]
        return pool.engines_among(workers)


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
    """The workers of a pool that the next attempt may use.

    A worker that has failed this request, or is backed off, is taken only if there is no other.
    """
    if (stored_on := history.stored_on) is not None:
        return [stored_on] if stored_on.health.is_up and stored_on not in history.excluded else []
    workers, revision = pool.up, history.revision
    if history.excluded:
        workers = [worker for worker in workers if worker not in history.excluded]
    if pool.listed_by:
        model = request.encoder_fields.get("model") if pool.stage == "encode" else request.model
        workers = pool.serving(workers, model)
    if revision is not None and not revision.is_whole:
        workers = [worker for worker in workers if worker in revision.workers]
    if pool.has_backoffs:
        subjects = (EVERYTHING, *request.subjects().values())
        workers = [w for w in workers if not w.health.is_backed_off(subjects, now)] or workers
    if history.failed:
        workers = [worker for worker in workers if worker not in history.failed] or workers
    if history.refusals and any(each.worker.stage == pool.stage for each in history.refusals):
        # Workers that refuse look idle, so prefer those that have delivered lately.
        return [w for w in workers if now - w.health.delivered_at < _RECENT_SECONDS] or workers
    return workers


def is_left_out(pool: Pool, request: Request, history: History, now: float) -> bool:
    """Whether the pool has workers for the request, but none that is of its revision."""
    if history.revision is None or history.revision.is_whole:
        return False
    others = eligible(pool, request, replace(history, revision=None), now)
    # An unreachable worker counts as down, which has rules of its own.
    return any(not worker.health.is_unreached for worker in others) and not eligible(
        pool, request, history, now
    )


def _may_encode(request: Request, fleet: Fleet, history: History, now: float) -> bool:
    if history.repair is Repair.RAW or not request.can_use_encoders:
        return False
    if request.stored_id is not None and fleet.is_pushed_to:
        return False  # The consumer would wait for pushes of the earlier turns' media too.
    return now >= fleet.decode.own_towers.get(request.model, now)


def _able(engines: Sequence[Engine], ability: Ability, now: float) -> Sequence[Engine]:
    return [e for e in engines if not e.worker.unable or e.worker.is_able(ability, now)]
