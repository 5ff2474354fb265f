"""Whose turn it is among tenants: priority first, then weighted fair queueing by work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from epd_proxy.tenants.directory import Tenant

PATIENCE_PART = 1 / 6  # The patience is this part of `timeouts.queue`.


@dataclass(slots=True)
class _Flow:
    served: float = -math.inf  # The work that the tenant has been given, over its weight.
    waiting: int = 0
    since: float = 0  # When the tenant began to wait, or last had a turn.


class Shares:
    """Counts work only while some tenant waits, so idle capacity is never owed back."""

    def __init__(self) -> None:
        self.patience = math.inf  # A tenant that has had no turn for this long gets the next one.
        self.waiting: dict[Tenant, _Flow] = {}
        self._flows: dict[Tenant, _Flow] = {}

    def join(self, tenant: Tenant, now: float) -> None:
        flow = self._flows.setdefault(tenant, _Flow())
        if not flow.waiting:
            # A tenant earns no credit while it sends nothing, but it gets the next turn.
            priority = tenant.config.priority
            rivals = [f.served for t, f in self.waiting.items() if t.config.priority == priority]
            for each, other in () if rivals else self._flows.items():
                if each.config.priority == priority:
                    other.served = 0
            flow.served = max(flow.served, min(rivals) - 1) if rivals else 0
            flow.since, self.waiting[tenant] = now, flow
        flow.waiting += 1

    def leave(self, tenant: Tenant) -> None:
        flow = self._flows[tenant]
        flow.waiting -= 1
        if not flow.waiting:
            del self.waiting[tenant]
            if not self.waiting:
                self._flows.clear()

    def rank(self, tenant: Tenant, now: float) -> tuple[float, float]:
        """Of the tenants that wait, the one with the lowest rank goes first."""
        flow, priority = self.waiting[tenant], tenant.config.priority
        if now - flow.since > self.patience and any(
            other.config.priority < priority for other in self.waiting
        ):
            return -math.inf, flow.since
        return priority, flow.served

    def charge(self, tenant: Tenant, work: float, now: float | None = None) -> None:
        """Pass `now` for a turn, and leave it out to correct an earlier turn's work."""
        if (flow := self._flows.get(tenant)) is not None:
            flow.served += work / tenant.config.weight
            flow.since = flow.since if now is None else now


def most_over_share(amounts: Mapping[Tenant, float]) -> Tenant:
    """The tenant that must give up a place: of those over their share, the least urgent.

    A tenant within its share keeps its places whatever its priority, or it would starve.
    """
    per_weight = sum(amounts.values()) / sum(tenant.config.weight for tenant in amounts)

    def rank(tenant: Tenant) -> tuple[bool, int, float]:
        share = amounts[tenant] / tenant.config.weight
        return share > per_weight, tenant.config.priority, share

    return max(amounts, key=rank)
