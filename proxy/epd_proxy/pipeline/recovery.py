"""Decides what follows a failed attempt: another one, with something changed, or an error.

Nothing here does I/O, reads a clock or changes its arguments.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from epd_proxy.config.schema import Stage
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.health import EVERYTHING
from epd_proxy.fleet.leases import Choice
from epd_proxy.fleet.worker import Ability, WorkerState
from epd_proxy.pipeline.history import History, Repair
from epd_proxy.wire.rewrite import Format, Formats

_MAX_REFUSALS = 8
MAX_RESUMES = 3
# If a second worker has served a request for this long, the request did not kill the first.
_HARMLESS_SECONDS = 60
_UNABLE = (Cause.REJECTED, Cause.FAILED)


@dataclass(frozen=True, slots=True)
class Failure:
    """A worker's error, with the facts of the attempt that it ended."""

    error: WorkerError
    now: float
    peers: Sequence[WorkerState]  # The workers that are up in the same pool.
    workers: Mapping[Stage, Choice]  # The attempt's prefill and decode workers.
    max_retries: int  # The limit for each stage.
    budget: float  # How many more of this client's retries may fail.
    is_gone: bool = False  # Whether the worker has since been found dead or frozen.
    formats: Formats = field(default_factory=dict)  # Empty if no embeddings were sent.
    is_format_fixed: bool = False
    reused_encodings: bool = False  # Whether the cache or another request's call gave any.
    has_handoff: bool = False  # Whether prefill had finished.
    bypass: Ability | None = None  # What the consumer was asked to do for an earlier stage.
    has_answered: bool = False  # Whether the client has had its first token.
    can_resume: bool = False  # Whether another worker could continue the stream.


@dataclass(frozen=True, slots=True)
class Action:
    history: History  # The history for the next attempt.
    error: ProxyError | None = None  # If set, there is no next attempt and the client gets this.
    # Whether the encoders' replies can stay, or must be forgotten, or be made under new uuids.
    encodings: Literal["keep", "forget", "rename"] = "keep"
    charge: int = 0  # Failed retries to take from the client's budget.


def decide(history: History, failure: Failure) -> Action:
    error, worker = failure.error, failure.error.worker
    kept = {**history.kept, **failure.workers}
    history = replace(history, attempts=history.attempts + 1, kept=kept, has_handoff=False)
    if failure.has_answered:
        return _resume(history, failure)
    if error.cause is Cause.UNREACHED:
        # The worker saw nothing, so this costs no retry and a finished prefill is still good.
        history = replace(history, excluded=history.excluded | {worker})
        if worker.stage == "encode" and failure.formats:  # The encoder's embeddings are gone too.
            return Action(history, encodings="forget")
        return Action(replace(history, has_handoff=failure.has_handoff))
    if failure.is_gone:
        return _leave_the_dead(history, failure)
    if error.cause is Cause.OVERLOADED or error.status in (401, 403, 404):
        return _ask_another(history, failure)
    if failure.bypass and error.cause in _UNABLE and worker is _consumer(failure):
        # The proxy chose the bypass, so going the usual way costs the request no retry.
        return Action(replace(history, failed_bypass=(worker, failure.bypass), kept={}))
    if error.cause is Cause.REJECTED:
        return _lower_formats(history, failure)
    if error.cause is Cause.TIMEOUT and error.began_at >= _retried_at(history, worker):
        # A long request would be as long elsewhere, and a busy pool is only made busier.
        if not (error.is_stuck and _has_stand_in(history, failure)) or history.timed_out:
            return Action(history, error)
        history = replace(history, timed_out=error)
    if error.cause is Cause.FAILED and failure.formats and worker is _consumer(failure):
        return _repair(history, failure)
    # Encoder calls that went out together and fail together count as one retry.
    is_counted = error.began_at >= _retried_at(history, worker)
    retry = _take_retry(history, failure) if is_counted else Action(history)
    return retry if retry.error else replace(retry, history=_move_on(retry.history, failure))


def culprits(
    history: History, served_by: Mapping[Stage, Choice], candidates: Sequence[WorkerState]
) -> list[WorkerState]:
    """The workers whose failure was their own fault, now that the request has succeeded elsewhere.

    `candidates` are the workers that the request could still be sent to. A suspect among them was
    never replaced, so nothing has been shown about it.
    """
    used = {stage: worker for stage, (worker, _) in served_by.items()}
    return [
        worker
        for worker, prefiller in history.suspects.items()
        if worker not in (*used.values(), *candidates)
        # A decoder also fails when the prefill worker that it reads from has died.
        and prefiller in (None, used.get("prefill"))
    ]


def _resume(history: History, failure: Failure) -> Action:
    error = failure.error
    if not failure.can_resume or error.cause is Cause.REJECTED or history.resumes >= MAX_RESUMES:
        return Action(history, error)
    is_harmless = failure.now - error.began_at > _HARMLESS_SECONDS
    history = History(
        history.revision,  # Other weights would continue with a different answer.
        attempts=1,
        resumes=history.resumes + 1,
        failed=frozenset([error.worker]),
        deaths={} if is_harmless else history.deaths,
    )
    return _leave_the_dead(history, failure) if failure.is_gone else Action(history)


def _leave_the_dead(history: History, failure: Failure) -> Action:
    """Moves off a dead worker at no cost, unless the request seems to be killing workers."""
    error, stage = failure.error, failure.error.worker.stage
    if stage in history.deaths and error.began_at > history.deaths[stage]:
        final = ProxyError(502, f"Two {stage} workers died with this request; do not send it again")
        final.is_final = True
        return Action(history, final)
    excluded, deaths = history.excluded | {error.worker}, {stage: failure.now, **history.deaths}
    return Action(replace(history, excluded=excluded, deaths=deaths))


def _ask_another(history: History, failure: Failure) -> Action:
    """Tries another worker after a refusal, which is cheap and so counts as no retry."""
    error = failure.error
    refusals = history.refusals
    if error.worker not in history.excluded:
        refusals = (*refusals, error)
    history = replace(history, excluded=history.excluded | {error.worker}, refusals=refusals)
    others = [peer for peer in failure.peers if peer not in history.excluded]
    overloads = [each for each in refusals if each.cause is Cause.OVERLOADED]
    if len(overloads) > 1:
        # When the whole pool is full, asking each worker in turn would multiply the load.
        others = [w for w in others if not w.health.is_backed_off([EVERYTHING], failure.now)]
    if others and len(refusals) < _MAX_REFUSALS:
        return Action(history)
    # Prefer a 429 or 503, since a worker that was only full might serve the request later.
    return Action(history, overloads[-1] if overloads else error)


def _lower_formats(history: History, failure: Failure) -> Action:
    """Tries a plainer metadata format after a 400, unless the worker took this one before."""
    error, worker = failure.error, failure.error.worker
    formats, has_layout = failure.formats, failure.formats.get("layout") is Format.JSON
    is_fixed = failure.is_format_fixed and not has_layout
    if worker.stage == "encode" or is_fixed or error.status not in (400, 412, 422):
        return Action(history, error)
    errors = {worker: error, **history.format_errors}
    lower = {
        (worker, kind): Format(fmt + 1)
        for kind, fmt in formats.items()
        if fmt is not Format.RAW and not worker.formats.has_accepted(kind, fmt, failure.now)
    }
    # A worker may take a layout or a mixture of forms in one prompt, and not in another.
    if has_layout or (not lower and Format.RAW in formats.values()):
        lower = {(worker, k): Format.RAW for k, fmt in formats.items() if fmt is not Format.RAW}
    if not lower:
        return Action(history, errors[worker])
    return Action(replace(history, formats={**history.formats, **lower}, format_errors=errors))


def _repair(history: History, failure: Failure) -> Action:
    """Handles a consumer's 500, which may mean a lost embedding or a broken consumer.

    Only a success on another consumer, with the same embeddings, shows that it was broken.
    """
    error = failure.error
    if history.repair is Repair.NONE:
        # A reused reply may be stale, so encoding again does not count as a retry.
        retry = Action(history) if failure.reused_encodings else _take_retry(history, failure)
        if retry.error:
            return replace(retry, encodings="forget")
        history = replace(retry.history, repair=Repair.RENAMED, repaired_on=error.worker)
        return Action(history, encodings="rename", charge=retry.charge)
    if history.repair is Repair.RENAMED and _has_stand_in(history, failure):
        retry = _take_retry(history, failure)
        if not retry.error:
            return Action(_move_on(replace(retry.history, repair=Repair.MOVED), failure))
    may_go_raw = failure.max_retries and _may_spend(failure, 1)
    history = replace(history, repair=Repair.RAW, suspects={})
    return Action(history, None if may_go_raw else error, "forget", charge=1)


def _take_retry(history: History, failure: Failure) -> Action:
    stage = failure.error.worker.stage
    taken = history.retries.get(stage, 0)
    # A repair that fails on the same worker says nothing about the rest of the fleet.
    charge = int(taken > 0 and history.repair is not Repair.RENAMED)
    if taken >= failure.max_retries or not _may_spend(failure, charge):
        return Action(history, failure.error, charge=charge)
    history = replace(history, retries={**history.retries, stage: taken + 1})
    if stage == "encode":
        history = replace(history, encode_retried_at=failure.now)
    return Action(history, charge=charge)


def _may_spend(failure: Failure, charge: int) -> bool:
    """Whether a retry is allowed. The budget limits only failures that the request may cause."""
    error = failure.error
    is_the_workers = error.cause is not Cause.FAILED or error.worker.health.failed_requests > 0
    return is_the_workers or failure.budget - charge >= 1


def _retried_at(history: History, worker: WorkerState) -> float:
    return history.encode_retried_at if worker.stage == "encode" else 0


def _move_on(history: History, failure: Failure) -> History:
    """Prefer another worker next time, and remember who may be to blame."""
    worker = failure.error.worker
    failed, suspects = {*history.failed, worker}, dict(history.suspects)
    if failure.error.cause in (Cause.FAILED, Cause.BROKEN) and not failure.error.is_blameless:
        prefill = failure.workers.get("prefill") if worker.stage == "decode" else None
        prefiller = prefill[0] if prefill else None
        # When two decoders cannot use its hand-offs, the prefill worker is the likelier culprit.
        if prefiller is not None and prefiller in suspects.values():
            failed.add(prefiller)
            suspects[prefiller] = None
        suspects[worker] = prefiller
    kept = {stage: choice for stage, choice in history.kept.items() if stage != worker.stage}
    return replace(history, failed=frozenset(failed), suspects=suspects, kept=kept)


def _consumer(failure: Failure) -> WorkerState:
    return (failure.workers.get("prefill") or failure.workers["decode"])[0]


def _has_stand_in(history: History, failure: Failure) -> bool:
    tried = {failure.error.worker, *history.excluded, *history.failed}
    return any(peer not in tried for peer in failure.peers)
