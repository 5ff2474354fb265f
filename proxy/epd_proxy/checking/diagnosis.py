"""Tries a fleet's workers alone and in pairs, and says what to change."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import NamedTuple

from epd_proxy.checking.trials import Outcome, Trials, new_picture
from epd_proxy.config.schema import Config, Stage
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.hop import Cause, Hop, HopError
from epd_proxy.fleet.worker import Lease, Worker
from epd_proxy.pipeline.shared import Shared
from epd_proxy.wire.body import Json, loads_object

_RED, _BLUE = (220, 30, 30), (30, 30, 220)
_REACH_SECONDS = 10
_SAME_LOGPROBS = 1e-4
_NO_STORE = (
    "Give both the same shared_storage_path on storage that both can see, and the consumer "
    "ec_role ec_consumer. A --media-io-kwargs that only the consumer has looks the same from here."
)
_OWN_OPTIONS = (
    "The encoder has --media-io-kwargs. Give the consumer the same, and the same model path and "
    "store."
)
_OTHER_MODEL = (
    "Load one model everywhere. No picture was sent: another model's embedding can kill an engine."
)
_OWN_SIZES = (
    "Give both the same --mm-processor-kwargs. Metadata works, but a fallback to raw media would "
    "meet an embedding of the wrong size, which can kill the consumer's engine."
)


class Finding(NamedTuple):
    subject: str
    verdict: str  # ok, FAIL or unsure
    result: str
    advice: str = ""


def _name(worker: Worker) -> str:
    return f"{worker.pool.stage} {worker.url}"


class Diagnosis:
    def __init__(self, shared: Shared, config: Config, fleet: Fleet) -> None:
        self._shared = shared
        self._config = config
        self._fleet = fleet
        self._listed = {stage: list(pool.workers.values()) for stage, pool in fleet.pools.items()}
        self._weights: dict[Worker, str] = {}  # of the workers that answer
        self._model = next(iter(fleet.config.models), None)

    async def run(self) -> AsyncIterator[Finding]:
        # Decode first: its model is the one that clients are offered.
        for stage in reversed(self._listed):
            if not self._listed[stage]:
                verdict = "unsure" if self._fleet.config.dynamic_registration else "FAIL"
                yield Finding(stage, verdict, "no workers are listed or found by DNS")
            answers = await asyncio.gather(*map(self._models, self._listed[stage]))
            for worker, answer in zip(self._listed[stage], answers, strict=True):
                yield self._judge_models(worker, answer)
        usable = {
            s: [w for w in listed if w in self._weights] for s, listed in self._listed.items()
        }
        if not usable["decode"] or not usable.get("prefill", True):
            return
        trials = Trials(self._shared, self._config, self._fleet.name, self._model or "")
        async for finding in self._try_pairs(trials, usable):
            yield finding

    async def _models(self, worker: Worker) -> list[Json] | ProxyError:
        key = os.environ.get("OPENAI_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            for path in ("/health", "/v1/models"):
                async with Hop(
                    self._shared.transport, Lease(worker, 0, None), _REACH_SECONDS
                ) as hop:
                    reply = await (await hop.send(path, headers, None)).read()
        except ProxyError as error:
            return error
        return [model for model in loads_object(reply).get("data") or [] if isinstance(model, dict)]

    def _judge_models(self, worker: Worker, models: list[Json] | ProxyError) -> Finding:
        if isinstance(models, ProxyError):
            is_key = models.status in (401, 403)
            advice = (
                "Set the fleet's api_key, or OPENAI_API_KEY."
                if is_key
                else "Start it, or correct its URL."
            )
            return Finding(_name(worker), "FAIL", models.message, advice)
        served = {str(model.get("id")): str(model.get("root") or "") for model in models}
        self._model = self._model or next(iter(served), None)
        wanted = self._fleet.config.models or (self._model or "",)
        if missing := [name for name in wanted if name not in served]:
            result = f"serves {', '.join(served) or 'nothing'}, not {missing[0]}"
            return Finding(
                _name(worker), "FAIL", result, "Give all workers one --served-model-name."
            )
        # The last part only, as one model may lie in different folders.
        root = served[wanted[0]]
        weights, others = (
            root.rstrip("/").rpartition("/")[2],
            next(iter(self._weights.values()), ""),
        )
        if weights and others and weights != others:
            return Finding(
                _name(worker), "FAIL", f"loaded {root}, but others {others}", _OTHER_MODEL
            )
        self._weights[worker] = weights
        return Finding(_name(worker), "ok", f"serves {wanted[0]}")

    async def _try_pairs(
        self, trials: Trials, usable: dict[Stage, list[Worker]]
    ) -> AsyncIterator[Finding]:
        routes: dict[Worker, dict[Stage, Worker]] = {}  # by consumer
        for prefiller, decoder in _covering(usable.get("prefill", []), usable["decode"]):
            route: dict[Stage, Worker] = {"prefill": prefiller, "decode": decoder}
            finding = _judge_handoff(route, await trials.send(route))
            if finding.verdict == "ok":
                routes.setdefault(prefiller, route)
            yield finding
        if "prefill" not in usable:
            routes = {decoder: {"decode": decoder} for decoder in usable["decode"]}
            for decoder in routes if "encode" not in usable else ():
                error = (await trials.send(routes[decoder])).error
                yield Finding(
                    _name(decoder),
                    "FAIL" if error else "ok",
                    error.message if error else "answers text",
                )
        for encoder, consumer in _covering(usable.get("encode", []), list(routes)):
            subject = f"{_name(encoder)} -> {_name(consumer)}"
            verdict = await self._try_pictures(trials, {"encode": encoder, **routes[consumer]})
            yield Finding(subject, *verdict)

    async def _try_pictures(
        self, trials: Trials, route: dict[Stage, Worker]
    ) -> tuple[str, str, str]:
        encoded = await trials.send(route, "json", new_picture(_RED), only_encode=True)
        if encoded.error:
            return "FAIL", encoded.error.message, "See the encoder's log."
        identifiers = [
            key for key in encoded.sent.get("ec_transfer_params", {}) if key != "ec_items"
        ]
        if not identifiers:
            advice = "Give the encoder an --ec-transfer-config with ec_role ec_producer."
            return "FAIL", "the encoder publishes nothing", advice
        not_found = _OWN_OPTIONS if identifiers[0].startswith("content:") else _NO_STORE
        has_metadata = "image_embeds" in encoded.sent["messages"][0]["content"][0]
        taken, tokens = [], 0
        for form in ("json", "base64") if has_metadata else ():
            outcome = await trials.send(route, form, new_picture(_RED))
            if outcome.error is None:
                taken.append(form)
                tokens = outcome.prompt_tokens
            elif _failed_with_500(outcome.error, route.get("prefill") or route["decode"]):
                return "FAIL", "the consumer does not find the embedding", not_found
            elif outcome.error.status not in (400, 422):
                return "FAIL", outcome.error.message, "See that worker's log."
        if tokens and (own := await _own_tokens(trials, route)) not in (0, tokens):
            result = f"a prompt has {tokens} tokens by the encoder's sizes, {own} by the consumer's"
            return "FAIL", result, _OWN_SIZES
        verdict, result, advice = await _try_raw(trials, route, not_found)
        fixed = self._fleet.config.metadata_format
        if verdict != "FAIL" and has_metadata and fixed not in ("auto", "raw", *taken):
            return "FAIL", f"the consumer refuses {fixed}", "Set metadata_format: auto."
        if verdict == "FAIL":
            return verdict, result + (f"; {' and '.join(taken)} work" if taken else ""), advice
        forms = ", ".join([*taken, "raw"]) + (
            "" if has_metadata else " (the model has no metadata)"
        )
        return (
            ("ok", f"takes {forms}", "") if taken else (verdict, f"takes {forms}; {result}", advice)
        )


async def _own_tokens(trials: Trials, route: dict[Stage, Worker]) -> int:
    """The prompt's length when the consumer sizes a picture itself. No embedding is stored."""
    alone = dict(route)
    del alone["encode"]
    return (await trials.send(alone, "raw", new_picture(_RED))).prompt_tokens


async def _try_raw(
    trials: Trials, route: dict[Stage, Worker], not_found: str
) -> tuple[str, str, str]:
    """A consumer that lacks an embedding encodes raw media itself, and says nothing.

    So it is sent a blue picture under the uuid of a red one. Its answer shows which it used.
    """
    name, red, blue = os.urandom(16).hex(), new_picture(_RED), new_picture(_BLUE)
    await trials.send(route, "raw", red, name, only_encode=True)
    disguised = await trials.send(route, "raw", blue, name)
    as_red, as_blue = [await trials.send(route, "raw", picture) for picture in (red, blue)]
    if error := as_red.error or as_blue.error or disguised.error:
        advice = "Give both the same --mm-processor-kwargs, and see the consumer's log."
        return "FAIL", f"raw media fails: {error.message}", advice
    to_red, to_blue = disguised.distance(as_red), disguised.distance(as_blue)
    if as_red.distance(as_blue) < _SAME_LOGPROBS or to_red == to_blue:
        advice = "The model answers two pictures alike. Compare the workers' flags by hand."
        return "unsure", "cannot tell whether the stored embedding is used", advice
    if to_blue < to_red:
        return "FAIL", "the consumer encodes raw media a second time", not_found
    return "ok", "uses the stored embedding", ""


def _failed_with_500(error: ProxyError, worker: Worker) -> bool:
    # By URL, since each trial has workers of its own.
    return (
        isinstance(error, HopError)
        and error.cause is Cause.FAILED
        and error.worker.url == worker.url
    )


def _judge_handoff(route: dict[Stage, Worker], outcome: Outcome) -> Finding:
    subject = " -> ".join(map(_name, route.values()))
    advice = "Give both a --kv-transfer-config with the fleet's kv_connector, and see their logs."
    if outcome.error:
        return Finding(subject, "FAIL", outcome.error.message, advice)
    if not outcome.had_handoff:
        return Finding(subject, "FAIL", "prefill hands nothing over", advice)
    return Finding(subject, "ok", "hands over")


def _covering(senders: list[Worker], takers: list[Worker]) -> list[tuple[Worker, Worker]]:
    """Every sender with the first taker, and every taker with the first sender."""
    if not (senders and takers):
        return []
    return [(senders[0], taker) for taker in takers] + [(each, takers[0]) for each in senders[1:]]
