"""Tries a fleet's workers alone and in pairs, and says what to change."""

import asyncio
from collections.abc import AsyncIterator

from epd_proxy.checking.bypasses import try_own_encoding, try_own_prefill, try_recomputing
from epd_proxy.checking.pictures import try_any_picture, try_pictures
from epd_proxy.checking.store import try_mount, try_staleness
from epd_proxy.checking.trials import Outcome, Route, Trials, Verdict
from epd_proxy.config.schema import Config, Stage
from epd_proxy.errors import ProxyError
from epd_proxy.fleet import broadcast
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.runtime import Runtime

Finding = tuple[str, Verdict]  # The text names the workers that the verdict is about.

_OTHER_MODEL = (
    "Load one model everywhere. No picture was sent: another model's embedding can kill an engine."
)


class Diagnosis:
    def __init__(self, runtime: Runtime, config: Config, fleet: Fleet) -> None:
        self._runtime = runtime
        self._config = config
        self._fleet = fleet
        self._model = next(iter(fleet.config.models), "")
        self._weights = ""  # The weights of the first worker that names its own.

    async def run(self) -> AsyncIterator[Finding]:
        usable: dict[Stage, list[WorkerState]] = {}
        # Decode first: its model is the one that clients are offered.
        for stage, pool in reversed(self._fleet.pools.items()):
            workers, usable[stage] = list(pool.workers.values()), []
            if not workers:
                is_dynamic = self._fleet.config.dynamic_registration
                result = "no workers are listed or found by DNS"
                yield stage, Verdict("unsure" if is_dynamic else "FAIL", result)
            answers = await asyncio.gather(*map(self._models, workers))
            for worker, answer in zip(workers, answers, strict=True):
                verdict = self._judge_models(answer)
                if verdict.mark == "ok":
                    usable[stage].append(worker)
                yield _names(worker), verdict
        async for finding in self._try_routes(usable):
            yield finding

    async def _models(self, worker: WorkerState) -> dict[str, str] | ProxyError | None:
        """The path of each model that the worker serves, by name; None if it has no such list."""
        pool, key = self._fleet.pools[worker.stage], broadcast.key_from_environment()
        try:
            await broadcast.get(self._runtime.calls, pool, worker, "/health", key)
            if worker.stage == "encode" and self._fleet.hands_off_encoding:
                return None
            reply = await broadcast.get(self._runtime.calls, pool, worker, "/v1/models", key)
        except ProxyError as error:
            return error
        cards = reply.get("data")
        return {
            str(card.get("id")): str(card.get("root") or "")
            for card in (cards if isinstance(cards, list) else ())
            if isinstance(card, dict)
        }

    def _judge_models(self, served: dict[str, str] | ProxyError | None) -> Verdict:
        if served is None:
            return Verdict("ok", "is healthy")
        if isinstance(served, ProxyError):
            if served.status in (401, 403):
                advice = "Set the fleet's api_key, or OPENAI_API_KEY."
            else:
                advice = "Start it, or correct its URL."
            return Verdict("FAIL", served.message, advice)
        if not served:
            return Verdict("FAIL", "/v1/models lists no model", "Correct its URL.")
        self._model = self._model or next(iter(served))
        wanted = self._fleet.config.models or (self._model,)
        if missing := [name for name in wanted if name not in served]:
            result = f"serves {', '.join(served)}, not {missing[0]}"
            return Verdict("FAIL", result, "Give all workers one --served-model-name.")
        root = served[self._model]
        # The last part only, as one model may lie in different folders.
        weights = root.rstrip("/").rpartition("/")[2]
        self._weights = self._weights or weights
        if weights and weights != self._weights:
            return Verdict("FAIL", f"loaded {root}, but others {self._weights}", _OTHER_MODEL)
        return Verdict("ok", f"serves {self._model}")

    async def _try_routes(self, usable: dict[Stage, list[WorkerState]]) -> AsyncIterator[Finding]:
        trials = Trials(self._runtime, self._config, self._fleet.name, self._model)
        encoders = usable.get("encode", [])
        routes: dict[WorkerState, Route] = {}  # Each consumer's route.
        if "prefill" in usable:
            for prefiller, decoder in _covering(usable["prefill"], usable["decode"]):
                route: Route = {"prefill": prefiller, "decode": decoder}
                verdict = _judge_handoff(await trials.send(route))
                if verdict.mark == "ok":
                    routes.setdefault(prefiller, route)
                yield _names(prefiller, decoder), verdict
        else:
            for decoder in usable["decode"]:
                routes[decoder] = {"decode": decoder}
                if not encoders:
                    yield _names(decoder), _judge_text(await trials.send(routes[decoder]))
        fleet, form = self._fleet, self._fleet.config.metadata_format
        if fleet.engine.calls_own_encoders:
            for encoder, consumer in _covering(encoders, list(routes)):
                route = {"encode": encoder, **routes[consumer]}
                yield _names(encoder, consumer), await try_any_picture(trials, route)
            for consumer, route in routes.items() if fleet.encode is None else ():
                yield _names(consumer), await try_any_picture(trials, route)
            return
        sound: Route | None = None  # The first that takes pictures.
        for encoder, consumer in _covering(encoders, list(routes)):
            route = {"encode": encoder, **routes[consumer]}
            verdict = await try_pictures(trials, route, form)
            if verdict.mark != "FAIL":
                sound = sound or route
            yield _names(encoder, consumer), verdict
        publisher = sound["encode"] if sound else None
        if sound and publisher and not fleet.is_pushed_to:
            yield "store", await try_staleness(trials, sound)
            if fleet.config.store is not None:
                yield "store", await try_mount(trials, sound, fleet.config.store)
            for decoder in usable["decode"] if fleet.prefill else ():
                yield _names(decoder), await try_recomputing(trials, decoder, publisher)
        if fleet.may_skip_prefill:
            for decoder in usable["decode"]:
                yield _names(decoder), await try_own_prefill(trials, decoder, publisher, form)
                routes[decoder] = {"decode": decoder}
        if fleet.may_skip_encode:
            for consumer, route in routes.items():
                yield _names(consumer), await try_own_encoding(trials, route)


def _names(*workers: WorkerState) -> str:
    return " -> ".join(f"{worker.stage} {worker.url}" for worker in workers)


def _judge_text(outcome: Outcome) -> Verdict:
    if outcome.error:
        return Verdict("FAIL", outcome.error.message)
    return Verdict("ok", "answers text")


def _judge_handoff(outcome: Outcome) -> Verdict:
    advice = "Give both a --kv-transfer-config with the fleet's kv_connector, and see their logs."
    if outcome.error:
        return Verdict("FAIL", outcome.error.message, advice)
    if not outcome.had_handoff:
        return Verdict("FAIL", "prefill hands nothing over", advice)
    return Verdict("ok", "hands over")


def _covering(
    senders: list[WorkerState], takers: list[WorkerState]
) -> list[tuple[WorkerState, WorkerState]]:
    """Every sender with the first taker, and every taker with the first sender."""
    if not (senders and takers):
        return []
    return [(senders[0], taker) for taker in takers] + [(each, takers[0]) for each in senders[1:]]
