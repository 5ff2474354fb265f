"""Acts on how an attempt went: it updates workers, the retry budget, the cache and the metrics."""

import logging
from time import monotonic

from epd_proxy.connectors.base import KvConnector
from epd_proxy.fleet.calls import worker_failed
from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.health import EVERYTHING, Reason
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.probes import Prober
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.history import Repair
from epd_proxy.pipeline.links.base import Reply
from epd_proxy.pipeline.plan import eligible
from epd_proxy.pipeline.recovery import Failure, culprits, decide
from epd_proxy.telemetry.recorder import Telemetry
from epd_proxy.wire.rewrite import Format, Rewrite

log = logging.getLogger(__name__)

_BELIEVED_REFUSALS = 2  # Later refusals count only once another worker has served the request.
_OWN_TOWER_SECONDS = 600
_FORMAT_NAMES = [fmt.name.lower() for fmt in Format]


async def recover(
    exchange: Exchange,
    error: WorkerError,
    connector: KvConnector,
    prober: Prober,
    telemetry: Telemetry,
    *,
    can_resume: bool,
) -> None:
    """Do what `decide` says. Raises the client's error if there is no next attempt."""
    fleet, job, client = exchange.fleet, exchange.encode_job, exchange.client()
    pool = fleet.pools[error.worker.stage]
    is_gone = await _judge(pool, error, prober, exchange)
    now = monotonic()
    labels = (*error.worker.labels, error.cause.value)
    if exchange.reply is not None:  # The call was already counted as a success, at the first token.
        what = error.for_operators()
        telemetry.stream_failed(exchange.trace, error.worker.labels, error.cause.value, what)
    failure = Failure(
        error,
        now,
        peers=pool.up,
        workers=exchange.workers(),
        max_retries=exchange.config.retries.per_request,
        budget=fleet.budget.balance(client, now),
        is_gone=is_gone,
        formats=exchange.rewrite.formats if exchange.rewrite else {},
        is_format_fixed=fleet.config.metadata_format != "auto",
        reused_encodings=job is not None and job.has_reused,
        has_handoff=exchange.is_prefilled,
        bypass=exchange.bypass,
        has_answered=exchange.reply is not None,
        can_resume=can_resume,
    )
    action = decide(exchange.history, failure)
    exchange.history = action.history
    if error.cause is Cause.REJECTED and pool.stage != "encode" and not exchange.request.stored_id:
        if error.status not in (401, 403, 404):
            if action.error:
                prompt = exchange.request.conversation_key()
                pool.spoiled(error.worker, client, error.began_at, now, prompt)
        elif action.error:  # Others have refused it too, so no worker is worse than the rest.
            pool.suspicion.avoid_none(client)
        else:  # Another worker will be tried, so this only steers the client away.
            pool.suspicion.spoiled(error.worker, client, error.began_at, now)
    fleet.budget.charge(client, action.charge, now)
    if exchange.prefiller is not None:
        connector.attempt_failed(exchange.prefiller.worker)
    if job is not None and action.encodings != "keep":
        job.forget(rename=action.encodings == "rename")
    if action.error is not None:
        raise action.error
    if exchange.reply is None:
        exchange.trace.retries += 1
        telemetry.count("epd_retries_total", labels)


async def _judge(pool: Pool, error: WorkerError, prober: Prober, exchange: Exchange) -> bool:
    """Count the failure against the worker, as far as is fair. Returns whether it is gone."""
    worker = error.worker
    # A request that every worker refuses must not put the whole pool in backoff.
    if error.cause is Cause.OVERLOADED and len(exchange.history.refusals) < _BELIEVED_REFUSALS:
        pool.refused(worker, EVERYTHING, Reason.BUSY, monotonic())
    is_out = not worker.health.is_up or worker.health.is_passed_over(Reason.FROZEN)
    if error.cause is Cause.TIMEOUT and is_out:
        return True
    is_gone = error.cause in (Cause.FAILED, Cause.BROKEN) and await prober.is_gone(pool, worker)
    if exchange.reply is not None and not is_gone:
        pool.stream_broke(worker, monotonic())
    return is_gone


def answer_ended(exchange: Exchange, reply: Reply, telemetry: Telemetry) -> None:
    """Records the outcome, once the client has had all that the decoder sent."""
    lease, trace, now = exchange.decoder, exchange.trace, monotonic()
    assert lease is not None
    decoder, error_status = lease.worker, reply.stream and reply.stream.error_status
    trace.status = error_status or reply.status
    lease.release(is_whole=not error_status)
    if error_status:
        what = f"ended its stream with an error event of status {error_status}"
        trace.error = worker_failed(decoder, Cause.FAILED, what).message
        telemetry.stream_failed(trace, decoder.labels, Cause.FAILED.value, trace.error)
    if error_status or reply.is_empty:
        lease.pool.spoiled(decoder, exchange.client(), lease.work.sent_at, now)
        return
    decoder.health.failed_requests, decoder.health.served_at = 0, now
    for each in (exchange.prefiller, lease):
        if each is not None and each.pool.suspicion.runs:
            each.pool.suspicion.served(each.worker, exchange.client())


def media_accepted(
    exchange: Exchange, rewrite: Rewrite, worker: WorkerState, telemetry: Telemetry
) -> None:
    """Records that a prefill or decode worker has accepted the rewritten media."""
    now = monotonic()
    for modality, fmt in rewrite.formats.items():
        had_refused = exchange.history.formats.get((worker, modality)) is fmt
        # If the worker has taken the best format before, it refused only this request.
        had_refused = had_refused and not worker.formats.has_accepted(modality, Format.JSON, now)
        worker.formats.accept(modality, fmt, now, after_refusal=had_refused)
        name = exchange.trace.formats[modality] = _FORMAT_NAMES[fmt]
        telemetry.count("epd_metadata_format_total", (*worker.labels, modality, name))
    if rewrite.formats:
        telemetry.count("epd_spared_bytes_total", worker.labels[:2], rewrite.spared_bytes())
    is_consumer = exchange.prefiller is None or exchange.prefiller.worker is worker
    if is_consumer and exchange.encode_job and exchange.encode_job.push:
        exchange.encode_job.push.claimed(rewrite)


def retry_succeeded(exchange: Exchange) -> None:
    """Blames workers for the earlier failures, now that the request has proved valid."""
    history, workers, pools = exchange.history, exchange.workers(), exchange.fleet.pools
    consumer, _ = workers.get("prefill") or workers["decode"]
    is_repaired = history.repair is Repair.RENAMED and consumer is history.repaired_on
    if is_repaired and exchange.encode_job is not None:
        exchange.encode_job.keep_names()
    request, now = exchange.request, monotonic()
    left = [worker for pool in pools.values() for worker in eligible(pool, request, history, now)]
    if history.repair is Repair.RAW and request.encoder_fields.get("model") != request.model:
        # With --enable-tower-connector-lora, a consumer names an adapter's embeddings apart.
        decode = exchange.fleet.decode
        decode.own_towers = {name: at for name, at in decode.own_towers.items() if at > now}
        decode.own_towers[request.model] = now + _OWN_TOWER_SECONDS
    for worker in culprits(history, workers, left):
        pools[worker.stage].failed_request(worker, now)
    if (late := history.timed_out) is not None:
        pools[late.worker.stage].was_stuck(late.worker, late.began_at, now)
    for refusal in history.refusals[_BELIEVED_REFUSALS:]:
        if refusal.cause is Cause.OVERLOADED:
            pools[refusal.worker.stage].refused(refusal.worker, EVERYTHING, Reason.BUSY, now)
    if history.failed_bypass is not None and history.attempts == 1:
        worker, ability = history.failed_bypass
        if worker.is_able(ability, now):
            log.warning("%s failed a bypass (%s), so it is given none for a while", worker, ability)
        worker.proved_unable(ability, now)
    for refusal in history.refusals:
        if subject := request.subjects().get(refusal.status):
            reason = Reason.LACKS_MODEL if refusal.status == 404 else Reason.REFUSES_KEY
            pools[refusal.worker.stage].refused(refusal.worker, subject, reason, now)
