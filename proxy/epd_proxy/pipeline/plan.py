"""Decides what an attempt does: which stages, on which workers, with media in which format.

Nothing here does I/O, reads a clock or changes its arguments.
"""

from dataclasses import dataclass

from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.health import EVERYTHING
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.scheduler import Choice, candidates, choose
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.history import History, Repair
from epd_proxy.wire.request import Request
from epd_proxy.wire.rewrite import Format, Formats

_RECENT_SECONDS = 60


@dataclass(slots=True)
class Plan:
    decoder: Choice
    prefiller: Choice | None = None  # None if the decoder prefills, or a hand-off is waiting.
    # The best format for each modality. None if no encoder is asked, so that media goes raw.
    formats: Formats | None = None
    # Without its uuid, raw media is encoded by the consumer, whatever the store holds.
    hides_uuids: bool = False


def plan(request: Request, fleet: Fleet, history: History, now: float) -> Plan:
    """Raises NoWorkerError if a stage that the request needs has no worker left."""
    is_split = request.api.is_disaggregated
    if is_split and fleet.prefill is not None and fleet.engine.decoder_can_prefill:
        # The decoder then does it all, since behind a prefill pool it may load no embeddings.
        is_split = request.can_hand_off()
    prefill = fleet.prefill if is_split else None
    # A conversation stays with the worker that reads its prompt, because that one caches it.
    decoder = _choose(fleet.decode, request, history, now, prefill is None)
    if history.has_handoff:
        return Plan(decoder)
    prefiller = _choose(prefill, request, history, now, True) if prefill else None
    if not (request.media and fleet.encode and is_split):
        return Plan(decoder, prefiller)
    if history.repair is Repair.RAW:
        return Plan(decoder, prefiller, hides_uuids=True)
    workers = (decoder[0], prefiller[0]) if prefiller else (decoder[0],)
    return Plan(decoder, prefiller, _formats(request, fleet, history, workers, now))


def eligible(pool: Pool, request: Request, history: History, now: float) -> list[WorkerState]:
    """The workers of a pool that the next attempt may use."""
    if not (history.attempts or pool.has_backoffs):
        return pool.up
    subjects = (EVERYTHING, *request.subjects().values())
    workers = candidates(pool, history.excluded, history.failed, subjects, now)
    if any(refusal.worker.stage == pool.stage for refusal in history.refusals):
        # Workers that refuse look idle, so the next choice would likely be another of them.
        return [w for w in workers if now - w.health.delivered_at < _RECENT_SECONDS] or workers
    return workers


def _choose(
    pool: Pool, request: Request, history: History, now: float, follows_conversation: bool
) -> Choice:
    workers = eligible(pool, request, history, now)
    # Changing only the worker that failed shows whose fault it was.
    if history.attempts and (kept := history.kept.get(pool.stage)) and kept[0] in workers:
        return kept
    return choose(pool, workers, request.conversation_key if follows_conversation else None)


def _formats(
    request: Request, fleet: Fleet, history: History, workers: tuple[WorkerState, ...], now: float
) -> Formats:
    """The best format of each modality that none of `workers` is known to refuse."""
    setting = fleet.config.metadata_format if request.api.takes_metadata else "raw"
    modalities = [media.modality for media in request.media]
    if setting != "auto":
        return dict.fromkeys(modalities, Format[setting.upper()])
    formats: Formats = dict.fromkeys(modalities, Format.JSON)
    for worker in workers:
        for modality, best in formats.items():
            fmt = history.formats.get((worker, modality)) or worker.formats.first_format(
                modality, now
            )
            if fmt > best:
                formats[modality] = fmt
    return formats
