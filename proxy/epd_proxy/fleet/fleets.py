"""The fleets that the configuration describes, kept in step with it."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator

from epd_proxy.config.engines import ENGINES
from epd_proxy.config.schema import Config, FleetConfig, PoolConfig, Stage
from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.fleet.budget import RetryBudget
from epd_proxy.fleet.departures import Departures
from epd_proxy.fleet.discovery.dns import Discovery
from epd_proxy.fleet.dispatch import Dispatcher
from epd_proxy.fleet.failures import NoWorkerError
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.scheduling.events import Configured


class Fleet:
    """The pools that serve one model.

    A reload makes a new fleet over the same pools, so a running request keeps its settings.
    """

    def __init__(
        self,
        name: str,
        config: FleetConfig,
        pools: dict[Stage, Pool],
        budget: RetryBudget,
    ) -> None:
        self.name = name
        self.config = config
        self.engine = ENGINES[config.engine]
        self.kv_connector = self.engine.kv_connector or config.kv_connector
        self.budget = budget
        self.pools = pools
        self.is_replaced = False
        self._listed: set[str] = set()
        self.encode = pools.get("encode")
        self.prefill = pools.get("prefill")
        self.decode = pools["decode"]
        self.dispatcher = self.decode.dispatcher
        self.scheduler = self.dispatcher.scheduler
        self.reader = self.prefill or self.decode  # The pool that reads prompts, as a rule.
        self.needs_estimates = self.reader.needs_estimates or self.decode.needs_estimates
        self.may_skip_encode = config.encode is not None and config.encode.bypass == "auto"
        self.may_skip_prefill = config.prefill is not None and config.prefill.bypass == "auto"
        # SGLang's encoders are called at the same time as the consumer, and not before it.
        self.hands_off_encoding = self.engine.calls_own_encoders and self.encode is not None
        consumers = self.reader.workers.values()
        # An encoder that pushes must be told its consumer, which is then chosen before encoding.
        self.is_pushed_to = any(worker.config.ec_zmq_addrs for worker in consumers)

    @property
    def can_serve(self) -> bool:
        return bool(
            self.decode.up and (self.prefill is None or self.prefill.up or self.may_skip_prefill)
        )

    @property
    def can_encode(self) -> bool:
        settings = self.config.encode
        return not (self.encode and settings) or bool(self.encode.up) or settings.may_go_raw

    def token_rates(self) -> list[float]:
        """The learned rates that turn a prompt's sizes into tokens."""
        return (
            self.reader if self.reader.needs_estimates else self.decode
        ).scheduled.costs.tokens.rates

    def base_of(self, model: str | None) -> str | None:
        """The model that an adapter belongs to; None for any other name."""
        for worker in self.decode.listed_by.get(model or "", ()):
            if isinstance(base := (worker.models or {}).get(model or "", {}).get("parent"), str):
                return base
        return None

    def encoder_model(self, model: str | None) -> str | None:
        """The model name for encoders: the base model, unless they have loaded the adapter."""
        if (
            self.encode is None
            or model not in self.encode.listed_by
            or self.encode.listed_by[model]
        ):
            return model
        return self.base_of(model) or model

    def is_encoder_adapter(self, model: str) -> bool:
        """Whether encoders have loaded this adapter, which then changes the vision model."""
        listed_by = self.encode.listed_by.get(model, ()) if self.encode else ()
        return any((worker.models or {}).get(model, {}).get("parent") for worker in listed_by)

    def is_unlisted(self, model: str) -> bool:
        """Whether the workers' lists of models are known, and none has this name."""
        return bool(self._listed) and model not in self._listed

    def index_models(self) -> None:
        known = [w for pool in self.pools.values() for w in pool.workers.values() if w.models]
        listers: dict[str, list[WorkerState]] = defaultdict(list)
        for worker in known:
            for name in worker.models or ():
                listers[name].append(worker)
        self._listed = set(listers)
        for pool in self.pools.values():
            pool.listed_by = {
                name: {worker for worker in workers if worker.stage == pool.stage}
                for name, workers in listers.items()
                if len(workers) < len(known) or (workers[0].models or {})[name].get("parent")
            }

    def check_can_serve(self, *, needs_prefill: bool) -> None:
        needs_prefill = needs_prefill and not self.may_skip_prefill
        for pool in (self.decode, self.prefill if needs_prefill else None):
            if pool is not None and not pool.up:
                raise NoWorkerError(pool.stage)


def _needs_estimates(config: FleetConfig) -> bool:
    bypasses = (pool.bypass == "auto" for pool in (config.encode, config.prefill) if pool)
    return bool(config.objective.ttft or config.objective.tpot or any(bypasses))


class Fleets:
    def __init__(self) -> None:
        self.discovery = Discovery()
        self.by_name: dict[str, Fleet] = {}
        self._departures = Departures()  # The workers of removed pools that requests still use.
        self._by_model: dict[str | None, list[Fleet]] = {}  # A rollout has several fleets.

    def configure(self, config: Config, drained: Collection[str] = ()) -> None:
        before, self.by_name = self.by_name, {}
        for name, settings in config.fleets.items():
            kept = before[name].pools if name in before else {}
            dispatcher, pools = kept["decode"].dispatcher if kept else Dispatcher(), {}
            polls = bool(config.probes.interval)
            dispatcher.apply(
                Configured(settings.objective, config.timeouts.queue, config.has_rivals, polls)
            )
            for stage, pool_config in settings.pools().items():
                pool = pools[stage] = kept.get(stage) or Pool(name, stage, dispatcher)
                workers = self.discovery.expand(pool_config.workers)
                pool.configure(
                    pool_config,
                    workers,
                    config.probes,
                    settings.api_key,
                    time.monotonic(),
                    needs_estimates=config.has_rivals or _needs_estimates(settings),
                    drained=drained,
                )
                pool.engine = ENGINES[settings.engine]
            budget = before[name].budget if name in before else None
            if budget is None or budget.size != config.retries.budget:
                budget = RetryBudget(config.retries.budget)
            self.by_name[name] = Fleet(name, settings, pools, budget)
        for fleet in before.values():
            fleet.is_replaced = True
            for pool in set(fleet.pools.values()).difference(self.pools()):
                if pool.stage == "prefill" and fleet.may_skip_prefill:
                    # These workers may stop once empty, so running requests must bypass them.
                    pool.configure(PoolConfig(), (), config.probes, now=time.monotonic())
                for worker in (*pool.workers.values(), *pool.departures):
                    self._departures.add(worker, time.monotonic())
        self.index_models()

    def index_models(self) -> None:
        """Maps each model to its fleets. An adapter goes to the fleet of its base model."""
        self._by_model, adapters = {}, defaultdict(list)
        for fleet in self:
            fleet.index_models()
            for model in fleet.config.models or [None]:
                self._by_model.setdefault(model, []).append(fleet)
            for name in fleet.decode.listed_by:
                if fleet.base_of(name) in fleet.config.models:
                    adapters[name].append(fleet)
        self._by_model |= {
            name: each for name, each in adapters.items() if name not in self._by_model
        }

    def __iter__(self) -> Iterator[Fleet]:
        return iter(self.by_name.values())

    @property
    def is_dynamic(self) -> bool:
        return any(fleet.config.dynamic_registration for fleet in self)

    def pools(self) -> list[Pool]:
        return [pool for fleet in self for pool in fleet.pools.values()]

    def workers(self) -> list[WorkerState]:
        return [worker for pool in self.pools() for worker in pool.workers.values()]

    def worker(self, labels: tuple[str, str, str]) -> WorkerState | None:
        name, stage, url = labels
        pools = self.by_name[name].pools.values() if name in self.by_name else ()
        return next((pool.workers.get(url) for pool in pools if pool.stage == stage), None)

    def with_departed(self, now: float) -> list[WorkerState]:
        """All workers, and recently removed ones whose address is not listed again."""
        self._departures.tick(now)
        workers = {worker.labels: worker for worker in self.workers()}
        return [*workers.values(), *(w for w in self._departed() if w.labels not in workers)]

    def draining(self) -> set[WorkerState]:
        """The draining and removed workers, unless their address is in service again."""
        draining = {*self._departed(), *(w for w in self.workers() if w.is_draining)}
        serving = {w.url for w in self.workers() if not w.is_draining} if draining else ()
        return {w for w in draining if w.url not in serving or w.config.drain}

    def _departed(self) -> list[WorkerState]:
        return [*self._departures, *(w for pool in self.pools() for w in pool.departures)]

    def routes_to(self, model: str, fleet_name: str) -> bool:
        fleets = self._by_model.get(model) or self._by_model.get(None, [])
        return any(fleet.name == fleet_name for fleet in fleets)

    def for_model(self, model: str | None, engines: tuple[str, ...]) -> list[Fleet]:
        """One fleet, or the sides of a rollout. `engines` are those that have the request's API."""
        fleets = self._by_model.get(model) or self._by_model.get(None)
        if fleets and (model or fleets[0].config.engine in engines):
            return fleets
        if model:
            raise ProxyError(404, "model: no fleet serves this model; see /v1/models", "model")
        able = [fleet for fleet in self if fleet.config.engine in engines]
        if len(able) > 1 and len({frozenset(fleet.config.models) for fleet in able}) > 1:
            raise bad_request("model", "is required, since several are served")
        return able or [next(iter(self))]
