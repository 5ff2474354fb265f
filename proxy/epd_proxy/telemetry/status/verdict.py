"""Whether a fleet is well, or which stage limits it and why. The first rule that fits wins."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from epd_proxy.config.schema import Config, FleetConfig, Objective, Stage
from epd_proxy.telemetry.snapshots import SILENT_SECONDS, Failure
from epd_proxy.telemetry.status.figures import Figures, outcomes
from epd_proxy.telemetry.status.pools import PoolView, WorkerView, is_recent

Level = Literal["well", "degraded", "limited", "failing", "down"]
LEVELS: tuple[Level, ...] = ("well", "degraded", "limited", "failing", "down")

_USUAL_TTFT = 1  # In seconds, where there is no objective.
_FAILING_PART, _LATE_PART, _LEAST_REQUESTS = 0.05, 0.1, 3
# Without an objective, tokens are too slow at 5 times the usual time, and over 0.1 s.
_SLOWDOWN, _READING_PACE = 5, 0.1
_FIRST_TOKEN, _PER_TOKEN = "epd_first_token_seconds", "epd_time_per_token_seconds"


class Verdict(NamedTuple):
    level: Level
    stage: Stage | None
    text: str  # The rest of a sentence that begins with the fleet's name.
    is_full: bool = False  # Whether more workers in that stage would help.


class Pace(NamedTuple):
    """Judges times per token by the objective, or else by what is usual."""

    objective: float | None
    usual: float | None  # Over all the fleet's streams, for workers whose own history is short.

    def missed(self, seconds: float | None, usual: float | None = None) -> str | None:
        """Describes how the time per token is too slow, or returns None."""
        usual = min(filter(None, (usual, self.usual)), default=None)
        if seconds and self.objective:
            standard = seconds > self.objective and f"an objective of {_time(self.objective)}"
        else:
            is_slow = seconds and usual and seconds > max(_SLOWDOWN * usual, _READING_PACE)
            standard = bool(is_slow) and f"a usual {_time(usual or 0)}"
        return f"a token takes {_time(seconds or 0)}, against {standard}" if standard else None

    def missed_by(self, worker: WorkerView) -> str | None:
        reading = worker.facts.reading
        if worker.labels[1] != "decode" or reading is None:
            return None
        return self.missed(worker.token_seconds, reading.usual_token_seconds)


def verdict(
    config: Config,
    pools: Sequence[PoolView],
    lately: Figures,
    ever: Figures,
    failures: Mapping[str, Sequence[Failure]],
) -> Verdict:
    fleet = config.fleets[name := pools[0].fleet]
    pace = Pace(fleet.objective.tpot, ever.quantile(0.25, _PER_TOKEN, name))
    troubles = list(_unwell_workers(pools, fleet.objective, pace))

    def rules() -> Iterator[Verdict]:
        if outages := list(_outages(fleet, pools)):
            outage = outages[0]._replace(text=", and ".join(each.text for each in outages))
            is_spare = fleet.weight == 0  # The fleet is starting or stopping, and has no traffic.
            yield Verdict("well", None, f"has weight 0, and {outage.text}") if is_spare else outage
        has_own_key = bool(fleet.api_key or config.has_keys)
        yield from _failures(pools, lately, failures.get(name, ()), has_own_key=has_own_key)
        yield from _silent_streams(pools[-1])
        limited = [pool for pool in pools if _is_backed_up(pool, fleet.objective)]
        for pool in sorted(limited, key=lambda pool: -pool.oldest):
            yield _limited(pool, _backlog(pool))._replace(is_full=True)
        yield from _slow_tokens(pools[-1], pace, lately)
        yield from _late_first_tokens(fleet.objective.ttft, pools, lately)
        yield from _differences(pools)
        for stage, _, _ in troubles:
            yield Verdict("degraded", stage, f"is serving, but {_listed(t for *_, t in troubles)}")

    found = next(rules(), Verdict("well", None, "is well"))
    # A dead worker is often the cause of a queue or of failures, so those must not hide it.
    dead = [text for _, what, text in troubles if what == "down"]
    if dead and found.level in ("limited", "failing"):
        return found._replace(text=f"{found.text}. Also, {_listed(dead)}")
    return found


def of_the_proxy(queued: float, lately: Figures) -> str | None:
    """A sentence about the proxy's own limits, which refuse requests before they have a fleet."""
    total, _, refused = outcomes(lately.by("epd_requests_total", 1))
    shed = refused - lately.total("epd_quota_refusals_total")
    if _is_many(shed, total, _FAILING_PART):
        return f"The proxy has refused {shed:.0f} requests in the last 30 s for lack of room."
    return f"The proxy's own limits are reached: {_count(queued, 'request')}." if queued else None


def _is_backed_up(pool: PoolView, objective: Objective) -> bool:
    """Whether much of the pool has a lasting queue, and not just one slow worker."""
    half, queues = len(pool.serving) / 2, sum(worker.backlog > 0 for worker in pool.serving)
    is_wide = pool.backlog >= max(2, half) and (pool.held.requests > 0 or queues > half)
    return is_wide and pool.oldest > _patience(objective)


def _is_many(requests: float, total: float, part: float) -> bool:
    return requests >= max(_LEAST_REQUESTS, part * total)


def _patience(objective: Objective) -> float:
    return (objective.ttft or _USUAL_TTFT) / 2


def _outages(fleet: FleetConfig, pools: Sequence[PoolView]) -> Iterator[Verdict]:
    for pool in reversed(pools):
        if pool.serving:
            continue
        why = f"it has no {pool.stage} workers"
        if workers := [worker.facts for worker in pool.workers if not worker.facts.is_removed]:
            reason = workers[0].reason or f"it is {workers[0].state}"
            why = f"no {pool.stage} worker is in service ({reason})"
        if pool.stage == "prefill" and fleet.prefill and fleet.prefill.bypass == "auto":
            continue
        if pool.stage != "encode":
            yield Verdict("down", pool.stage, f"cannot serve: {why}")
        # With dynamic registration, a fleet has an encode pool even if it never uses one.
        elif (
            fleet.encode
            and not fleet.encode.may_go_raw
            and (workers or not fleet.dynamic_registration)
        ):
            yield Verdict("down", pool.stage, f"cannot serve media: {why}")


def _failures(
    pools: Sequence[PoolView], lately: Figures, latest: Sequence[Failure], *, has_own_key: bool
) -> Iterator[Verdict]:
    statuses = lately.by("epd_fleet_requests_total", 1, pools[0].fleet)
    total, failed, _ = outcomes(statuses)
    if _is_many(failed, total, _FAILING_PART):
        text = f"is failing {failed / total:.0%} of its requests"
        causes = Counter((each.stage, each.error) for each in latest if is_recent(each.at))
        for (stage, error), _ in causes.most_common(1):
            where = f" at {stage}" if stage else ""
            yield Verdict("failing", stage, f"{text}{where}: {_lowered(error)}")
        empty = next((pool.stage for pool in pools if not pool.serving), None)
        status = max((each for each in statuses if each.startswith("5")), key=statuses.__getitem__)
        why = (
            f"it has no {empty} workers" if empty else f"they got status {status} in the last 30 s"
        )
        yield Verdict("failing", empty, f"{text}: {why}")
    if has_own_key and _is_many(statuses.get("401", 0), total, _FAILING_PART):
        yield Verdict("failing", None, "is failing: its workers want another api_key")
    for pool in pools:
        facts = [worker.facts for worker in pool.serving]
        if facts and all(each.cause == "frozen" for each in facts):
            yield Verdict("failing", pool.stage, f"is stuck at {pool.stage}: {facts[0].reason}")


def _silent_streams(pool: PoolView) -> Iterator[Verdict]:
    if sum(worker.is_stalled for worker in pool.serving) > len(pool.serving) / 2:
        yield Verdict("limited", "decode", f"is limited by decode: {_silence(pool.serving)}")


def _silence(workers: Sequence[WorkerView]) -> str:
    silent = sum(worker.facts.silent_streams for worker in workers)
    total = sum(worker.facts.streams for worker in workers)
    return f"{silent} of {total} streams have had no token for {SILENT_SECONDS} s"


def _slow_tokens(pool: PoolView, pace: Pace, lately: Figures) -> Iterator[Verdict]:
    """Judges the time per token, preferring workers' figures: an event may have several tokens."""
    measured = [worker for worker in pool.serving if worker.token_seconds]
    slow = [worker for worker in measured if pace.missed_by(worker)]
    usual = min(
        (w.facts.reading.usual_token_seconds or 0 for w in slow if w.facts.reading), default=0
    )
    if len(slow) > len(pool.serving) / 2 or not measured:
        seconds = pool.token_seconds or lately.mean(_PER_TOKEN, pool.fleet)
        if why := pace.missed(seconds, usual):
            # No number of workers could keep a pace that is better than their usual one.
            would_help = 0 < usual < (pace.objective or math.inf)
            yield Verdict("limited", "decode", f"is limited by decode: {why}", would_help)


def _late_first_tokens(
    ttft: float | None, pools: Sequence[PoolView], lately: Figures
) -> Iterator[Verdict]:
    fleet = pools[0].fleet
    if ttft is None:
        return
    times = lately.by("epd_stage_seconds_total", 1, fleet)
    streams = lately.total(_FIRST_TOKEN, fleet)
    late = lately.over(ttft, _FIRST_TOKEN, fleet)
    requests = lately.total("epd_fleet_requests_total", fleet)
    if _is_many(late, streams, _LATE_PART):
        why = f"{late / streams:.0%} of first tokens miss the objective of {_time(ttft)}"
    else:
        # A whole reply hides its first token, but the earlier stages alone may take too long.
        times = {stage: took for stage, took in times.items() if stage not in ("decode", "stream")}
        if requests < _LEAST_REQUESTS or (before := sum(times.values()) / requests) <= ttft:
            return
        why = (
            f"requests take {_time(before)} to reach decode, against an objective of {_time(ttft)}"
        )
    pool = max(pools, key=lambda pool: times.get(pool.stage, 0))
    for name, what in (("queue", "the proxy's own limits"), ("fetch", "media downloads")):
        if times.get(name, 0) > times.get(pool.stage, 0):
            yield Verdict("limited", None, f"is limited by {what}: {why}")
    yield _limited(pool, why)


def _limited(pool: PoolView, why: str) -> Verdict:
    if not pool.is_preprocessing_bound:
        return Verdict("limited", pool.stage, f"is limited by {pool.stage}: {why}")
    cure = "Add encoders, or start these workers with a higher --api-server-count"
    text = f"is limited by the preprocessing of media at {pool.stage}: {why}. {cure}"
    return Verdict("limited", pool.stage, text)


def _differences(pools: Sequence[PoolView]) -> Iterator[Verdict]:
    found = [(pool.stage, w) for pool in pools for w in pool.workers if w.facts.difference]
    for stage, worker in found:
        what = str(worker.facts.difference).removeprefix("it ")
        more = f" (so do {len(found) - 1} more)" * (len(found) > 1)
        text = f"is serving, but its workers differ: {worker.labels[2]} {what}{more}"
        yield Verdict("degraded", stage, text)


def _unwell_workers(
    pools: Sequence[PoolView], objective: Objective, pace: Pace
) -> Iterator[tuple[Stage, str, str]]:
    """Yields each stage's troubles, as a word and as a clause."""
    for pool in pools:
        troubles = [_trouble(w, objective, pace) for w in pool.workers if w.is_expected]
        reasons = dict(filter(None, reversed(troubles)))
        for what, count in Counter(each[0] for each in troubles if each).items():
            who = f"{count} of {len(troubles)} {pool.stage} workers"
            yield (
                pool.stage,
                what,
                f"{who} {'is' if count == 1 else 'are'} {what} ({reasons[what]})",
            )


def _trouble(worker: WorkerView, objective: Objective, pace: Pace) -> tuple[str, str | None] | None:
    facts = worker.facts
    if worker.is_failing and worker.recent_error:
        return "failing", _lowered(worker.recent_error)
    if facts.state not in ("up", "draining") and facts.cause != "returned":
        return {"ejected": "down", "backed_off": "backed off"}.get(
            facts.state, "slow"
        ), facts.reason
    if worker.is_serving and worker.backlog >= 2 and facts.oldest > 2 * _patience(objective):
        return "behind", f"{worker.labels[2]} has kept a request waiting for {_time(facts.oldest)}"
    if worker.is_stalled:
        return "stalled", f"on {worker.labels[2]}, {_silence([worker])}"
    if why := pace.missed_by(worker):
        return "slow", f"on {worker.labels[2]}, {why}"
    return None


def _listed(texts: Iterable[str]) -> str:
    *others, last = texts
    return f"{', '.join(others)} and {last}" if others else last


def _backlog(pool: PoolView) -> str:
    noun = "media item" if pool.stage == "encode" and not pool.held.requests else "request"
    serving, total = len(pool.serving), sum(w.is_expected for w in pool.workers)
    workers = f"{serving} worker{'s' * (serving != 1)}" + f" of {total}" * (serving < total)
    text = f"{_count(pool.backlog, noun)} for {workers}, the oldest for {_time(pool.oldest)}"
    uses = [(w.facts.reading and w.facts.reading.kv_use) or 0 for w in pool.serving]
    return text + ", and the KV cache is full" * (sum(uses) > 0.9 * len(uses))


def _count(amount: float, noun: str) -> str:
    return f"1 {noun} waits" if amount == 1 else f"{amount:.0f} {noun}s wait"


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _lowered(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]
