"""The request path: fetch, encode, rewrite, prefill, decode, under one retry loop."""

import asyncio
from typing import NamedTuple

from epd_proxy.fleet.hop import Cause, HopError
from epd_proxy.fleet.pool import NoWorkerError
from epd_proxy.fleet.worker import Lease, Worker
from epd_proxy.pipeline.context import Caller, Context
from epd_proxy.pipeline.encode import Encodes
from epd_proxy.pipeline.fetch import settle_urls
from epd_proxy.pipeline.ladder import Ladder
from epd_proxy.pipeline.link import Reply
from epd_proxy.pipeline.pairing import pair, together
from epd_proxy.pipeline.recovery import Recovery, Repair
from epd_proxy.pipeline.route import Route
from epd_proxy.pipeline.shared import Shared
from epd_proxy.wire.body import Json
from epd_proxy.wire.consumer_body import ConsumerBody
from epd_proxy.wire.encoder import Encoding
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefill import Pairing
from epd_proxy.wire.request import Request

# The hash releases the interpreter, and from here on it would hold others up for milliseconds.
_HASHED_IN_A_THREAD_BYTES = 4 * 2**20


async def serve(shared: Shared, request: Request, caller: Caller) -> Reply:
    """Returns at the first token, holding nothing of `request`. Raises ProxyError."""
    config, api = shared.config, request.api
    fleet = shared.fleets.for_model(request.model, api.engines)
    request.bind_to(fleet.config)
    headers = {**caller.headers, **request.headers, "X-Request-Id": caller.trace.request_id}
    if caller.authorization and not config.auth.api_keys:
        headers["Authorization"] = caller.authorization
    caller.trace.fleet = fleet.name
    context = Context(shared, config, fleet, shared.budgets[fleet.name], request, caller, headers)
    if request.media:
        caller.trace.media_count = len(request.media)
        fleet.check_can_serve(needs_prefill=api.is_disaggregated)
        await settle_urls(context)
    naming = (fleet.name, fleet.config.cache_epoch, caller.authorization or "")
    if request.media and request.size > _HASHED_IN_A_THREAD_BYTES:
        await asyncio.to_thread(request.name_media, *naming)
    else:
        request.name_media(*naming)
    return await _Journey(context).run()


class _Prefilled(NamedTuple):
    body: ConsumerBody
    handoff: Json | None


class _Journey:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._trace = context.caller.trace
        fleet, request = context.fleet, context.request
        # Without a hand-off decode does it all, and behind a prefill pool it loads no embeddings.
        # SGLang gives each sequence its own, and its decoders cannot prefill.
        is_split = request.api.is_disaggregated and (
            not fleet.prefill or fleet.config.engine == "sglang" or request.can_hand_off()
        )
        self._prefill_pool = fleet.prefill if is_split else None
        self._encodes = None
        if request.media and fleet.encode and is_split:
            self._encodes = Encodes(context, fleet.encode)
        self._route = Route(context)
        self._ladder = Ladder(context.metadata_format)
        self._recovery = Recovery(context, self._route, self._ladder, self._encodes)
        self._prefilled: _Prefilled | None = None  # which no decoder has seen yet
        self._consumer: Worker | None = None  # which was given embeddings on this try

    async def run(self) -> Reply:
        try:
            while True:
                try:
                    reply = await self._try_once()
                    break
                except HopError as failure:
                    if failure.cause is not Cause.UNREACHED:
                        self._prefilled = None  # a hand-off is good for one use
                    self._recovery.mend(failure, self._consumer)
                    self._trace.retried(failure.worker.labels, failure.cause.name.lower())
            decoder = reply.lease = self._route.hand_over(self._context.fleet.decode)
            self._recovery.succeeded(self._consumer, decoder.worker)
            self._trace.first_token(decoder.worker.labels)
            return reply
        finally:
            self._route.close()
            if self._encodes:
                self._encodes.discard()

    async def _try_once(self) -> Reply:
        route, prefill_pool = self._route, self._prefill_pool
        decoder = route.lease(self._context.fleet.decode, follow_conversation=not prefill_pool)
        if self._prefilled is not None:
            return await self._decode(decoder, *self._prefilled)
        prefiller = route.lease(prefill_pool, follow_conversation=True) if prefill_pool else None
        consumer = prefiller or decoder
        encodings = await self._encode(consumer)
        body = self._rewrite(encodings, consumer, decoder)
        if prefiller is None:
            return await self._decode(decoder, body, None)
        pairing = await pair(self._context, prefiller)
        prefill = self._prefill(prefiller, body, pairing)
        if pairing.to_decode is not None:
            return await together(prefill, self._decode(decoder, body, pairing.to_decode))
        self._prefilled = _Prefilled(body, await prefill)
        return await self._decode(decoder, *self._prefilled)

    async def _encode(self, consumer: Lease) -> dict[Media, Encoding]:
        self._consumer = None
        if self._encodes is None or self._recovery.repair is Repair.RAW:
            return {}
        try:
            with self._trace.timing("encode"):
                encodings = await self._encodes.run(consumer.push_address)
        except NoWorkerError:
            settings = self._context.fleet.config.encode
            if settings is None or settings.when_down != "raw":
                raise
            self._encodes.discard()
            return {}
        self._consumer = consumer.worker
        return encodings

    def _rewrite(
        self, encodings: dict[Media, Encoding], consumer: Lease, decoder: Lease
    ) -> ConsumerBody:
        forms = self._ladder.choose(encodings, {consumer.worker, decoder.worker})
        transfer_ids = self._encodes.transfer_ids() if self._encodes else {}
        request, is_last_try = self._context.request, self._recovery.repair is Repair.RAW
        return ConsumerBody(request, encodings, forms, transfer_ids, shuns_store=is_last_try)

    async def _prefill(self, lease: Lease, body: ConsumerBody, pairing: Pairing) -> Json | None:
        """The fields that decode needs from it."""
        context, pieces = self._context, body.for_prefill(pairing.leg, pairing.to_prefill)
        self._route.prefiller = lease.worker
        with context.hop(lease) as hop:
            params = await context.caller.link.prefill(hop, context.headers, pieces)
        self._accepted(lease.worker, body)
        self._route.drop(lease.worker)
        return params and {"kv_transfer_params": params}

    async def _decode(self, lease: Lease, body: ConsumerBody, handoff: Json | None) -> Reply:
        context = self._context
        with context.hop(lease) as hop:
            reply = await context.caller.link.decode(hop, context.headers, body.for_decode(handoff))
        self._accepted(lease.worker, body)
        return reply

    def _accepted(self, worker: Worker, body: ConsumerBody) -> None:
        if not self._context.request.media:
            return
        self._ladder.accepted_by(worker)
        for modality, form in body.forms.items():
            self._trace.accepted(worker.labels, modality, form.name.lower(), body.spared(modality))
        if self._encodes and worker is self._consumer and body.has_handles:
            self._encodes.pushes_claimed()
