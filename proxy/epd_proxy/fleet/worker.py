"""What is known of one worker, of any stage."""

from hashlib import blake2b
from typing import Any, Literal

from epd_proxy.config.schema import Stage, WorkerConfig
from epd_proxy.fleet.formats import FormatMemory
from epd_proxy.fleet.health import Health
from epd_proxy.fleet.transport.http import Endpoint
from epd_proxy.fleet.work.prefixes import PrefixIndex
from epd_proxy.fleet.work.rank import RankState

# What a bypass asks of a worker: to encode raw media, to prefill, or to prefill from embeddings.
Ability = Literal["encode", "prefill", "embeddings"]

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 3600


class _Endpoints(dict[str, Endpoint]):
    """By path. Paths are our own routes and never a client's text, which bounds the table."""

    def __init__(self, url: str) -> None:
        self._url = url

    def __missing__(self, path: str) -> Endpoint:
        endpoint = self[path] = Endpoint(self._url + path)
        return endpoint


class WorkerState:
    """Plain values with no connection or timer, so that decisions can be tested on them."""

    __slots__ = (
        *("authorization", "config", "endpoints", "fleet", "formats", "health", "incarnation"),
        *(
            "labels",
            "left_at",
            "load",
            "models",
            "notes",
            "rank_loads",
            "ranks",
            "seed",
            "stage",
            "unable",
            "url",
        ),
        "weight",
    )

    def __init__(self, fleet: str, stage: Stage, config: WorkerConfig, now: float) -> None:
        self.fleet = fleet
        self.stage = stage
        self.config = config
        self.url = config.url
        self.weight = config.weight  # It is lower than configured while the worker is slow or cold.
        self.labels = (fleet, stage, config.url)
        self.endpoints = _Endpoints(config.url)
        # The key is kept with the worker, so that a reload changes both in one step.
        self.authorization: dict[str, str] = {}
        self.seed = int.from_bytes(blake2b(config.url.encode(), digest_size=8).digest()) | 1
        self.health = Health(since=now)
        self.left_at: float | None = None  # When it was drained, or removed from its pool.
        self.formats = FormatMemory()
        self.models: dict[str, dict[str, Any]] | None = None  # Its cards by name, if known.
        self.load = 0  # Pending work: pixels or items on an encoder, and requests elsewhere.
        self.rank_loads: dict[int, int] = {}
        self.ranks: list[RankState] = []  # One for each data-parallel rank, if work is tracked.
        # Until when it is not asked to stand in for an earlier stage, and how long that pause is.
        self.unable: dict[Ability, tuple[float, float]] = {}
        # It goes up whenever the worker's process may have been replaced.
        self.incarnation = 0
        # What connectors have learned about this incarnation, each under a key of its own.
        self.notes: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"{self.fleet} {self.stage} worker {self.url}"

    @property
    def is_draining(self) -> bool:
        return self.left_at is not None

    def calls(self) -> int:
        """At least this many of our calls are open there. An encoder's load may be in pixels."""
        return min(self.load, 1) if self.stage == "encode" else self.load

    def assume_restarted(self) -> None:
        self.incarnation += 1
        self.notes.clear()
        self.formats.forget_acceptance()
        self.unable.clear()
        for rank in self.ranks:
            rank.index = PrefixIndex()

    def is_able(self, ability: Ability, now: float) -> bool:
        return ability not in self.unable or now >= self.unable[ability][0]

    def proved_unable(self, ability: Ability, now: float) -> None:
        """The failure may have been chance, so it is asked again, but ever more rarely."""
        until, seconds = self.unable.get(ability, (now, _FIRST_PAUSE_SECONDS / 2))
        if now >= until:
            seconds = min(2 * seconds, _LONGEST_PAUSE_SECONDS)
            self.unable[ability] = (now + seconds, seconds)
