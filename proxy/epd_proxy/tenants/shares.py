"""Whose turn it is in one queue: priority first, then weighted fair queueing by work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from epd_proxy.tenants.directory import Tenant

PATIENCE_PART = 1 / 6  # Of `timeouts.queue`.
_ROUNDING = 0.001


@dataclass(slots=True)
class _Flow:
    served: float  # The work that it has been given, over its weight.
    waiting: int = 0
    since: float = 0  # When it began to wait, or last had a turn.


class Turn(NamedTuple):
    """What a request was charged before its real work was known."""

    flow: _Flow
    weight: float
    work: float

    def correct(self, work: float) -> None:
        self.flow.served += (work - self.work) / self.weight


class Shares:
    """It remembers only while somebody waits, so capacity that was idle is never owed back."""

    def __init__(self, patience: float) -> None:
        self.patience = patience  # A tenant that has had no turn for this long gets the next one.
        self._flows: dict[Tenant, _Flow] = {}
        self._waiting: dict[Tenant, _Flow] = {}

    def join(self, tenant: Tenant, work: float, now: float) -> None:
        flow = self._flows.setdefault(tenant, _Flow(-math.inf))
        if not flow.waiting:
            # Of the time in which it asked for nothing, it is owed only this one request.
            config = tenant.config
            rivals = [
                f.served for t, f in self._waiting.items() if t.config.priority == config.priority
            ]
            for each, other in () if rivals else self._flows.items():
                if each.config.priority == config.priority:
                    other.served = 0
            flow.served = max(flow.served, min(rivals) - work / config.weight) if rivals else 0
            flow.since, self._waiting[tenant] = now, flow
        flow.waiting += 1

    def leave(self, tenant: Tenant) -> None:
        flow = self._flows[tenant]
        flow.waiting -= 1
        if not flow.waiting:
            del self._waiting[tenant]
            if not self._waiting:
                self._flows.clear()

    def first(self, works: Mapping[Tenant, float], now: float) -> Tenant:
        """`works` has the work of each waiting tenant's next request."""

        def rank(tenant: Tenant) -> tuple[bool, float, float]:
            flow, config = self._flows[tenant], tenant.config
            if config.priority > best and now - flow.since > self.patience:
                return False, flow.since, 0
            return True, config.priority, flow.served + works[tenant] / config.weight

        best = min(tenant.config.priority for tenant in works)
        return min(works, key=rank)

    def has_waiting(self, tenant: Tenant) -> bool:
        return tenant in self._waiting

    def is_owed(self, tenant: Tenant, work: float) -> bool:
        """Whether a tenant that has joined comes first, however small the others' requests are."""
        config, flow = tenant.config, self._flows[tenant]
        own = (config.priority, flow.served + work / config.weight - _ROUNDING)
        others = self._waiting.items()
        return all(own <= (t.config.priority, f.served) for t, f in others if t is not tenant)

    def charge(self, tenant: Tenant, work: float, now: float) -> Turn:
        """A tenant that has joined, and not yet left, takes its turn."""
        flow, weight = self._flows[tenant], tenant.config.weight
        flow.served, flow.since = flow.served + work / weight, now
        return Turn(flow, weight, work)


def most_over_share(amounts: Mapping[Tenant, float]) -> Tenant:
    """Who gives up a place. Of tenants that hold more than their weight's part, priority decides.

    A tenant within its share keeps its places whatever its priority, or it would starve.
    """
    per_weight = sum(amounts.values()) / sum(tenant.config.weight for tenant in amounts)

    def rank(tenant: Tenant) -> tuple[bool, int, float]:
        held = amounts[tenant] / tenant.config.weight
        return held > per_weight, tenant.config.priority, held

    return max(amounts, key=rank)
