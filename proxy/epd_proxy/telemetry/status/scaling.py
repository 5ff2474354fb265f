"""How many workers a pool should have. It rises within a minute, and falls only after five."""

import math
from collections import deque
from statistics import fmean
from typing import NamedTuple

_TARGET_USE = 0.75
_TOLERANCE = 1.1
_SHORT_SAMPLES, _LONG_SAMPLES = 6, 60  # A sample is taken every five seconds.
_LASTING_SAMPLES = 4
_MOST_SHORTFALL = 0.5


class Load(NamedTuple):
    serving: int
    busy: float  # The load, as a number of fully used workers.
    working: float  # The requests that the workers are serving.
    backlog: float  # The requests that wait for the workers.
    is_full: bool  # Whether the pool is what limits its fleet.


class Scaler:
    def __init__(self, workers: int, *, batches: bool) -> None:
        """With `batches`, an engine looks busy with one request, but has room for many more."""
        self.wanted = max(workers, 1)
        self.use = 0.0
        self._batches = batches
        self._capacity = math.inf  # The requests that each worker was serving when it was full.
        self._full_samples = 0
        self._needs: deque[float] = deque(maxlen=_SHORT_SAMPLES)
        self._means: deque[float] = deque(maxlen=_LONG_SAMPLES)

    def observe(self, load: Load) -> None:
        if not load.serving:  # An outage says nothing of the demand.
            self.use = 0
            return
        busy = self._busy(load)
        self.use = min(busy / load.serving, 1)
        self._needs.append(busy / _TARGET_USE)
        if load.is_full:
            self.wanted = max(self.wanted, load.serving)
        if len(self._needs) < _SHORT_SAMPLES:
            self.wanted = max(self.wanted, load.serving)  # Workers may still be joining.
            return
        self._means.append(need := fmean(self._needs))
        if need > self.wanted * _TOLERANCE:
            self.wanted = math.ceil(need)
        elif len(self._means) == _LONG_SAMPLES:
            least = load.serving if load.is_full else 1
            self.wanted = max(min(math.ceil(max(self._means) * _TOLERANCE), self.wanted), least)

    def _busy(self, load: Load) -> float:
        each = load.working / load.serving
        self._full_samples = self._full_samples + 1 if load.is_full else 0
        if load.is_full:
            if self._batches and self._full_samples >= _LASTING_SAMPLES:  # More than a brief stall.
                self._capacity = max(each, 1)
            # The need is based on the serving workers, so it stays put while new ones start.
            shortfall = load.backlog / max(load.working, load.serving) / 4
            return load.serving * (1 + min(shortfall, _MOST_SHORTFALL))
        self._capacity = max(self._capacity, each)
        return max(load.busy, load.working / self._capacity)
