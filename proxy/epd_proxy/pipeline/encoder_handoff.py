"""SGLang's encode stage. The encoder delivers straight to the consumer, so both are called at once.

Each request needs a delivery of its own, so no call is shared and no reply is kept.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

from epd_proxy.errors import bad_request
from epd_proxy.fleet.calls import Call, Calls, worker_failed
from epd_proxy.fleet.failures import Cause, NoWorkerError, WorkerError
from epd_proxy.fleet.leases import Lease, side_lease
from epd_proxy.fleet.pool import engines_of
from epd_proxy.pipeline.encoder_calls import encoder_work
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.links.base import Reply
from epd_proxy.pipeline.links.sglang_chat import ChatLink, facts_of
from epd_proxy.pipeline.plan import eligible
from epd_proxy.pipeline.together import together
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import Buffer, dump
from epd_proxy.wire.replies import loads_object
from epd_proxy.wire.request import JsonRequest
from epd_proxy.wire.sglang import chat, handoff

_BYTES_PER_TOKEN = 48  # The memory per token id, as a list item and in the body.
_VERDICT_SECONDS = 1


async def tokenize(exchange: Exchange, calls: Calls) -> None:
    """Turns the request into one for /generate, with token ids from a decode worker."""
    request, pool = exchange.request, exchange.fleet.decode
    assert isinstance(request, JsonRequest)
    handoff.check_servable(request)
    exchange.untranslated = exchange.untranslated or (request, exchange.link)
    is_chat, began_at = request.api.path == handoff.CHAT, monotonic()
    if not is_chat and request.tree.get("text") is None:
        return
    if not is_chat and request.tree.get("input_ids") is not None:  # SGLang prefers the ids too.
        exchange.request = request.translated(request.api, {**request.tree, "text": None})
        return
    if not (workers := eligible(pool, request, exchange.history, began_at)):
        raise NoWorkerError(pool.stage)
    worker = (lease := side_lease(pool, engines_of(workers))).worker
    begin_call = partial(Call, calls, lease, exchange.config.timeouts.encode, None)
    try:
        with begin_call() as call:
            facts = await facts_of(call, exchange.headers)
        if is_chat:
            tree, body = chat.generate_tree(request), chat.tokenize_body(request, facts)
        else:
            tree, body = {**request.tree, "text": None}, dump({"prompt": request.tree["text"]})
        with begin_call() as call:
            response = await call.send(worker.endpoints["/tokenize"], exchange.headers, body)
            reply = await response.read()
    finally:
        lease.release()
        exchange.trace.add_time("encode", began_at)
    # Refuse a long prompt unparsed, or an encoder would keep its media for minutes.
    if (count := reply.count(b",", 0, reply.rfind(b"]")) + 1) > (facts.most_tokens or count):
        cause = f"the prompt is longer than the model's {facts.most_tokens} tokens"
        raise bad_request("messages" if is_chat else "text", cause)
    if exchange.slot is not None:
        exchange.slot.grow_by(count * _BYTES_PER_TOKEN)
    if not isinstance(ids := loads_object(reply).get("tokens"), list):
        raise worker_failed(worker, Cause.FAILED, "gave no token ids", began_at=began_at)
    if is_chat:
        exchange.link = ChatLink(chat.ChatAnswer(request, facts, int(time.time())))
    exchange.request = request.translated(APIS[handoff.GENERATE], {**tree, "input_ids": ids})


async def encode_beside(
    exchange: Exchange, calls: Calls, generate: Callable[[], Awaitable[Reply]]
) -> Reply:
    """Calls the encoder and `generate`, which runs the later stages, at the same time."""
    request, pool, trace = exchange.request, exchange.fleet.pools["encode"], exchange.trace
    assert isinstance(request, JsonRequest)
    assert exchange.rewrite is not None
    began_at = monotonic()
    workers = eligible(pool, request, exchange.history, began_at)
    # One encoder serves the whole request, chosen by the first item, so later turns follow.
    work = encoder_work(pool, workers, request.media, {})
    worker = work.engine.worker
    # The id is always ours: whoever knew it could take the embeddings.
    bodies, exchange.rewrite.handles = handoff.bodies(request, os.urandom(16).hex(), worker.url)
    trace.items.update(
        {m.where: ("encoded", worker.url, len(m.data or b"")) for m in request.media}
    )
    lease, delivered = Lease(pool, work), asyncio.Event()

    async def encode(body: list[Buffer]) -> None:
        with Call(calls, lease, exchange.config.timeouts.encode, trace) as call:
            call.is_single_use = True
            headers = exchange.headers_for_encoders()
            await (await call.send(worker.endpoints["/encode"], headers, body)).read()
        bodies.remove(body)
        if not bodies:
            delivered.set()
            lease.answered()
            lease.release()
            worker.health.failed_requests = 0
            trace.add_time("encode", began_at)

    async def consume() -> Reply:
        try:
            return await generate()
        except WorkerError as error:
            if error.cause is Cause.FAILED:  # The encoder's own error should win, if it has one.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(delivered.wait(), _VERDICT_SECONDS)
                if error.is_blameless:  # The next attempt must try another encoder.
                    what = f"was of no use. {error.message}"
                    raise worker_failed(worker, Cause.FAILED, what, 503, began_at) from None
            raise

    try:
        return await together([partial(encode, body) for body in bodies], consume)
    finally:
        lease.release()
