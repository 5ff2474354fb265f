"""What is known of one worker, of any stage."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

from epd_proxy.config.schema import Stage, WorkerConfig
from epd_proxy.fleet.formats import FormatMemory
from epd_proxy.fleet.health import Health, Reason
from epd_proxy.fleet.transport.http import Endpoint
from epd_proxy.scheduling.engines import Engine
from epd_proxy.scheduling.events import Event, Restarted
from epd_proxy.telemetry.snapshots import KEPT_FAILURES, Reading
from epd_proxy.wire.gauges import Load

# What a bypass asks of a worker: to encode raw media, to prefill, or to prefill from embeddings.
# An encoder may also be asked for a prompt's layout, over either protocol.
Ability = Literal["encode", "prefill", "embeddings", "layout", "grpc_layout"]

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 3600
_FRESH_SECONDS = 15
_RENDER_MEMORY = 4  # The average covers about this many requests.
_PACE_SECONDS, _USUAL_FALL_SECONDS, _USUAL_RISE_SECONDS = 3, 30, 3600
_KEPT_START_TIMES = 32
# The key in `notes` for models that this worker refused though its peers serve them.
_REFUSED_MODELS, _MAX_REFUSED_MODELS, _REFUSAL_SECONDS = "refused_models", 1024, 60


class _Endpoints(dict[str, Endpoint]):
    """Endpoints by path. Paths are our own routes and never a client's text, so few are kept."""

    def __init__(self, url: str) -> None:
        self._url = url

    def __missing__(self, path: str) -> Endpoint:
        endpoint = self[path] = Endpoint(self._url + path)
        return endpoint


class _Pace:
    """A worker's time per token over the last seconds, and what is usual for that worker."""

    def __init__(self) -> None:
        self.usual: float | None = None
        self._seconds = self._tokens = self._at = 0.0

    def add(self, seconds: float, tokens: float, now: float) -> float:
        gap, self._at = min(now - self._at, _USUAL_FALL_SECONDS), now
        kept = math.exp(-gap / _PACE_SECONDS)
        self._seconds, self._tokens = self._seconds * kept + seconds, self._tokens * kept + tokens
        pace = self._seconds / self._tokens
        # A slowdown must last a long time before it counts as usual.
        usual = self.usual or pace
        memory = _USUAL_RISE_SECONDS if pace > usual else _USUAL_FALL_SECONDS
        self.usual = usual * (pace / usual) ** (gap / memory)
        return pace


class WorkerState:
    """Plain values with no connection or timer, so that decisions can be tested on them."""

    def __init__(
        self,
        fleet: str,
        stage: Stage,
        config: WorkerConfig,
        now: float,
        tell: Callable[[Event], None],
    ) -> None:
        """`tell` passes an event to the fleet's scheduler."""
        self._tell = tell
        self.fleet = fleet
        self.stage = stage
        self.config = config
        self.url = config.url
        self.labels = (fleet, stage, config.url)
        self.endpoints = _Endpoints(config.url)
        # The key is kept with the worker, so that a reload changes both in one step.
        self.authorization: dict[str, str] = {}
        self.health = Health(since=now)
        self.left_at: float | None = None  # When it was drained, or removed from its pool.
        self.formats = FormatMemory()
        self.models: dict[str, dict[str, Any]] | None = None  # Model cards by name, if known.
        self.engines: list[Engine] = []  # One for each data-parallel rank.
        self.former_engines: list[Engine] = []  # Still busy from before `dp_size` changed.
        self.probed_at = 0.0  # When a probe last made the worker generate.
        # For each ability that it lacked: when to ask for it again, and the length of that pause.
        self.unable: dict[Ability, tuple[float, float]] = {}
        # This goes up whenever the worker's process may have been replaced.
        self.incarnation = 0
        self.on_restart: Callable[[WorkerState], None] | None = None
        # Several servers may share one address, so only a start time never seen means a restart.
        self.start_times: deque[float] = deque(maxlen=_KEPT_START_TIMES)
        # What has been learned about this incarnation, each under a key of its own.
        self.notes: dict[str, Any] = {}
        # The rest is only shown to operators.
        self.reading: tuple[float, Load, Reading] | None = None  # The latest, with its time.
        self.failures: deque[tuple[float, str]] = deque(maxlen=KEPT_FAILURES)
        self._pace = _Pace()
        self.died_draining = False  # Whether the worker was draining when it was last ejected.
        self.use = 0.0  # The part of the last seconds that it spent on media or prompts.

    def __repr__(self) -> str:
        return f"{self.fleet} {self.stage} worker {self.url}"

    @property
    def is_draining(self) -> bool:
        return self.left_at is not None

    def state(self, now: float) -> tuple[str, Reason | None, float]:
        """The state's name, its reason, and when it began."""
        if self.left_at is not None and self.health.is_up:
            return "draining", None, self.left_at
        if not self.health.is_up and (self.is_draining or self.died_draining):
            return "stopped", None, self.health.since
        return self.health.state(now)

    def take_load(self, load: Load, now: float) -> None:
        new = load._replace(output_tokens=0, gap_seconds=0)
        at, before, last = self.reading or (-math.inf, new, None)
        tokens, is_fresh = load.output_tokens - before.output_tokens, now - at < _FRESH_SECONDS
        seconds, pace = load.gap_seconds - before.gap_seconds, None
        if last and is_fresh and load.running and before.running:
            pace = last.token_seconds  # A slow worker may give no token between two readings.
            if not load.gap_seconds:  # It times no tokens, so assume that requests ran throughout.
                seconds = (before.running + load.running) / 2 * (now - at)
        if tokens >= 1 and seconds > 1e-6:
            if is_fresh:
                pace = self._pace.add(seconds, tokens, now)
            else:  # The time while nobody watched shows what is usual, but not the present.
                self._pace.add(seconds / tokens, 1, now)
        render = last.render_seconds if last else 0
        if (count := load.rendered - before.rendered) > 0:
            latest = max(load.render_seconds - before.render_seconds, 0) / count
            render += (latest - render) * count / (count + _RENDER_MEMORY)
        reading = Reading(load.running, load.waiting, load.kv_use, pace, self._pace.usual, render)
        self.reading = (now, load, reading)

    def fresh_reading(self, now: float) -> Reading | None:
        is_fresh = self.reading and now - self.reading[0] < _FRESH_SECONDS and self.health.is_up
        return self.reading[2] if self.reading and is_fresh else None

    @property
    def load(self) -> int:
        """This process's open calls on the worker."""
        return sum([each.open - each.heard for each in (*self.engines, *self.former_engines)])

    def assume_restarted(self) -> None:
        self.incarnation += 1
        self.notes.clear()
        self.formats.forget_acceptance()
        self.unable.clear()
        for engine in self.engines:
            self._tell(Restarted(engine))
        if self.on_restart is not None:
            self.on_restart(self)

    def started_at(self, time: float | None) -> None:
        """Takes the process's start time from its metrics. A new one means a restart."""
        if time is not None and time not in self.start_times:
            if self.start_times:
                self.assume_restarted()
            self.start_times.append(time)

    def lacks_model(self, model: str, now: float) -> bool:
        return bool(now < self.notes.get(_REFUSED_MODELS, {}).get(model, now))

    def refused_model(self, model: str, now: float) -> None:
        """Remembers the refusal for a minute, since the adapter's files may yet arrive."""
        refused: dict[str, float] = self.notes.setdefault(_REFUSED_MODELS, {})
        refused.pop(model, None)  # The oldest refusal stays first.
        refused[model] = now + _REFUSAL_SECONDS
        if len(refused) > _MAX_REFUSED_MODELS:
            del refused[next(iter(refused))]

    def is_able(self, ability: Ability, now: float) -> bool:
        return ability not in self.unable or now >= self.unable[ability][0]

    def proved_unable(self, ability: Ability, now: float) -> None:
        """Pauses the ability, for twice as long each time, since the failure may be chance."""
        until, seconds = self.unable.get(ability, (now, _FIRST_PAUSE_SECONDS / 2))
        if now >= until:
            seconds = min(2 * seconds, _LONGEST_PAUSE_SECONDS)
            self.unable[ability] = (now + seconds, seconds)
