"""Ranks layouts by capacity, and finds the fewest cards for a rate.

There may be too many layouts to try them all. So trials go to the most promising layouts, and to
the layouts least like any tried so far. The rest are estimated from their nearest neighbour.
"""

import math
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from multiprocessing import Pool
from statistics import fmean

from epd_proxy.config.schema import STAGES
from epd_proxy.errors import ConfigError
from epd_proxy.planning.capacity import Capacity, Simulator
from epd_proxy.planning.layouts import Layout, layouts_of

MOST_CARDS = 128
# The effort is counted in the scheduler's decisions and not in time, so that a plan is repeatable.
_DECISIONS = 400_000
_ROUND = 8  # This many layouts are searched at once.
_FINALISTS, _OTHER_STARTS = 4, (1 / 3, 2 / 3)
_CLOSE = 0.85  # Above this fraction of the best rate, chance could have decided the order.
_HOPELESS = 4  # A rough rate is never off by as much as this factor.
_TIE = 1.03  # About the spread between searches of one layout.

Search = tuple[Layout, float, float]  # The arguments of `Simulator.capacity`.
Searcher = Callable[[list[Search]], Iterable[Capacity]]
Ranking = dict[Layout, Capacity]  # The best comes first.

_simulator: Simulator  # Each process of the pool keeps a copy, so that it is sent only once.


@contextmanager
def searcher(simulator: Simulator, progress: Callable[[], object]) -> Iterator[Searcher]:
    """Searches on every core."""
    jobs = min(os.cpu_count() or 1, _ROUND)
    with Pool(jobs, initializer=_set_simulator, initargs=(simulator,)) as pool:

        def search(searches: list[Search]) -> Iterator[Capacity]:
            for found in pool.imap(_search, searches):
                progress()
                yield found

        yield search


def _set_simulator(simulator: Simulator) -> None:
    global _simulator
    _simulator = simulator
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent stops the pool.


def _search(search: Search) -> Capacity:
    return _simulator.capacity(*search)


def rank(
    simulator: Simulator,
    cards: int,
    encoder_price: float,
    search: Searcher,
    decisions: int = _DECISIONS,
) -> Ranking:
    layouts = list(layouts_of(cards, encoder_price))
    rough = {layout: simulator.rough_rate(layout) for layout in layouts}
    shapes = {layout: _shape(simulator, layout) for layout in layouts}
    tried: Ranking = {}

    def nearest(layout: Layout, among: Iterable[Layout]) -> tuple[float, Layout]:
        distances = ((math.dist(shapes[layout], shapes[other]), other) for other in among)
        return min(distances, default=(0, layout))

    def estimate(layout: Layout) -> float:
        other = nearest(layout, tried)[1]
        return rough[layout] * (tried[other].rate / rough[other] if tried else 1)

    while len(tried) < len(layouts) and sum(c.decisions for c in tried.values()) < decisions:
        left = sorted(set(layouts) - tried.keys(), key=lambda e: (e.is_split, -estimate(e), e))
        chosen, left = left[: _ROUND // 2], left[_ROUND // 2 :]
        while left and len(chosen) < _ROUND:
            chosen.append(max(left, key=lambda each: nearest(each, [*tried, *chosen])[0]))
            left.remove(chosen[-1])
        searches = [(layout, estimate(layout) or rough[layout], 0.0) for layout in chosen]
        tried |= dict(zip(chosen, search(searches), strict=True))
    _repeat_finalists(tried, search, decisions // 2)
    return in_order({each: tried.get(each) or Capacity(estimate(each)) for each in layouts})


def in_order(found: Ranking) -> Ranking:
    """Sorts by capacity, but puts first the safest of the layouts that tie with the best.

    The safest has the fewest pools, and then the smallest batches, since a log says least about
    large batches. The other layouts' rates are capped at the rate of the first.
    """
    tried = {layout: each for layout, each in found.items() if each.decisions}
    best = max(each.rate for each in tried.values())
    tied = [layout for layout, each in tried.items() if each.rate * _TIE >= best]
    first = min(tied, key=lambda layout: (sum(map(bool, layout)), found[layout].most_running))
    order = sorted(found, key=lambda layout: (layout != first, -found[layout].rate))
    return {e: replace(found[e], rate=min(found[e].rate, found[first].rate)) for e in order}


def _shape(simulator: Simulator, layout: Layout) -> list[float]:
    """Layouts are alike if they have the same pools, equally busy at about the same rate."""
    bounds = simulator.bounds(layout)
    least = min(bounds.values())
    busy = [least / bounds[stage] if stage in bounds else -1 for stage in STAGES]
    return [*busy, math.log(simulator.rough_rate(layout)) / 2]


def _repeat_finalists(tried: Ranking, search: Searcher, decisions: int) -> None:
    """Averages the best layouts and plain workers over searches from other points in the log."""
    order = sorted(tried, key=lambda layout: -tried[layout].rate)
    close = [each for each in order if tried[each].rate > _CLOSE * tried[order[0]].rate]
    finalists = [e for e in order if e in close[:_FINALISTS] or (tried[e].rate and not e.is_split)]
    costs = accumulate(tried[each].decisions * len(_OTHER_STARTS) for each in finalists)
    finalists = [each for each, cost in zip(finalists, costs, strict=True) if cost <= decisions]
    searches = [(e, tried[e].rate, start) for e in finalists for start in _OTHER_STARTS]
    results = list(zip(searches, search(searches), strict=True))
    for layout in finalists:
        rates = [found.rate for (each, _, _), found in results if each == layout]
        tried[layout].rate = fmean([tried[layout].rate, *rates])


def fewest(simulator: Simulator, rate: float, encoder_price: float, search: Searcher) -> Ranking:
    """The ranking for the fewest cards on which some layout serves the rate."""
    rough = max(map(simulator.rough_rate, layouts_of(8, encoder_price))) / 8
    cards, too_few, enough = math.ceil(rate / rough), 0, MOST_CARDS + 1
    if cards > _HOPELESS * MOST_CARDS:
        too_few = MOST_CARDS
    rankings: dict[int, Ranking] = {}
    while enough - too_few > 1:
        cards = max(too_few + 1, min(cards, enough - 1))
        rankings[cards] = rank(simulator, cards, encoder_price, search, _DECISIONS // 4)
        best = next(iter(rankings[cards].values())).rate
        if not best and cards >= len(STAGES):
            return rankings[cards]  # Even an idle fleet misses the objective.
        too_few, enough = (too_few, cards) if best >= rate else (cards, enough)
        cards = math.ceil(cards * rate / best) if best else len(STAGES)
    if enough > MOST_CARDS:
        raise ConfigError(
            f"--rate {rate:g} needs more than {MOST_CARDS} workers; plan for a part of it"
        )
    return rankings[enough]
