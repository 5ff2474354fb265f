"""Turns samples of all processes' telemetry into the page's data and the pools' metrics."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from epd_proxy.config.schema import Config
from epd_proxy.telemetry.metrics import Labels, Series
from epd_proxy.telemetry.snapshots import Snapshot
from epd_proxy.telemetry.status.figures import Figures, outcomes
from epd_proxy.telemetry.status.pools import PoolView, WorkerView, pools_of, workers_of
from epd_proxy.telemetry.status.scaling import Load, Scaler
from epd_proxy.telemetry.status.verdict import LEVELS, Verdict, of_the_proxy, verdict

FORMAT_VERSION = 2
SAMPLE_SECONDS = 5
_POINTS = 15 * 60 // SAMPLE_SECONDS
_LATELY_SAMPLES = 30 // SAMPLE_SECONDS
_REUSED = ("cached", "shared", "repeated")

Json = dict[str, Any]


class StatusReporter:
    """Keeps the recent samples. Each replica's `Control` has one reporter."""

    def __init__(self, now: float) -> None:
        self._samples: deque[tuple[float, Series]] = deque([(now, {})], _LATELY_SAMPLES + 1)
        self._points: deque[tuple[float, dict[str, Json]]] = deque(maxlen=_POINTS)
        self._scalers: dict[Labels, Scaler] = {}

    def sample(self, config: Config, snapshot: Snapshot, now: float) -> None:
        figures = Figures(snapshot.series)
        lately, (last_at, last) = self._lately(figures, now), self._samples[-1]
        fleets = pools_of(config, snapshot, workers_of(snapshot, lately))
        step = figures.since(last, now - last_at)
        self._scalers = {(p.fleet, p.stage): self._scaler(p) for ps in fleets.values() for p in ps}
        for pools in fleets.values():
            found = verdict(config, pools, lately, figures, snapshot.failures)
            for pool in pools:
                is_full = found.is_full and found.stage == pool.stage
                load = Load(len(pool.serving), pool.busy, pool.working, pool.backlog, is_full)
                self._scaler(pool).observe(load)
        self._samples.append((now, snapshot.series))
        points = {name: self._point(name, pools, step) for name, pools in fleets.items()}
        self._points.append((round(time.time(), 1), points))

    def metrics(self, config: Config, snapshot: Snapshot) -> Series:
        series = dict(snapshot.series)
        workers = workers_of(snapshot, Figures({}))
        for worker in workers:
            if ("epd_worker_up", worker.labels) in series:
                series |= _worker_metrics(worker)
        for name, pools in pools_of(config, snapshot, workers).items():
            if (weight := config.fleets[name].weight) is not None:
                series["epd_fleet_weight", (name,)] = weight
            for pool in pools:
                labels, scaler = (pool.fleet, pool.stage), self._scaler(pool)
                series["epd_pool_workers_serving", labels] = len(pool.serving)
                series["epd_pool_workers_wanted", labels] = scaler.wanted
                series["epd_pool_use_ratio", labels] = round(scaler.use, 3)
                series["epd_pool_backlog", labels] = pool.backlog
        return series

    def report(self, config: Config, snapshot: Snapshot, now: float) -> Json:
        figures = Figures(snapshot.series)
        lately = self._lately(figures, now)
        workers, queued = workers_of(snapshot, lately), figures.total("epd_queued")
        pools = pools_of(config, snapshot, workers).values()
        fleets = [
            self._fleet(config, p, verdict(config, p, lately, figures, snapshot.failures))
            for p in pools
        ]
        in_flight = figures.total("epd_in_flight")
        held = sum(p.held.requests for ps in pools for p in ps)
        crowded = of_the_proxy(queued, lately)
        levels = [fleet["level"] for fleet in fleets] + ["limited"] * bool(crowded)
        rows = [_worker(worker) for worker in workers]
        return {
            "format_version": FORMAT_VERSION,
            "time": round(time.time(), 1),
            "level": max(levels, key=LEVELS.index),
            "summary": _summary(fleets, crowded),
            "in_flight": int(in_flight),
            "queued": int(queued),
            "running": int(max(in_flight - held, 0)),
            "waiting": int(queued + held),
            "fleets": fleets,
            "workers": [row for row in rows if row["state"] != "removed"],
            "removed": [row for row in rows if row["state"] == "removed"],
            "tenants": _tenants(config, figures, lately),
        }

    def _lately(self, figures: Figures, now: float) -> Figures:
        at, series = self._samples[0]
        return figures.since(series, now - at)

    def _scaler(self, pool: PoolView) -> Scaler:
        known = self._scalers.get((pool.fleet, pool.stage))
        return known or Scaler(len(pool.workers), batches=pool.stage == "decode")

    def _point(self, name: str, pools: list[PoolView], step: Figures) -> Json:
        total, failed, refused = outcomes(step.by("epd_fleet_requests_total", 1, name))
        items = step.by("epd_media_items_total", 1, name)
        point: dict[str, float | None] = {
            "requests": step.rate(total + step.total("epd_fleet_in_flight", name)),
            "tpot_now": pools[-1].token_seconds,
            "failed": step.rate(failed),
            "refused": step.rate(refused),
            # A request that admission or a quota refuses has no fleet yet.
            "unrouted": step.rate(step.total("epd_fleet_requests_total", "", "429")),
            "reused": _part(sum(items.get(each, 0) for each in _REUSED), sum(items.values())),
        }
        for key, metric in (
            ("ttft", "epd_first_token_seconds"),
            ("tpot", "epd_time_per_token_seconds"),
        ):
            point |= {f"{key}_p{n}": step.quantile(n / 100, metric, name) for n in (50, 90)}
        for pool in pools:
            point[f"{pool.stage}_backlog"] = pool.backlog
            point[f"{pool.stage}_use"] = self._scaler(pool).use
            if pool.stage != "decode":
                skipped = step.total("epd_bypasses_total", name, pool.stage)
                point[f"{pool.stage}_bypassed"] = _part(skipped, total)
        return {key: value and round(value, 4) for key, value in point.items()}

    def _pool(self, pool: PoolView, found: Verdict) -> Json:
        """A pool's figures. They follow the verdict, which is newer than the last sample."""
        scaler, is_full = self._scaler(pool), found.is_full and found.stage == pool.stage
        return {
            "stage": pool.stage,
            "workers": sum(worker.is_expected for worker in pool.workers),
            "serving": len(pool.serving),
            "is_full": is_full,
            "wanted": max(scaler.wanted, len(pool.serving) * is_full),
            "use": 1 if is_full else round(scaler.use, 3),
            "preprocessing_use": round(pool.front_end_use, 3),
            "working": sum(worker.working for worker in pool.workers),
            "waiting": sum(worker.waiting for worker in pool.workers),
            "held": pool.held.requests,
            "backlog": pool.backlog,
        }

    def _fleet(self, config: Config, pools: list[PoolView], found: Verdict) -> Json:
        name = pools[0].fleet
        points = [(at, each[name]) for at, each in self._points if name in each]
        keys = dict.fromkeys(key for _, point in points for key in point)
        return {
            "name": name,
            "level": found.level,
            "stage": found.stage,
            "summary": f"Fleet {name} {found.text}.",
            "weight": config.fleets[name].weight,
            "objective": config.fleets[name].objective.model_dump(),
            "pools": [self._pool(pool, found) for pool in pools],
            "history": {
                "time": [at for at, _ in points],
                **{key: [point.get(key) for _, point in points] for key in keys},
            },
        }


def _summary(fleets: list[Json], crowded: str | None) -> str:
    worst_first = sorted(fleets, key=lambda fleet: -LEVELS.index(fleet["level"]))
    sentences = [fleet["summary"] for fleet in worst_first if fleet["level"] != "well"]
    if crowded:
        return " ".join([*sentences, crowded])
    if sentences:
        return " ".join(sentences) + " The rest are well." * (len(sentences) < len(fleets))
    if len(fleets) > 1 and all(fleet["summary"].endswith(" is well.") for fleet in fleets):
        return f"All {len(fleets)} fleets are well."
    return " ".join(fleet["summary"] for fleet in fleets)


def _part(amount: float, total: float) -> float | None:
    return amount / total if total else None


def _worker_metrics(worker: WorkerView) -> Series:
    labels, facts = worker.labels, worker.facts
    series: Series = {
        ("epd_worker_requests", (*labels, "working")): worker.working,
        ("epd_worker_requests", (*labels, "waiting")): worker.waiting,
    }
    if labels[1] == "encode":
        series["epd_worker_media_items", labels] = facts.items
    if facts.reading and facts.reading.kv_use is not None:
        series["epd_worker_kv_ratio", labels] = facts.reading.kv_use
    return series


def _worker(worker: WorkerView) -> Json:
    labels, facts, reading = worker.labels, worker.facts, worker.facts.reading
    return {
        **dict(zip(("fleet", "stage", "url"), labels, strict=True)),
        "state": "removed" if facts.is_removed and not facts.requests else facts.state,
        "reason": facts.reason,
        "state_seconds": round(facts.state_seconds, 1),
        "failing": worker.is_failing,
        "revision": facts.revision,
        "difference": facts.difference,
        "requests": facts.requests,
        "media_items": facts.items,
        "working": worker.working,
        "waiting": worker.waiting,
        "kv_use": reading and reading.kv_use,
        "token_seconds": reading and reading.token_seconds,
        "call_seconds": worker.call_seconds,
        "recent_calls": worker.calls + worker.faults,
        "recent_failures": worker.faults,
        "failures": [{"time": round(at, 1), "error": error} for at, error in facts.failures[::-1]],
    }


def _tenants(config: Config, figures: Figures, lately: Figures) -> list[Json]:
    rows = []
    for name in [*config.tenants, *[""] * bool(config.auth.api_keys)]:
        total, failed, refused = outcomes(lately.by("epd_tenant_requests_total", 1, name))
        tokens: Mapping[str, float] = lately.by("epd_tokens_total", 2, name)
        ended = tokens.get("prompt", 0) + tokens.get("output", 0)
        rows.append(
            {
                "name": name,
                "in_flight": int(figures.total("epd_tenant_in_flight", name)),
                "waiting": int(figures.total("epd_tenant_waiting", name)),
                "requests_per_s": lately.rate(total + lately.total("epd_tenant_in_flight", name)),
                "failed_per_s": lately.rate(failed),
                "refused_per_s": lately.rate(refused),
                "tokens_per_s": lately.rate(ended + lately.total("epd_tenant_open_tokens", name)),
                "ttft_p90": lately.quantile(0.9, "epd_tenant_first_token_seconds", name),
                "quotas": figures.by("epd_quota_used_ratio", 1, name),
            }
        )
    return rows
