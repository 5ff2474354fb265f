"""Serves some traffic on one layout of modelled workers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from epd_proxy.config import load_config
from epd_proxy.config.schema import STAGES, Config
from epd_proxy.planning.card import Card
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.proxy import Flight, Models, VirtualProxy
from epd_proxy.planning.recording import Served
from epd_proxy.planning.traffic import Session
from epd_proxy.planning.workers import Clock, Encoder, ModelledEngine


@dataclass(frozen=True)
class Settings:
    """The objective in seconds, and how the proxy is configured."""

    ttft: float
    tpot: float
    bypass: bool = False
    hold: bool = False  # Whether the proxy is given the objective, and so holds requests for it.

    def config(self, layout: Layout) -> Config:
        fleet: dict[str, object] = {}
        for stage, count in zip(STAGES, layout, strict=True):
            if count:
                bypass = {"bypass": "auto"} if self.bypass and stage != "decode" else {}
                fleet[stage] = {"workers": [f"http://{stage}{n}" for n in range(count)], **bypass}
        if self.hold:
            fleet["objective"] = {"ttft": self.ttft, "tpot": self.tpot}
        return load_config({"fleets": {"plan": fleet}})


class Trial:
    def __init__(
        self, layout: Layout, card: Card, settings: Settings, stored: Iterable[int]
    ) -> None:
        """`stored` names the items whose embeddings are in the store at the start."""
        self.has_refused = False
        self._ttft, self._clock, config = settings.ttft, Clock(), settings.config(layout)
        self.models: Models = {
            (worker.url, None): (Encoder if stage == "encode" else ModelledEngine)(
                card, self._clock
            )
            for stage, pool in config.fleets["plan"].pools().items()
            for worker in pool.workers
        }
        self.proxy = VirtualProxy(
            config, self._clock, self.models, set(stored if layout.encode else ())
        )
        self._ended: list[Served] = []

    def run(
        self, arrivals: list[tuple[float, Session]], until: float = math.inf
    ) -> Iterator[Served]:
        """Yields each request when it has ended. No session takes a turn after `until`."""
        self._until, self._open_sessions = until, len(arrivals)
        for at, session in arrivals:
            self._clock.call_at(at, partial(self._arrive, session))
        while self._open_sessions and not self.has_refused:
            self._clock.advance()
            if self._ended:
                yield from self._ended
                self._ended.clear()

    def held_too_long(self, since: float) -> int:
        """Counts the queued requests that arrived after `since` and are already late."""
        until = self._clock.now - self._ttft
        return sum(since <= job.arrived_at < until for job in self.proxy.waiting)

    def _arrive(self, session: Session) -> None:
        self.proxy.submit(session[0][1], partial(self._end, session[1:]))

    def _end(self, later: Session, flight: Flight) -> None:
        if isinstance(flight.verdict, Exception):
            self.has_refused = True
            return
        self._ended.append(flight.served)
        if later and (at := self._clock.now + later[0][0]) <= self._until:
            self._clock.call_at(at, partial(self._arrive, later))
        else:
            self._open_sessions -= 1
