"""/instances: workers that register themselves, as with vLLM's example proxy."""

import time

from pydantic import ValidationError

from epd_proxy.config.loading import describe, dotted, require_mooncake_extra
from epd_proxy.config.schema import DNS_PREFIX, WorkerConfig
from epd_proxy.errors import ConfigError, ProxyError, bad_request
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.membership import ROLES, Membership, Registration, Removal, role_of
from epd_proxy.wire.body import Json
from epd_proxy.wire.replies import loads_object


def list_instances(fleets: Fleets) -> Json:
    listing: Json = {role: {"live": [], "evicted": []} for role in ROLES}
    for fleet in fleets:
        for stage, pool in fleet.pools.items():
            lists = listing[role_of(stage, fleet.config)]
            for worker in pool.workers.values():
                lists["live" if worker.health.is_up else "evicted"].append(worker.url)
    return listing


def read_registration(body: bytes, membership: Membership) -> Registration:
    fields = loads_object(body)
    if fields.get("role") not in ROLES:
        raise ProxyError(422, f"role: expected one of {', '.join(ROLES)}", "role")
    worker = _worker({key: fields[key] for key in WorkerConfig.model_fields if key in fields})
    if worker.ec_zmq_addrs:
        if fields["role"] in ("encode", "decode"):
            raise bad_request("ec_zmq_addrs", "only prefill and prefill_decode workers have these")
        try:
            require_mooncake_extra()
        except ConfigError as error:
            raise ProxyError(400, str(error), "ec_zmq_addrs") from None
    open_fleets = [name for name, f in membership.config.fleets.items() if f.dynamic_registration]
    fleet = fields.get("fleet") or (open_fleets[0] if len(open_fleets) == 1 else "")
    return Registration(str(fleet), fields["role"], worker)


def read_url(url: str | None) -> str:
    return _worker({"url": url}).url


def why_kept(fleets: Fleets, url: str) -> str:
    if all(worker.url != url for worker in fleets.workers()):
        return "No worker has this address"
    return (
        "The configuration lists this worker, so only a change there removes it. To stop its "
        "traffic, give it `drain: true` there, or POST /drain?url=..."
    )


def long_dead(membership: Membership, fleets: Fleets) -> list[Removal]:
    """Registered workers that have been out for `probes.evicted_ttl`."""
    ttl, now = membership.config.probes.evicted_ttl, time.monotonic()
    registered = {registration.worker.url for registration in membership.registrations}
    return [
        Removal(worker.url, has_expired=True)
        for worker in fleets.workers()
        if worker.url in registered
        and not worker.health.is_up
        and 0 < ttl <= now - worker.health.since
    ]


def _worker(fields: Json) -> WorkerConfig:
    if fields.get("url") is None or "pods" in fields:
        raise ProxyError(422, "url: is required; pods entries belong in the configuration", "url")
    try:
        worker = WorkerConfig.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        where = dotted(problem["loc"]) or "ec_zmq_addrs"
        raise ProxyError(422, f"{where}: {describe(problem)}", where) from None
    if worker.url.startswith(DNS_PREFIX):
        raise ProxyError(422, f"url: {DNS_PREFIX} entries belong in the configuration", "url")
    return worker
