"""Single requests through chosen workers, on the proxy's own request path."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import orjson

from epd_proxy.checking.samples import Variant, sample
from epd_proxy.config.schema import Auth, Cache, Config, FleetConfig, Retries, Stage
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.broadcast import key_from_environment
from epd_proxy.fleet.calls import Call
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.loadgen.workload import media_part
from epd_proxy.pipeline.admission import Slot
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.heavy_work import HeavyWork
from epd_proxy.pipeline.links.base import Reply
from epd_proxy.pipeline.links.http import HttpLink
from epd_proxy.pipeline.runtime import Runtime
from epd_proxy.wire.apis.chat import Chat
from epd_proxy.wire.body import Body, Buffer, Json
from epd_proxy.wire.replies import loads_object
from epd_proxy.wire.request import JsonRequest

Route = dict[Stage, WorkerState]  # One worker for each stage.

_CHAT = Chat()


class Verdict(NamedTuple):
    status: Literal["ok", "FAIL", "unsure"]
    result: str
    advice: str = ""


@dataclass
class Outcome:
    error: ProxyError | None = None
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    sent: Json = field(default_factory=dict)  # The body that the consumer was sent.
    had_handoff: bool = False

    @property
    def identifiers(self) -> list[str]:
        """The encoder's names for the embeddings."""
        return [key for key in self.sent.get("ec_transfer_params", {}) if key != "ec_items"]

    def distance(self, other: "Outcome") -> float:
        if self.text != other.text:
            return float("inf")
        return sum(abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=False))


class _RecordingLink(HttpLink):
    def __init__(self, outcome: Outcome, *, stops_after_encoding: bool) -> None:
        super().__init__(_CHAT)
        self._outcome = outcome
        self._stops = stops_after_encoding

    async def prefill(
        self, call: Call, headers: Mapping[str, str], body: list[Buffer]
    ) -> Json | None:
        self._record(body)
        return await super().prefill(call, headers, body)

    async def decode(self, call: Call, headers: Mapping[str, str], body: list[Buffer]) -> Reply:
        sent = self._record(body)
        self._outcome.had_handoff = "kv_transfer_params" in sent or "bootstrap_room" in sent
        return await super().decode(call, headers, body)

    def _record(self, body: list[Buffer]) -> Json:
        sent = loads_object(b"".join(body))
        self._outcome.sent = self._outcome.sent or sent
        if self._stops:
            raise _EncodedError
        return sent


class _EncodedError(Exception):
    pass


class _Trial(Exchange):
    """An exchange whose client is the check itself."""

    def __init__(self, config: Config, body: Json, outcome: Outcome, *, only_encode: bool) -> None:
        headers = {"X-Request-Id": f"check-{os.urandom(8).hex()}"}
        if key := key_from_environment():
            headers["authorization"] = key
        link = _RecordingLink(outcome, stops_after_encoding=only_encode)
        super().__init__(config, _CHAT.path, headers, link)
        self._body = body
        self._outcome = outcome

    async def read(self, slot: Slot, heavy: HeavyWork) -> JsonRequest:
        return JsonRequest(_CHAT, Body(orjson.dumps(self._body), self.config.limits), self.config)

    async def send(self, reply: Reply) -> None:
        _read_answer(loads_object(reply.body), self._outcome)

    async def fail(self, fault: Exception) -> None:
        if isinstance(fault, ProxyError):
            self._outcome.error = fault
        elif not isinstance(fault, _EncodedError):
            raise fault


@dataclass(frozen=True)
class Trials:
    runtime: Runtime
    config: Config
    fleet: str
    model: str
    modality: str = "image"

    def sample(self, variant: Variant = Variant.RED) -> str:
        return sample(self.modality, variant)

    async def send(
        self,
        route: Route,
        form: str = "raw",
        url: str | None = None,
        name: str | None = None,
        *,
        only_encode: bool = False,
    ) -> Outcome:
        """`name` is the media's uuid, so two calls with one name share an embedding."""
        runtime, outcome = self.runtime, Outcome()
        await runtime.configure(self._config_for(route, form))
        parts: list[Json] = [{"type": "text", "text": "What colour is this picture?"}]
        if url:
            parts.insert(0, {**media_part(self.modality, url), "uuid": name})
        body = {"model": self.model, "messages": [{"role": "user", "content": parts}]}
        asked = {**body, "max_tokens": 4, "temperature": 0, "logprobs": True}
        await runtime.driver.serve(_Trial(runtime.config, asked, outcome, only_encode=only_encode))
        return outcome

    def _config_for(self, route: Route, form: str) -> Config:
        """Keeps one worker per stage, with no retry, repair or fallback to hide a fault."""
        config, fleet = self.config, self.config.fleets[self.fleet]
        pools = {
            stage: {"workers": [worker.config.model_copy(update={"drain": False})]}
            for stage, worker in route.items()
        }
        kept = fleet.model_dump(
            exclude={"encode", "prefill", "decode", "models", "objective", "store"}
        )
        narrowed = FleetConfig.model_validate({**kept, **pools, "metadata_format": form})
        return config.model_copy(
            update={
                "fleets": {self.fleet: narrowed},
                "retries": Retries(per_request=0),
                "media": config.media.model_copy(update={"client_uuids": "trust"}),
                "cache": Cache(),
                "auth": Auth(),
                "tenants": {},
            }
        )


def _read_answer(reply: Json, outcome: Outcome) -> None:
    match reply:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            outcome.text = str(message.get("content") or message.get("reasoning") or "")
            match choice:
                case {"logprobs": {"content": list(tokens)}}:
                    outcome.logprobs = [token["logprob"] for token in tokens]
