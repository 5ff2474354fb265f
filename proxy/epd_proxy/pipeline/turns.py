"""Asks the scheduler for a request's next step, waits for its turn, and takes the worker."""

from collections.abc import Callable
from time import monotonic

from epd_proxy.fleet.leases import Lease
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.plan import RequestJob
from epd_proxy.scheduling.jobs import Plan


def new_job(exchange: Exchange) -> RequestJob:
    request, fleet = exchange.request, exchange.fleet
    job = RequestJob(request, fleet)
    job.client = exchange.client
    if fleet.needs_estimates and exchange.history.stored_on is None:
        job.prompt, job.session = request.prefix(fleet.token_rates()), request.session_key()
        if (limit := request.prompt_limit()) and limit < job.prompt.tokens:
            job.prompt = request.prefix(
                [r * limit / job.prompt.tokens for r in fleet.token_rates()]
            )
        exchange.trace.prompt_tokens = job.prompt.tokens
    if fleet.scheduler.ttft is not None:
        job.may_wait, job.tenant = request.api.is_disaggregated, exchange.tenant
        job.arrived_at = monotonic() - exchange.trace.stages["queue"]
    return job


async def wait_for_turn(exchange: Exchange, job: RequestJob, begin: Callable[[Plan], None]) -> None:
    """Waits while the job is held in the scheduler's queue."""
    stages, began_at = exchange.trace.stages, monotonic()
    seconds = exchange.config.timeouts.queue - stages["queue"] - stages.get("hold", 0)
    # After a heartbeat, a refusal would be an error event, which clients do not retry.
    job.refused_at, job.must_start = began_at + seconds, not exchange.stop_heartbeat()
    waiter = job.fleet.scheduler.queue.waiters[job]
    try:
        await job.fleet.dispatcher.wait(job, begin)
    finally:
        exchange.trace.held_for = waiter.stage
        exchange.charged += waiter.charged
        exchange.start_heartbeat()
        exchange.trace.add_time("hold", began_at)


def take(exchange: Exchange, plan: Plan) -> Lease:
    """Leases the plan's worker, which counts the call as load from now on."""
    work, request = plan.work, exchange.request
    assert work is not None
    stage, trace = work.engine.pool.stage, exchange.trace
    # A retry does not advance round robin, or the next request would meet the failed worker.
    work.takes_turn = not exchange.history.attempts
    if (prompt := work.prompt) is not None:
        reason = "retry" if exchange.history.kept.get(stage) else work.reason
        trace.choices[stage] = (reason, prompt.ends[work.cached_blocks], work.backlog)
        if work.engine.gauges is not None:
            trace.kv_cache_tokens = work.engine.gauges.cache_tokens
    lease = Lease(exchange.fleet.pools[stage], work)
    if stage == "prefill":
        exchange.prefiller = lease
        return lease
    exchange.decoder = lease
    if request.api.stores:
        is_named = request.may_be_stored or exchange.prefiller is not None
        owner = exchange.owners()[0]
        exchange.response_id = request.stored_as(lease.worker.url, owner) if is_named else {}
        if exchange.account is not None and request.may_be_stored:
            exchange.account.response_id = exchange.response_id["request_id"]
        if request.is_background:
            exchange.background_id = exchange.response_id["request_id"]
    return lease
