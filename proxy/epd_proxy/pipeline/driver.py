"""Takes a request through its stages. `plan` and `decide` choose; this module does the I/O."""

import asyncio
from collections.abc import Coroutine, Mapping
from functools import partial
from time import monotonic
from typing import Any

from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.downloads import Downloader
from epd_proxy.fleet.failures import WorkerError
from epd_proxy.fleet.fleets import Fleets
from epd_proxy.fleet.health import Strike
from epd_proxy.fleet.scheduler import Lease, candidates
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.pipeline.admission import Admission, authenticate
from epd_proxy.pipeline.connectors.base import KvConnector
from epd_proxy.pipeline.encode import EncodeJob
from epd_proxy.pipeline.encoder_calls import EncoderCalls
from epd_proxy.pipeline.exchange import Exchange
from epd_proxy.pipeline.fetch import fetch_urls
from epd_proxy.pipeline.history import Repair
from epd_proxy.pipeline.links.base import Reply
from epd_proxy.pipeline.plan import Plan, plan
from epd_proxy.pipeline.recovery import Failure, culprits, decide
from epd_proxy.wire.body import Json
from epd_proxy.wire.request import Output
from epd_proxy.wire.rewrite import Encodings, Rewrite

# Hashing more than this would hold other requests up for milliseconds.
_HASHED_IN_A_THREAD_BYTES = 4 * 2**20


class Driver:
    def __init__(
        self,
        admission: Admission,
        fleets: Fleets,
        downloader: Downloader,
        encoder_calls: EncoderCalls,
        kv_connectors: Mapping[str, KvConnector],
        calls: Calls,
    ) -> None:
        self._admission = admission
        self._fleets = fleets
        self._downloader = downloader
        self._encoder_calls = encoder_calls
        self._kv_connectors = kv_connectors
        self._calls = calls
        self._telemetry = calls.telemetry

    async def serve(self, exchange: Exchange) -> None:
        """admit -> parse -> fetch -> plan -> encode -> prefill -> decode -> relay"""
        try:
            await self._admit_and_parse(exchange)
            while True:
                attempt = plan(exchange.request, exchange.fleet, exchange.history, monotonic())
                consumer = exchange.begin_attempt(attempt)
                try:
                    if exchange.request.media and exchange.rewrite is None:
                        await self._encode(exchange, attempt, consumer)
                    if attempt.prefiller is not None:
                        await self._prefill(exchange, consumer)
                    await self._relay(exchange, await self._decode(exchange))
                    return
                except WorkerError as error:
                    self._recover(exchange, error)  # It raises if there is no next attempt.
                finally:
                    exchange.end_attempt()
        except Exception as fault:
            exchange.free_request()
            await exchange.fail(fault)
        finally:
            if exchange.encode_job is not None:
                exchange.encode_job.discard()
            if exchange.slot is not None:
                exchange.slot.release()
            self._telemetry.request_ended(exchange.trace)

    async def _admit_and_parse(self, exchange: Exchange) -> None:
        auth, trace, headers = exchange.config.auth, exchange.trace, exchange.headers
        if self._telemetry.spans is not None:
            trace.span = self._telemetry.spans.request(trace.route, trace.request_id, headers)
        client_key = authenticate(auth, exchange.client_headers)
        try:
            slot = exchange.slot = await self._admission.admit(exchange.announced_size())
        finally:
            trace.stages["queue"] = monotonic() - trace.began_at
        request = exchange.request = await exchange.read(slot.grow_to)
        fleet = exchange.fleet = self._fleets.for_model(request.model, request.api.engines)
        request.bind(fleet.engine, headers.get("X-Session-ID"))
        trace.fleet, headers["X-Request-Id"] = fleet.name, trace.request_id
        if client_key and not auth.api_keys:
            headers["Authorization"] = client_key
        if request.content_type:
            headers["Content-Type"] = request.content_type
        if not (request.media or request.has_own_embeds):
            return
        trace.media_count = len(request.media)
        fleet.check_can_serve(needs_prefill=request.api.is_disaggregated)
        if any([media.url for media in request.media]):  # noqa: C419 (a list is quicker)
            await fetch_urls(request, exchange.config, self._downloader, slot.grow_to, trace)
        naming = (fleet.name, fleet.config.cache_epoch, client_key or "")
        if request.size > _HASHED_IN_A_THREAD_BYTES:
            await asyncio.to_thread(request.name_media, *naming)
        else:
            request.name_media(*naming)

    async def _encode(self, exchange: Exchange, attempt: Plan, consumer: Lease) -> None:
        encodings: Encodings = {}
        job, trace = exchange.encode_job, exchange.trace
        if attempt.forms is not None:
            job = exchange.encode_job = job or EncodeJob(
                self._encoder_calls,
                exchange.request,
                exchange.fleet,
                exchange.headers,
                exchange.config.timeouts.encode,
                trace,
            )
            began_at = monotonic()
            try:
                encodings = await job.run(consumer, exchange.history)
            finally:
                trace.add_time("encode", began_at)
        exchange.rewrite = Rewrite(encodings, attempt.forms or {}, attempt.hides_uuids)
        if encodings and job and job.push:
            job.push.announce(exchange.rewrite)

    async def _prefill(self, exchange: Exchange, lease: Lease) -> None:
        seconds = exchange.config.timeouts.prefill
        begin_call = partial(Call, self._calls, seconds=seconds, trace=exchange.trace)
        pairing = await self._kv_connectors[exchange.fleet.kv_connector].pair(lease, begin_call)

        async def prefill() -> Json | None:
            rewrite, fields = exchange.rewrite, pairing.to_prefill
            body = exchange.request.body(
                rewrite, {**rewrite.handles, **fields} if rewrite else fields, pairing.output
            )
            with begin_call(lease) as call:
                params = await exchange.link.prefill(call, exchange.headers, body)
            lease.release()
            if rewrite is not None:
                self._media_accepted(exchange, rewrite, lease.worker)
            return params

        if pairing.to_decode is not None:
            exchange.handoff, exchange.alongside = pairing.to_decode, prefill
        else:
            params = await prefill()
            exchange.handoff = {"kv_transfer_params": params} if params else None
            exchange.is_prefilled = True

    async def _decode(self, exchange: Exchange) -> Reply:
        """Returns at the first token."""
        if (alongside := exchange.alongside) is not None:
            exchange.alongside = None
            return await _together(alongside(), self._decode(exchange))
        lease, rewrite = exchange.decoder, exchange.rewrite
        assert lease is not None
        # After a prefill the decoder needs no embedding, and would warn about the handles.
        added = exchange.handoff or (rewrite.handles if rewrite else None)
        body = exchange.request.body(rewrite, added, Output.AS_ASKED)
        with Call(self._calls, lease, exchange.config.timeouts.decode, exchange.trace) as call:
            reply = await exchange.link.decode(
                call, exchange.headers, body, exchange.stream_accepted
            )
        if rewrite is not None:
            self._media_accepted(exchange, rewrite, lease.worker)
        return reply

    async def _relay(self, exchange: Exchange, reply: Reply) -> None:
        assert exchange.decoder is not None
        decoder, trace = exchange.decoder.worker, exchange.trace
        exchange.reply = reply
        self._telemetry.first_token(trace, decoder.labels)
        exchange.fleet.budget.successes += 1
        if exchange.prefiller is not None:
            exchange.prefiller.worker.health.failed_requests = 0
        if exchange.history.attempts:
            self._learn_from_success(exchange)
        exchange.free_request()
        await exchange.send(reply)
        if reply.stream is not None and reply.stream.error_status:
            trace.status = reply.stream.error_status
            self._telemetry.count("epd_call_failures_total", (*decoder.labels, "failed"))
        else:
            trace.status, decoder.health.failed_requests = reply.status, 0

    def _recover(self, exchange: Exchange, error: WorkerError) -> None:
        # The error may be kept, and its frames would keep the request's body alive.
        error.__traceback__ = error.__context__ = None
        fleet, job, now = exchange.fleet, exchange.encode_job, monotonic()
        labels = (*error.worker.labels, error.cause.value)
        if exchange.reply is not None:  # The call had ended well at the first token.
            self._telemetry.count("epd_call_failures_total", labels)
        failure = Failure(
            error,
            now,
            peers=fleet.pools[error.worker.stage].up,
            workers=exchange.workers(),
            max_retries=exchange.config.retries.per_request,
            budget=fleet.budget.balance(now),
            forms=exchange.rewrite.forms if exchange.rewrite else {},
            is_form_fixed=fleet.config.metadata_format != "auto",
            reused_encodings=job is not None and job.has_reused,
            has_handoff=exchange.is_prefilled,
            has_answered=exchange.reply is not None,
        )
        action = decide(exchange.history, failure)
        exchange.history = action.history
        fleet.budget.charge(action.charge)
        if exchange.prefiller is not None:
            self._kv_connectors[fleet.kv_connector].attempt_failed(exchange.prefiller.worker)
        if job is not None and action.encodings != "keep":
            job.forget(rename=action.encodings == "rename")
        if action.error is not None:
            raise action.error
        exchange.trace.retries += 1
        self._telemetry.count("epd_retries_total", labels)

    def _media_accepted(self, exchange: Exchange, rewrite: Rewrite, worker: WorkerState) -> None:
        now, telemetry = monotonic(), self._telemetry
        for modality, form in rewrite.forms.items():
            had_refused = exchange.history.forms.get((worker, modality)) is form
            worker.forms.accept(modality, form, now, after_refusal=had_refused)
            name = exchange.trace.formats[modality] = _FORM_NAMES[form]
            telemetry.count("epd_metadata_format_total", (*worker.labels, modality, name))
        if rewrite.forms:
            telemetry.count("epd_spared_bytes_total", worker.labels[:2], rewrite.spared_bytes())
        is_consumer = exchange.prefiller is None or exchange.prefiller.worker is worker
        if is_consumer and exchange.encode_job and exchange.encode_job.push:
            exchange.encode_job.push.claimed(rewrite)

    def _learn_from_success(self, exchange: Exchange) -> None:
        history, workers, pools = exchange.history, exchange.workers(), exchange.fleet.pools
        consumer, _ = workers.get("prefill") or workers["decode"]
        is_repaired = history.repair is Repair.RENAMED and consumer is history.repaired_on
        if is_repaired and exchange.encode_job is not None:
            exchange.encode_job.keep_names()
        left = [
            w for p in pools.values() for w in candidates(p, history.unreachable, history.failed)
        ]
        for worker in culprits(history, workers, left):
            pools[worker.stage].strike(worker, Strike.ERROR)


_FORM_NAMES = ("json", "base64", "raw")


async def _together(
    prefill: Coroutine[Any, Any, object], decode: Coroutine[Any, Any, Reply]
) -> Reply:
    """If either call fails both are dropped, since the other would wait for it for minutes."""
    decoding = None
    try:
        async with asyncio.TaskGroup() as halves:
            halves.create_task(prefill)
            decoding = halves.create_task(decode)
    except BaseException as error:
        has_reply = decoding is not None and not (decoding.cancelled() or decoding.exception())
        if decoding is not None and has_reply and (stream := decoding.result().stream):
            stream.close()
        if isinstance(error, ExceptionGroup):
            raise error.exceptions[0] from None
        raise
    return decoding.result()
