"""Which revision serves a request, while a fleet's workers are not all known to be alike.

Nothing here does I/O or reads a clock.
"""

from dataclasses import replace
from itertools import chain

from epd_proxy.errors import ProxyError
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.pool import Pool, engines_of
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.history import History
from epd_proxy.pipeline.plan import eligible
from epd_proxy.revisions.revision import Revision
from epd_proxy.revisions.survey import Survey
from epd_proxy.scheduling.policies import affinity
from epd_proxy.wire.request import Request


def choose_revision(
    request: Request, fleet: Fleet, survey: Survey, history: History, now: float, may_wait: bool
) -> Revision | None:
    """The revision, or None to wait for a probe. Raises 503 if none can serve the request."""
    current, history = history.revision, replace(history, revision=None)

    def usable(pool: Pool | None, is_needed: bool) -> list[WorkerState]:
        return eligible(pool, request, history, now) if pool and is_needed else []

    decoders, prefillers = usable(fleet.decode, True), usable(fleet.prefill, True)
    encoders = usable(fleet.encode, request.has_media_to_encode)

    def lacks(revision: Revision) -> int:
        """How many of the stages before decode the revision has no worker for."""
        return sum(
            bool(each) and revision.workers.isdisjoint(each) for each in (encoders, prefillers)
        )

    found = {decoder: survey.revisions_of(decoder) for decoder in decoders}
    gaps = {revision: lacks(revision) for revision in set().union(*found.values())}
    best = {w: min(each, key=lambda r: (gaps[r], r is not current)) for w, each in found.items()}

    def can_serve(decoder: WorkerState) -> bool:
        revision = best[decoder]
        readers = revision.workers.intersection(prefillers)
        if prefillers and not readers and not fleet.engine.decoder_can_prefill:
            return False
        if not request.media or not gaps[revision]:
            return True
        return not all(map(survey.lacks_vision, readers or [decoder]))

    everyone = (*decoders, *prefillers, *encoders)
    if may_wait and any(survey.is_awaited(worker, now) for worker in everyone):
        able = [w for w in decoders if not (gaps[best[w]] or survey.is_awaited(w, now))]
        if not able or survey.is_starting(now):
            return None
    else:
        able = [w for w in decoders if not w.health.is_unreached and can_serve(w)]
        able = able or [w for w in decoders if can_serve(w)]
    if not able:
        return _in_doubt(request, survey, [decoders, prefillers, encoders])
    if current in (revisions := {best[decoder] for decoder in able}):
        return current
    if len(revisions) == 1:
        return revisions.pop()
    return best[affinity(engines_of(able), request.conversation_key(is_routed=False)).worker]


def _in_doubt(request: Request, survey: Survey, stages: list[list[WorkerState]]) -> Revision:
    """A last resort when no decoder can serve alone: unprobed workers help, to avoid an outage.

    The revision gets a new name, under which nothing is stored.
    """
    if not stages[0]:
        return Revision()
    # Without metadata, an embedding of an unknown size could kill its consumer.
    unknown = {
        worker
        for worker in chain(*stages)
        if survey.state_of(worker) == "unknown"
        and (worker.stage != "encode" or request.api.takes_metadata)
    }
    for known in (*(group.revision.workers for group in survey.groups.live()), set[WorkerState]()):
        workers = known | unknown
        if not any(stage and workers.isdisjoint(stage) for stage in stages):
            return Revision(workers)
    cause = (
        "its workers run different weights or media options, and none can serve it alone"
        if survey.differences
        else "its encoders have not yet been compared with its other workers"
    )
    raise ProxyError(503, f"The model cannot serve this request: {cause}", retry_after="1")
