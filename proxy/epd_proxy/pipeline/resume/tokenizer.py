"""Uses a decoder's tokenizer and chat template, through its HTTP routes."""

import contextlib
from collections.abc import Sequence
from time import monotonic
from typing import Any

from epd_proxy.fleet.broadcast import probe_id
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.failures import Cause, NoWorkerError, WorkerError
from epd_proxy.fleet.leases import side_lease
from epd_proxy.fleet.pool import engines_of
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.plan import eligible
from epd_proxy.wire.body import Json, dump
from epd_proxy.wire.replies import loads_object

_SECONDS = 10
_MOST_WORKERS = 3
_TEMPLATE_KEYS = (
    *("messages", "tools", "documents", "chat_template", "chat_template_kwargs"),
    *("reasoning_effort", "add_special_tokens", "add_generation_prompt", "continue_final_message"),
)
# Only the text after the media matters here, so a dot replaces each media item.
_FOR_MEDIA = {"type": "text", "text": "."}
# The key in `notes` for a worker that renders a chat's messages even when it is sent their ids.
IGNORES_PROMPT_IDS = "ignores_prompt_ids"


class Tokenizer:
    """Each method gives None if the worker refuses."""

    def __init__(self, exchange: Exchange, calls: Calls) -> None:
        self._exchange = exchange
        self._calls = calls
        self._failed: set[WorkerState] = set()

    async def ids(self, text: str, *, is_prompt: bool = False) -> list[int] | None:
        fields = {"prompt": text, "add_special_tokens": is_prompt}
        return await self._tokenize(fields)

    async def prompt(self, chat: Json) -> list[int] | None:
        fields = {key: chat[key] for key in _TEMPLATE_KEYS if key in chat}
        if self._exchange.fleet.engine.name == "sglang":
            fields.pop("add_generation_prompt", None)  # SGLang's chats ignore this field.
        return await self._tokenize(fields)

    async def text(self, ids: Sequence[int]) -> str | None:
        if not ids:
            return ""
        reply = await self._ask("/detokenize", {"tokens": list(ids), "skip_special_tokens": False})
        return text if isinstance(text := reply.get("prompt", reply.get("text")), str) else None

    async def default_sampling(self) -> Json:
        """The model's own defaults. vLLM shows them only with --enable-scale-out."""
        if self._exchange.fleet.engine.name == "vllm":
            # A separate tokenizer, so that a failure here does not rule the worker out.
            asker = Tokenizer(self._exchange, self._calls)
            chat = {"messages": [{"role": "user", "content": "."}]}
            with contextlib.suppress(NoWorkerError):
                reply = await asker._ask("/v1/chat/completions/render", chat, is_probe=True)
                return found if isinstance(found := reply.get("sampling_params"), dict) else {}
        return {}

    def takes_prompt_ids(self) -> bool:
        """Whether a chat may bring its prompt's ids, as far as the decoders have shown."""
        return not any(IGNORES_PROMPT_IDS in w.notes for w in self._exchange.fleet.decode.up)

    async def _tokenize(self, fields: Json) -> list[int] | None:
        ids = (await self._ask("/tokenize", fields)).get("tokens")
        return ids if isinstance(ids, list) else None

    async def _ask(self, path: str, fields: Json, *, is_probe: bool = False) -> dict[str, Any]:
        exchange, pool = self._exchange, self._exchange.fleet.decode
        model = exchange.request.model
        headers = exchange.headers | ({"X-Request-Id": probe_id()} if is_probe else {})
        body = dump(fields | ({"model": model} if model else {}), lambda _: _FOR_MEDIA)
        while len(self._failed) < _MOST_WORKERS:
            workers = eligible(pool, exchange.request, exchange.history, monotonic())
            if not (workers := [each for each in workers if each not in self._failed]):
                break
            worker = (lease := side_lease(pool, engines_of(workers))).worker
            try:
                with Call(self._calls, lease, _SECONDS, None) as call:
                    call.is_probe = is_probe
                    response = await call.send(worker.endpoints[path], headers, body)
                    return loads_object(await response.read())
            except WorkerError as error:
                if error.cause is Cause.REJECTED:
                    return {}
                self._failed.add(worker)
            finally:
                lease.release()
        raise NoWorkerError("decode")
