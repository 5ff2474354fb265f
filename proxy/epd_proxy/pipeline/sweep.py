"""Looks over the running requests now and then, which costs less than a timer for each."""

from epd_proxy.errors import ProxyError, at_capacity
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.pipeline.admission import Admission
from epd_proxy.pipeline.driver import Driver


def end_overdue(driver: Driver, now: float) -> None:
    for exchange in [each for each in driver.running if each.reply is None]:
        if now - exchange.waiting_since > exchange.config.timeouts.whole_request():
            late = ProxyError(504, "The request took too long (timeouts.request)")
            driver.interrupt(exchange, late)


def tend_streams(driver: Driver, admission: Admission, now: float) -> None:
    """Count what is kept for resumes, and take streams off workers whose drain has run out."""
    kept = driver.resumptions
    streams = [each for each in kept if each.reply and each.slot and each.slot.resume_bytes]
    if admission.lacks_bytes():
        streams.sort(key=lambda each: -each.slot.resume_bytes if each.slot else 0)
    for exchange in streams:
        kept[exchange].count_memory(must_yield=admission.lacks_bytes())
        lease, reply = exchange.decoder, exchange.reply
        if lease is None or (left_at := lease.worker.left_at) is None or not lease.pool.up:
            continue
        if now - left_at > exchange.config.timeouts.drain and reply is not None:
            kept[exchange].move(reply)


def make_way(fleets: Fleets, admission: Admission) -> None:
    """Refuses held requests that are late, so that timely ones can still be admitted."""
    if not (count := len(admission.waiting)):
        return
    tenant, is_for_another = admission.in_the_way()
    for fleet in fleets:
        jobs = [j for j in fleet.scheduler.queue.waiters if j.tenant is tenant and not j.must_start]
        late = [job for job in jobs if job.is_late][:count]
        for job in late or (jobs[-1:] if is_for_another else ()):
            fleet.dispatcher.refuse(job, at_capacity("limits.max_in_flight"))
