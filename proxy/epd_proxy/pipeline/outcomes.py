"""Acts on how an attempt went: it updates workers, the retry budget, the cache and the metrics."""

from time import monotonic

from epd_proxy.fleet.failures import WorkerError
from epd_proxy.fleet.health import Strike
from epd_proxy.fleet.scheduler import candidates
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.connectors.base import KvConnector
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.history import Repair
from epd_proxy.pipeline.recovery import Failure, culprits, decide
from epd_proxy.telemetry.recorder import Telemetry
from epd_proxy.wire.rewrite import Format, Rewrite

_FORMAT_NAMES = [fmt.name.lower() for fmt in Format]


def recover(
    exchange: Exchange, error: WorkerError, connector: KvConnector, telemetry: Telemetry
) -> None:
    """Do what `decide` says. Raises the client's error if there is no next attempt."""
    error.drop_frames()
    fleet, job, now = exchange.fleet, exchange.encode_job, monotonic()
    labels = (*error.worker.labels, error.cause.value)
    if exchange.reply is not None:  # The call itself had ended well, at the first token.
        telemetry.count("epd_call_failures_total", labels)
    failure = Failure(
        error,
        now,
        peers=fleet.pools[error.worker.stage].up,
        workers=exchange.workers(),
        max_retries=exchange.config.retries.per_request,
        budget=fleet.budget.balance(now),
        formats=exchange.rewrite.formats if exchange.rewrite else {},
        is_format_fixed=fleet.config.metadata_format != "auto",
        reused_encodings=job is not None and job.has_reused,
        has_handoff=exchange.is_prefilled,
        has_answered=exchange.reply is not None,
    )
    action = decide(exchange.history, failure)
    exchange.history = action.history
    fleet.budget.charge(action.charge)
    if exchange.prefiller is not None:
        connector.attempt_failed(exchange.prefiller.worker)
    if job is not None and action.encodings != "keep":
        job.forget(rename=action.encodings == "rename")
    if action.error is not None:
        raise action.error
    exchange.trace.retries += 1
    telemetry.count("epd_retries_total", labels)


def media_accepted(
    exchange: Exchange, rewrite: Rewrite, worker: WorkerState, telemetry: Telemetry
) -> None:
    """A prefill or decode worker has taken the media as it was rewritten."""
    now = monotonic()
    for modality, fmt in rewrite.formats.items():
        had_refused = exchange.history.formats.get((worker, modality)) is fmt
        worker.formats.accept(modality, fmt, now, after_refusal=had_refused)
        name = exchange.trace.formats[modality] = _FORMAT_NAMES[fmt]
        telemetry.count("epd_metadata_format_total", (*worker.labels, modality, name))
    if rewrite.formats:
        telemetry.count("epd_spared_bytes_total", worker.labels[:2], rewrite.spared_bytes())
    is_consumer = exchange.prefiller is None or exchange.prefiller.worker is worker
    if is_consumer and exchange.encode_job and exchange.encode_job.push:
        exchange.encode_job.push.claimed(rewrite)


def retry_succeeded(exchange: Exchange) -> None:
    """Only now does it show which of the earlier failures were the workers' own."""
    history, workers, pools = exchange.history, exchange.workers(), exchange.fleet.pools
    consumer, _ = workers.get("prefill") or workers["decode"]
    is_repaired = history.repair is Repair.RENAMED and consumer is history.repaired_on
    if is_repaired and exchange.encode_job is not None:
        exchange.encode_job.keep_names()
    left = [w for p in pools.values() for w in candidates(p, history.unreachable, history.failed)]
    for worker in culprits(history, workers, left):
        pools[worker.stage].strike(worker, Strike.ERROR)
