"""What a plan is based on, and how far its figures may be off."""

from dataclasses import dataclass

from epd_proxy.planning.layouts import Layout
from epd_proxy.wire.body import Json

_UNSEEN_POOL_ERROR, _ESTIMATED_ERROR = 0.05, 0.25


@dataclass
class Basis:
    details: Json  # The report's fields about the log and the fit, or about the estimate.
    warnings: list[str]
    error: float  # The relative error of a capacity.
    seen: Layout | None = None  # The layout that was logged.
    refusal: str | None = None  # Why no advice can be given, and what would help.

    def error_of(self, layout: Layout, *, is_simulated: bool = True) -> float:
        pools = zip(layout, self.seen or layout, strict=True)
        unseen = sum(bool(planned) != bool(logged) for planned, logged in pools)
        return self.error + unseen * _UNSEEN_POOL_ERROR + _ESTIMATED_ERROR * (not is_simulated)
