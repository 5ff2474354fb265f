"""Single requests through chosen workers, on the proxy's own request path."""

import os
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from epd_proxy.config.schema import Auth, Cache, Config, FleetConfig, Retries, Stage
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.hop import Hop
from epd_proxy.fleet.worker import Worker
from epd_proxy.pipeline.context import Caller
from epd_proxy.pipeline.http_link import HttpLink
from epd_proxy.pipeline.link import Reply
from epd_proxy.pipeline.path import serve
from epd_proxy.pipeline.shared import Shared
from epd_proxy.wire.apis.chat import Chat
from epd_proxy.wire.body import Buffer, Json, dumps, loads_object
from epd_proxy.wire.json_request import JsonRequest

Route = dict[Stage, Worker]

_API = Chat()


class Verdict(NamedTuple):
    mark: Literal["ok", "FAIL", "unsure"]
    result: str
    advice: str = ""


@dataclass
class Outcome:
    error: ProxyError | None = None
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    sent: Json = field(default_factory=dict)  # to the consumer
    had_handoff: bool = False
    prompt_tokens: int = 0

    def distance(self, other: "Outcome") -> float:
        if self.text != other.text:
            return float("inf")
        return sum(abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=False))


class _Watching(HttpLink):
    def __init__(self, outcome: Outcome, *, stops_after_encoding: bool) -> None:
        super().__init__(_API, 0, lambda: None)
        self._outcome = outcome
        self._stops = stops_after_encoding

    async def prefill(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Json | None:
        self._see(body)
        return await super().prefill(hop, headers, body)

    async def decode(self, hop: Hop, headers: dict[str, str], body: list[Buffer]) -> Reply:
        sent = self._see(body)
        self._outcome.had_handoff = "kv_transfer_params" in sent or "bootstrap_room" in sent
        return await super().decode(hop, headers, body)

    def _see(self, body: list[Buffer]) -> Json:
        sent = loads_object(b"".join(body))
        self._outcome.sent = self._outcome.sent or sent
        if self._stops:
            raise _EncodedError
        return sent


class _EncodedError(Exception):
    pass


class Trials:
    def __init__(self, shared: Shared, config: Config, fleet: str, model: str) -> None:
        self._shared = shared
        self._config = config
        self._fleet = fleet
        self._model = model

    async def send(
        self,
        route: Route,
        form: str = "raw",
        picture: str | None = None,
        name: str | None = None,
        *,
        only_encode: bool = False,
    ) -> Outcome:
        """Pictures with one `name` get one uuid."""
        shared, outcome = self._shared, Outcome()
        await shared.configure(self._narrowed(route, form))
        parts: list[Json] = [{"type": "text", "text": "What colour is this picture?"}]
        if picture:
            parts.insert(0, {"type": "image_url", "image_url": {"url": picture}, "uuid": name})
        body = {"model": self._model, "messages": [{"role": "user", "content": parts}]}
        raw = dumps({**body, "max_tokens": 4, "temperature": 0, "logprobs": True})
        key = os.environ.get("OPENAI_API_KEY")
        trace = shared.telemetry.begin(_API.path, f"check-{os.urandom(8).hex()}", {})
        link = _Watching(outcome, stops_after_encoding=only_encode)
        caller = Caller(trace, key and f"Bearer {key}", {}, link, lambda size: None)
        try:
            reply = await serve(shared, JsonRequest(_API, raw, shared.config), caller)
        except ProxyError as error:
            outcome.error = error
        except _EncodedError:
            pass
        else:
            reply.close()
            _read_answer(loads_object(reply.body), outcome)
        return outcome

    def _narrowed(self, route: Route, form: str) -> Config:
        """One worker per stage, with no retry, repair or fallback to hide a fault."""
        config, fleet = self._config, self._config.fleets[self._fleet]
        pools = {stage: {"workers": [worker.config]} for stage, worker in route.items()}
        kept = fleet.model_dump(exclude={"encode", "prefill", "decode", "models"})
        narrowed = FleetConfig.model_validate({**kept, **pools, "metadata_format": form})
        return config.model_copy(
            update={
                "fleets": {self._fleet: narrowed},
                "retries": Retries(per_request=0),
                "media": config.media.model_copy(update={"client_uuids": "trust"}),
                "cache": Cache(),
                "auth": Auth(),
            }
        )


def _read_answer(reply: Json, outcome: Outcome) -> None:
    match reply:
        case {"usage": {"prompt_tokens": int(count)}}:
            outcome.prompt_tokens = count
    match reply:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            outcome.text = str(message.get("content") or message.get("reasoning") or "")
            match choice:
                case {"logprobs": {"content": list(tokens)}}:
                    outcome.logprobs = [token["logprob"] for token in tokens]
