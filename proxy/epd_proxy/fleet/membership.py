"""A configuration together with its pods, registrations and drains. These are pure values."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Literal

from epd_proxy.config.engines import ENGINES
from epd_proxy.config.schema import (
    Config,
    EncodePoolConfig,
    FleetConfig,
    PrefillPoolConfig,
    Stage,
    WorkerConfig,
)
from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.fleet.discovery.pods import Listings, with_pods

Role = Literal["encode", "prefill", "decode", "prefill_decode"]
ROLES: tuple[Role, ...] = ("encode", "prefill", "decode", "prefill_decode")

_MAX_REGISTRATIONS = 10_000
_STAGE_OF: dict[Role, Stage] = {
    "encode": "encode",
    "prefill": "prefill",
    "decode": "decode",
    "prefill_decode": "decode",
}


@dataclass(frozen=True)
class Registration:
    fleet: str
    role: Role
    worker: WorkerConfig

    @property
    def url(self) -> str:
        return self.worker.url


@dataclass(frozen=True)
class Removal:
    url: str
    has_expired: bool = False  # Whether the cause is `probes.evicted_ttl`, and not a request.


@dataclass(frozen=True)
class Drain:
    url: str
    is_on: bool = True


Change = Registration | Removal | Drain


def role_of(stage: Stage, fleet: FleetConfig) -> Role:
    return "prefill_decode" if stage == "decode" and fleet.prefill is None else stage


@dataclass(frozen=True)
class Membership:
    config: Config
    registrations: tuple[Registration, ...] = ()
    reloads: int = 0  # Counts reloads, which read files again, unlike registrations.
    drained: frozenset[str] = frozenset()  # The URLs that were drained by the admin route.
    shape_key: bytes = field(default=bytes(32), repr=False)  # For the request log's hashes.
    pods: Listings = field(default_factory=dict)

    def registrations_of(self, url: str) -> tuple[Registration, ...]:
        return tuple(each for each in self.registrations if each.url == url)

    def changed(self, change: Change) -> "tuple[Membership, bool]":
        """The new membership, and whether a worker came or went. Raises ProxyError."""
        if isinstance(change, Drain):
            drained = self.drained | {change.url} if change.is_on else self.drained - {change.url}
            return replace(self, drained=drained), drained != self.drained
        if isinstance(change, Removal):
            kept = tuple(r for r in self.registrations if r.worker.url != change.url)
            return replace(self, registrations=kept), len(kept) < len(self.registrations)
        url, roles = change.worker.url, self._listed(change.fleet)
        is_listed = url in roles
        roles |= {r.worker.url: r.role for r in self.registrations if r.fleet == change.fleet}
        self._check(change, roles.get(url), set(roles.values()))
        if is_listed:
            return self, False
        others = [r for r in self.registrations if r.worker.url != url or r.fleet != change.fleet]
        if len(others) >= _MAX_REGISTRATIONS:
            raise ProxyError(409, f"{_MAX_REGISTRATIONS} workers are registered already")
        # A newly registered worker does not inherit the drain of an earlier one at its address.
        drained = self.drained if url in roles else self.drained - {url}
        return replace(self, registrations=(*others, change), drained=drained), url not in roles

    def reloaded(self, config: Config) -> "Membership":
        """Keeps the registrations, except those that the new configuration lists or rules out."""
        new, kept = replace(self, config=config, registrations=(), reloads=self.reloads + 1), []
        open_fleets = [name for name, fleet in config.fleets.items() if fleet.dynamic_registration]
        listed = {name: new._listed(name) for name in open_fleets}
        present = {name: set(roles.values()) for name, roles in listed.items()}
        for each in self.registrations:
            if each.fleet in listed and each.worker.url not in listed[each.fleet]:
                with contextlib.suppress(ProxyError):
                    new._check(each, None, present[each.fleet])
                    present[each.fleet].add(each.role)
                    kept.append(each)
        return replace(new, registrations=tuple(kept))

    def effective(self) -> Config:
        fleets = {
            name: self._with_registered(name, fleet) if fleet.dynamic_registration else fleet
            for name, fleet in self.config.fleets.items()
        }
        fleets = {name: with_pods(fleet, self.pods) for name, fleet in fleets.items()}
        return self.config.model_copy(update={"fleets": fleets})

    def _listed(self, name: str) -> dict[str, Role]:
        """The roles of the workers that the configuration itself lists."""
        fleet = self.config.fleets.get(name)
        if fleet is None or not fleet.dynamic_registration:
            raise bad_request("fleet", "expected the name of a fleet with dynamic_registration")
        return {
            worker.url or str(worker.pods): role_of(stage, fleet)
            for stage, pool in fleet.pools().items()
            for worker in pool.workers
        }

    def _check(self, change: Registration, old_role: Role | None, present: set[Role]) -> None:
        if old_role not in (None, change.role):
            raise ProxyError(409, "role: remove the worker before changing its role", "role")
        present = present | {change.role}
        if "prefill_decode" in present and present & {"prefill", "decode"}:
            raise ProxyError(409, "role: prefill_decode cannot mix with prefill or decode", "role")

    def _with_registered(self, name: str, fleet: FleetConfig) -> FleetConfig:
        registered = [r for r in self.registrations if r.fleet == name]
        pools = fleet.pools()
        has_encoder = any(r.role == "encode" for r in registered)
        if has_encoder or not ENGINES[fleet.engine].calls_own_encoders:
            pools.setdefault("encode", EncodePoolConfig())
        if any(r.role in ("prefill", "decode") for r in registered):
            pools.setdefault("prefill", PrefillPoolConfig())
        update = {}
        for stage, pool in pools.items():
            added = [r.worker for r in registered if _STAGE_OF[r.role] == stage]
            update[str(stage)] = pool.model_copy(update={"workers": (*pool.workers, *added)})
        return fleet.model_copy(update=update)
