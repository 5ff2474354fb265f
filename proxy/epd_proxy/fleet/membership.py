"""A configuration together with the workers that have registered themselves. Pure values."""

from dataclasses import dataclass
from typing import Literal

from epd_proxy.config.engines import ENGINES
from epd_proxy.config.schema import (
    Config,
    EncodePoolConfig,
    FleetConfig,
    PoolConfig,
    Stage,
    WorkerConfig,
)
from epd_proxy.errors import ProxyError, bad_request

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


@dataclass(frozen=True)
class Removal:
    url: str


Change = Registration | Removal


def role_of(stage: Stage, fleet: FleetConfig) -> Role:
    return "prefill_decode" if stage == "decode" and fleet.prefill is None else stage


@dataclass(frozen=True)
class Membership:
    config: Config
    registrations: tuple[Registration, ...] = ()

    def changed(self, change: Change) -> "tuple[Membership, bool]":
        """The new membership, and whether a worker came or went. Raises ProxyError."""
        if isinstance(change, Removal):
            kept = tuple(r for r in self.registrations if r.worker.url != change.url)
            return Membership(self.config, kept), len(kept) < len(self.registrations)
        url, roles = change.worker.url, self._roles(change.fleet)
        engine = ENGINES[self.config.fleets[change.fleet].engine]
        if change.role == "encode" and engine.calls_own_encoders:
            raise bad_request("role", f"{engine.title}'s servers call encoders themselves")
        if roles.get(url, change.role) != change.role:
            raise ProxyError(409, "role: remove the worker before changing its role", "role")
        present = {*roles.values(), change.role}
        if "prefill_decode" in present and present & {"prefill", "decode"}:
            raise ProxyError(409, "role: prefill_decode cannot mix with prefill or decode", "role")
        others = [r for r in self.registrations if (r.fleet, r.worker.url) != (change.fleet, url)]
        if url in roles and len(others) == len(self.registrations):
            return self, False  # The configuration file lists this worker already.
        if len(others) >= _MAX_REGISTRATIONS:
            raise ProxyError(409, f"{_MAX_REGISTRATIONS} workers are registered already")
        return Membership(self.config, (*others, change)), url not in roles

    def reloaded(self, config: Config) -> "Membership":
        """Registrations stay, but for those that the new configuration rules out."""
        membership = Membership(config)
        for registration in self.registrations:
            try:
                membership, _ = membership.changed(registration)
            except ProxyError:
                continue
        return membership

    def effective(self) -> Config:
        fleets = {
            name: self._with_registered(name, fleet) if fleet.dynamic_registration else fleet
            for name, fleet in self.config.fleets.items()
        }
        return self.config.model_copy(update={"fleets": fleets})

    def _roles(self, name: str) -> dict[str, Role]:
        fleet = self.config.fleets.get(name)
        if fleet is None or not fleet.dynamic_registration:
            raise bad_request("fleet", "expected the name of a fleet with dynamic_registration")
        listed = {
            worker.url: role_of(stage, fleet)
            for stage, pool in fleet.pools().items()
            for worker in pool.workers
        }
        return listed | {r.worker.url: r.role for r in self.registrations if r.fleet == name}

    def _with_registered(self, name: str, fleet: FleetConfig) -> FleetConfig:
        registered = [r for r in self.registrations if r.fleet == name]
        pools = fleet.pools()
        if not ENGINES[fleet.engine].calls_own_encoders:
            pools.setdefault("encode", EncodePoolConfig())
        if any(r.role in ("prefill", "decode") for r in registered):
            pools.setdefault("prefill", PoolConfig())
        update = {}
        for stage, pool in pools.items():
            added = [r.worker for r in registered if _STAGE_OF[r.role] == stage]
            update[str(stage)] = pool.model_copy(update={"workers": (*pool.workers, *added)})
        return fleet.model_copy(update=update)
