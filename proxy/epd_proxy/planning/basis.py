"""What a plan rests on, and so how far it can be trusted."""

from dataclasses import dataclass

from epd_proxy.planning.layouts import Layout
from epd_proxy.wire.body import Json

_UNSEEN_POOL_ERROR, _ESTIMATED_ERROR = 0.05, 0.25


@dataclass
class Basis:
    details: Json  # The report's fields that describe it.
    warnings: list[str]
    error: float  # How far a capacity may be off, as a part of it.
    seen: Layout | None = None  # The layout that was logged.
    refusal: str | None = None  # Why no advice can be given, and what would help.

    def error_of(self, layout: Layout, *, is_simulated: bool = True) -> float:
        pools = zip(layout, self.seen or layout, strict=True)
        unseen = sum(bool(planned) != bool(logged) for planned, logged in pools)
        return self.error + unseen * _UNSEEN_POOL_ERROR + _ESTIMATED_ERROR * (not is_simulated)
