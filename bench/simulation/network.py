"""Carries the schedulers' news between replicas, with delay, loss, repeats and partitions."""

import math
import random
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec import msgpack

from epd_proxy.planning.workers import Clock
from epd_proxy.scheduling.events import Heard
from epd_proxy.scheduling.news import CLAIM_SECONDS, News

if TYPE_CHECKING:
    from .world import Proxy

_DECODER = msgpack.Decoder(News)
_BATCH_SECONDS = 0.001


class Link(NamedTuple):
    delay: float = 0.002  # Each batch takes from half to one and a half times this.
    loss: float = 0  # The chance that a batch is lost, and also the chance that it is repeated.
    partition: tuple[float, float] = (0, 0)  # While it lasts, the first replica is cut off.

    @property
    def is_sound(self) -> bool:
        return self == Link()


class Network:
    def __init__(self, link: Link, clock: Clock, rng: random.Random) -> None:
        self.members: list[Proxy] = []
        self._link, self._clock, self._rng = link, clock, rng
        self._sends_at: dict[Proxy, float] = {}
        self._arrives_at: dict[tuple[Proxy, Proxy], float] = {}

    def join(self, proxy: "Proxy") -> None:
        self.members.append(proxy)
        self._send_at(proxy, self._clock.now)

    def hurry(self, proxy: "Proxy") -> None:
        self._send_at(proxy, self._clock.now + _BATCH_SECONDS)

    def _send_at(self, proxy: "Proxy", at: float) -> None:
        if at < self._sends_at.get(proxy, math.inf):
            self._sends_at[proxy] = at
            self._clock.call_at(at, partial(self._send, proxy, at))

    def _send(self, sender: "Proxy", now: float) -> None:
        if self._sends_at.get(sender) != now:
            return
        del self._sends_at[sender]
        self._send_at(sender, now + CLAIM_SECONDS)
        if (news := sender.scheduler.journal.take(now)) is None:
            return
        (delay, loss, (begins, ends)), rng = self._link, self._rng
        news = _DECODER.decode(msgpack.encode(news))
        for hearer in self.members:
            is_cut = begins < now < ends and self.members[0] in (sender, hearer)
            if hearer is sender or is_cut or rng.random() < loss:
                continue
            at = max(now + delay * rng.uniform(0.5, 1.5), self._arrives_at.get((sender, hearer), 0))
            self._arrives_at[sender, hearer] = at
            deliver = partial(self._deliver, sender, hearer, news)
            self._clock.call_at(at, deliver)
            if rng.random() < loss:
                self._clock.call_at(at + rng.random() / 2, deliver)

    def _deliver(self, sender: "Proxy", hearer: "Proxy", news: News) -> None:
        hearer.apply(Heard(sender.name, news, self._clock.now, hearer.tenants))
