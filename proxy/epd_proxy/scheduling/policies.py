"""The policies that need no estimate of a request's work, and the choice of an encoder."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from epd_proxy.scheduling.engines import Engine

_LOAD_BOUND = 1.25  # With `affinity`, an engine may have this many times its share of the load.
# An engine batches a few requests at no cost, while moving one away loses its cached prefix.
_SLACK_REQUESTS = 4
# Multiples of this number spread evenly over any weights, so round robin needs no state.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MAX_DRAW = 2**64 - 1

Load = Callable[[Engine], float]
_REQUESTS: Load = attrgetter("open")


def pick(engines: Sequence[Engine], key: Callable[[], int | None] | None) -> Engine:
    """Picks a prefill or decode engine. `key` gives the conversation, for `affinity`."""
    if len(engines) == 1:
        return engines[0]
    policy = engines[0].pool.policy
    if policy == "round_robin":
        return _in_turn(engines)
    if policy == "least_work":  # With no prompt to weigh, only the engine's backlog counts.
        return _least_loaded(engines, _ahead)
    return affinity(engines, key() if key and policy == "affinity" else None)


def pick_encoder(
    engines: Sequence[Engine], key: int, seconds: float, planned: Mapping[Engine, float]
) -> Engine:
    """`seconds` is the item's work, and `planned` is work that the engines will get with it."""
    policy = engines[0].pool.policy
    if policy == "round_robin":
        return _in_turn(engines)
    if policy != "least_work":
        load = {engine: engine.work + planned.get(engine, 0) for engine in engines}.__getitem__
        return affinity(engines, key if policy == "affinity" else None, load, seconds, slack=1e-9)
    # An item goes to its hashed encoder, which may have it cached, unless that is clearly busier.
    best = home = rendezvous(engines, key)
    soonest = at_home = math.inf
    for engine in engines:
        ahead = engine.work + planned.get(engine, 0.0) + engine.foreign * seconds
        done_in = ahead / engine.weight + seconds * engine.slowness
        if done_in < soonest:
            best, soonest = engine, done_in
        if engine is home:
            at_home = done_in
    return home if at_home <= seconds or at_home <= soonest + seconds / 2 else best


def affinity(
    engines: Sequence[Engine],
    key: int | None,
    load: Load = _REQUESTS,
    cost: float = 1,
    slack: float = _SLACK_REQUESTS,
) -> Engine:
    """The same key goes to the same engine, unless that would overload it."""
    if key is None:
        return _least_loaded(engines, load)
    if load(home := rendezvous(engines, key)) < slack:
        return home
    bound = _LOAD_BOUND * (sum(map(load, engines)) + cost) / sum([e.weight for e in engines])
    roomy = [e for e in engines if load(e) < slack or load(e) + cost <= bound * e.weight]
    return rendezvous(roomy, key) if roomy else _least_loaded(engines, load)


def rendezvous(engines: Sequence[Engine], key: int) -> Engine:
    """Rendezvous hashing: every process agrees, and a new engine takes only its share of keys."""
    best, highest, is_weighted = engines[0], -math.inf, engines[0].pool.is_weighted
    key &= _MAX_DRAW
    for engine in engines:
        # The key and the seeds are hashes already, so one multiplication mixes them well enough.
        draw: float = key * engine.seed & _MAX_DRAW
        if is_weighted:
            draw = math.log((draw + 1) / 2**64) / engine.weight
        if draw > highest:
            best, highest = engine, draw
    return best


def _ahead(engine: Engine) -> float:
    return engine.unread_seconds + engine.all_calls() * engine.pool.costs.per_call * engine.slowness


def _least_loaded(engines: Sequence[Engine], load: Load) -> Engine:
    start = engines[0].pool.turn % len(engines)  # Engines that tie take turns.
    if not load(engines[start]):
        return engines[start]
    in_turn = [*engines[start:], *engines[:start]]
    return min(in_turn, key=lambda engine: load(engine) / engine.weight)


def _in_turn(engines: Sequence[Engine]) -> Engine:
    pool = engines[0].pool
    if not pool.is_weighted:
        return engines[pool.turn % len(engines)]
    point = pool.turn * _GOLDEN_RATIO % 1 * sum(engine.weight for engine in engines)
    for engine in engines:
        if (point := point - engine.weight) < 0:
            return engine
    return engines[-1]
