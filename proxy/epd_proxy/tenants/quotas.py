"""One tenant's quotas, as one process sees them. Each rate is counted over the last minute.

Processes tell each other their totals a few times a second. Between two such exchanges a process
spends only its part of what was left, so that a burst on all of them at once cannot pass a quota.
"""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from epd_proxy.config.schema import TenantConfig

MINUTE = 60
_SLOTS_PER_SECOND = 4


class Use(NamedTuple):
    """One process's use of one quota."""

    amount: float = 0
    frees_in: float = 0  # The seconds until the oldest use expires.
    clears_in: float = 0  # The seconds until the newest use expires.


@dataclass(slots=True)
class Refusal:
    quota: "Quota"
    seconds: float  # How long to wait before asking again.
    is_final: bool  # If False, the quota has room, but this process has spent its part for now.


class Quota:
    def __init__(self, name: str) -> None:
        self.name = name
        self.limit: int | None = None
        self.reserved = 0.0  # The amount that running requests have reserved.
        self._spent = 0.0
        self._slots: deque[list[float]] = deque()  # Each is an expiry time and an amount.
        self._others = Use()
        self._processes = 1
        self._told = self._telling = 0.0  # Our amount as peers know it, and as last sent.
        self._cut_off_at: float | None = None

    def own(self, now: float) -> float:
        slots = self._slots
        while slots and slots[0][0] <= now:
            self._spent -= slots.popleft()[1]
        return self.reserved + self._spent

    def spend(self, amount: float, at: float) -> None:
        """`at` may be in the past, since tokens count from their request's arrival."""
        if self.limit is None or not amount:
            return
        expires_at = math.ceil(at * _SLOTS_PER_SECOND) / _SLOTS_PER_SECOND + MINUTE
        slots, place = self._slots, len(self._slots)
        while place and slots[place - 1][0] > expires_at:
            place -= 1
        if place and slots[place - 1][0] == expires_at:
            slots[place - 1][1] += amount
        else:
            slots.insert(place, [expires_at, amount])
        self._spent += amount

    def refusal(self, amount: float, now: float) -> Refusal | None:
        """None if `amount` fits. An amount above the whole limit fits only an unused quota."""
        if self.limit is None:
            return None
        own, amount = self.own(now), min(amount, self.limit)
        if (excess := own + amount - self._most(now)) > 0:
            return Refusal(self, self._wait_for(excess, own, now), True)
        if self._processes == 1 or self._cut_off_at is not None or own <= self._told:
            return None
        return Refusal(self, 1, False) if own + amount - self._told > self._part() else None

    def has_news(self, now: float) -> bool:
        """Whether our amount has moved so far that the others should hear of it at once."""
        return abs(self.own(now) - self._told) > self._part() / 4

    def remaining(self, now: float) -> int:
        return max(int(self._most(now) - self.own(now)), 0)

    def reset_seconds(self, now: float) -> float:
        """The seconds until all of the quota is free again."""
        return max(self._use(now).clears_in, self._others.clears_in)

    def used(self, now: float) -> float:
        return self.own(now) + self._others.amount

    def report(self, now: float) -> Use:
        use = self._use(now)
        self._telling = use.amount
        return use

    def hear(self, others: Collection[Use], processes: int) -> None:
        """Takes the peers' latest use, once they have received our last report."""
        using = [use for use in others if use.amount]
        self._others = Use(
            sum(use.amount for use in using),
            min((use.frees_in for use in using), default=0),
            max((use.clears_in for use in using), default=0),
        )
        self._processes, self._told, self._cut_off_at = processes, self._telling, None

    def cut_off(self, now: float) -> None:
        self._cut_off_at = now if self._cut_off_at is None else self._cut_off_at

    def _part(self) -> float:
        """What we may spend between reports: half of an even share, as peers' figures may lag."""
        return ((self.limit or 0) - self._others.amount - self._told) / (2 * self._processes)

    def _most(self, now: float) -> float:
        """The most that this process may have counted."""
        limit = self.limit or 0
        if self._cut_off_at is None:
            return limit - self._others.amount
        # A process that is cut off keeps what it was using, plus an even share of the rest. The
        # peers' use expires after a minute, so from then on it has at least an even share.
        most = self._told + (limit - self._others.amount - self._told) / self._processes
        is_long = now - self._cut_off_at > MINUTE
        return math.ceil(max(most, limit / self._processes) if is_long else most)

    def _use(self, now: float) -> Use:
        amount, slots = self.own(now), self._slots
        return Use(amount, slots[0][0] - now, slots[-1][0] - now) if slots else Use(amount)

    def _wait_for(self, excess: float, own: float, now: float) -> float:
        if excess <= self.reserved:  # Running requests will give back what they do not use.
            return 1
        # The others' amounts are taken to expire in step with ours.
        excess *= own / (own + self._others.amount or 1)
        for expires_at, amount in self._slots:
            if (excess := excess - amount) <= 0:
                return expires_at - now
        return self._others.frees_in or self._use(now).clears_in or 1


class Quotas:
    def __init__(self) -> None:
        self.in_flight = Quota("max_in_flight")
        self.requests = Quota("requests_per_minute")
        self.tokens = Quota("tokens_per_minute")
        self.limited: list[Quota] = []

    def configure(self, config: TenantConfig) -> None:
        quotas = (self.in_flight, self.requests, self.tokens)
        for quota in quotas:
            quota.limit = getattr(config, quota.name)
        self.limited = [quota for quota in quotas if quota.limit is not None]

    def headers(self, now: float) -> dict[str, str]:
        """The rate-limit headers of OpenAI's API."""
        headers = {}
        for kind, quota in (("requests", self.requests), ("tokens", self.tokens)):
            if quota.limit is not None:
                headers[f"x-ratelimit-limit-{kind}"] = str(quota.limit)
                headers[f"x-ratelimit-remaining-{kind}"] = str(quota.remaining(now))
                headers[f"x-ratelimit-reset-{kind}"] = f"{math.ceil(quota.reset_seconds(now))}s"
        return headers
