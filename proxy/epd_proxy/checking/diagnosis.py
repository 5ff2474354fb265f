"""Tries a fleet's workers alone and in pairs, and says what to change."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace

from epd_proxy.checking.bypasses import try_own_encoding, try_own_prefill, try_recomputing
from epd_proxy.checking.media import for_own_modality, try_any_picture, try_media
from epd_proxy.checking.ranks import try_last_rank
from epd_proxy.checking.revisions import compare_workers
from epd_proxy.checking.store import try_mount
from epd_proxy.checking.trials import Outcome, Route, Trials, Verdict
from epd_proxy.config.schema import Config, Stage
from epd_proxy.errors import ProxyError
from epd_proxy.fleet import broadcast
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.wire.body import Json

Finding = tuple[str, Verdict]  # The text names the workers that the verdict is about.

_MAX_MODEL_NAMES = 8  # Trying one name takes about ten requests.
_ONE_NAME = "Give all workers one --served-model-name."
_TOWER_ADAPTER = (
    "The consumer wants embeddings made with this adapter. Start the encoders with "
    "--enable-tower-connector-lora too, and load it there."
)


class Diagnosis:
    def __init__(self, runtime: Runtime, config: Config, fleet: Fleet) -> None:
        self._runtime = runtime
        self._config = config
        self._fleet = fleet
        self._model = next(iter(fleet.config.models), "")
        self._bases: dict[str, str] = {}  # The base model of each adapter.
        self._names: dict[str, list[str]] = {}  # What each worker serves, by its URL.

    async def run(self) -> AsyncIterator[Finding]:
        usable: dict[Stage, list[WorkerState]] = {}
        # Decoders come first, because clients are offered the model that decoders serve.
        for stage, pool in reversed(self._fleet.pools.items()):
            workers, usable[stage] = list(pool.workers.values()), []
            if not workers:
                is_dynamic = self._fleet.config.dynamic_registration
                result = "no workers are listed or found"
                yield stage, Verdict("unsure" if is_dynamic else "FAIL", result)
            answers = await asyncio.gather(*map(self._models, workers))
            for worker, answer in zip(workers, answers, strict=True):
                verdict = self._judge_models(worker, answer)
                if verdict.status == "ok" and worker.config.dp_size > 1:
                    calls = self._runtime.calls
                    verdict = await try_last_rank(calls, pool, worker, self._model) or verdict
                if verdict.status == "ok":
                    usable[stage].append(worker)
                yield _names(worker), verdict
        verdicts = await compare_workers(self._runtime.surveyor, self._fleet)
        for stage, workers in usable.items():
            for worker in [each for each in workers if each in verdicts]:
                yield _names(worker), verdicts[worker]
                if (
                    verdicts[worker].status == "FAIL"
                ):  # Another model's embedding can kill an engine.
                    usable[stage].remove(worker)
        async for finding in self._try_routes(usable):
            yield finding

    async def _models(self, worker: WorkerState) -> dict[str, Json] | ProxyError | None:
        """The worker's model cards by name, or None for a worker that has no /v1/models."""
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
            str(card.get("id")): card
            for card in (cards if isinstance(cards, list) else ())
            if isinstance(card, dict)
        }

    def _judge_models(
        self, worker: WorkerState, served: dict[str, Json] | ProxyError | None
    ) -> Verdict:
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
        self._names[worker.url] = list(served)
        self._bases |= {name: str(c["parent"]) for name, c in served.items() if c.get("parent")}
        first = self._model or next(iter(served))
        self._model = self._bases.get(first, first)
        wanted = self._fleet.config.models or (self._model,)
        if worker.stage == "encode":  # The proxy asks an encoder for an adapter's base model.
            wanted = tuple(self._bases.get(name, name) for name in wanted)
        if missing := [name for name in wanted if name not in served]:
            result = f"serves {', '.join(served)}, not {missing[0]}"
            return Verdict("FAIL", result, _ONE_NAME)
        return Verdict("ok", f"serves {self._model}")

    async def _try_routes(self, usable: dict[Stage, list[WorkerState]]) -> AsyncIterator[Finding]:
        trials = Trials(self._runtime, self._config, self._fleet.name, self._model)
        encoders = usable.get("encode", [])
        routes: dict[WorkerState, Route] = {}  # Each consumer's route.
        if "prefill" in usable:
            for prefiller, decoder in _pairs_to_try(usable["prefill"], usable["decode"]):
                route: Route = {"prefill": prefiller, "decode": decoder}
                verdict = _judge_handoff(await trials.send(route))
                if verdict.status == "ok":
                    routes.setdefault(prefiller, route)
                yield _names(prefiller, decoder), verdict
        else:
            for decoder in usable["decode"]:
                routes[decoder] = {"decode": decoder}
                if not encoders:
                    yield _names(decoder), _judge_text(await trials.send(routes[decoder]))
        fleet, form = self._fleet, self._fleet.config.metadata_format
        if fleet.engine.calls_own_encoders:
            for encoder, consumer in _pairs_to_try(encoders, list(routes)):
                route = {"encode": encoder, **routes[consumer]}
                yield _names(encoder, consumer), await try_any_picture(trials, route)
            for consumer, route in routes.items() if fleet.encode is None else ():
                yield _names(consumer), await try_any_picture(trials, route)
            return
        if encoders and routes:
            first = {"encode": encoders[0], **next(iter(routes.values()))}
            trials = await for_own_modality(trials, first)
        working: Route | None = None  # The first route on which media works.
        for encoder, consumer in _pairs_to_try(encoders, list(routes)):
            route = {"encode": encoder, **routes[consumer]}
            verdict = await try_media(trials, route, form)
            if verdict.status != "FAIL":
                working = working or route
            yield _names(encoder, consumer), verdict
        if working:
            async for finding in self._try_other_names(trials, working):
                yield finding
        publisher = working["encode"] if working else None
        if working and publisher and not fleet.is_pushed_to:
            if fleet.config.store is not None:
                yield "store", await try_mount(trials, working, fleet.config.store)
            for decoder in usable["decode"] if fleet.prefill else ():
                yield _names(decoder), await try_recomputing(trials, decoder, publisher)
        if fleet.may_skip_prefill:
            for decoder in usable["decode"]:
                yield _names(decoder), await try_own_prefill(trials, decoder, publisher, form)
                routes[decoder] = {"decode": decoder}
        if fleet.may_skip_encode:
            for consumer, route in routes.items():
                yield _names(consumer), await try_own_encoding(trials, route)

    async def _try_other_names(self, trials: Trials, route: Route) -> AsyncIterator[Finding]:
        """Clients can ask for any model that the consumer lists, even if the encoder lacks it."""
        encoder, consumer = route["encode"], route.get("prefill") or route["decode"]
        lacked = [
            name
            for name in self._names[consumer.url]
            if name not in self._names[encoder.url]
            and name in self._names[route["decode"].url]
            and (name in self._bases or not self._fleet.config.models)
        ]
        for name in lacked[:_MAX_MODEL_NAMES]:
            form = self._fleet.config.metadata_format
            verdict = await try_media(replace(trials, model=name), route, form)
            if verdict.status == "FAIL":
                advice = _TOWER_ADAPTER if name in self._bases else _ONE_NAME
                verdict = Verdict("FAIL", f"the encoder lacks {name}: {verdict.result}", advice)
            elif verdict.status == "ok":
                verdict = verdict._replace(
                    result=f"{name} works on the embeddings of {self._model}"
                )
            yield _names(encoder, consumer), verdict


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


def _pairs_to_try(
    senders: list[WorkerState], receivers: list[WorkerState]
) -> list[tuple[WorkerState, WorkerState]]:
    """Pairs every sender with the first receiver, and every receiver with the first sender."""
    if not (senders and receivers):
        return []
    return [(senders[0], receiver) for receiver in receivers] + [
        (each, receivers[0]) for each in senders[1:]
    ]
