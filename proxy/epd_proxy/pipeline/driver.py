"""Takes a request through its stages. `plan` and `decide` choose; this module does the I/O.

admit -> parse -> fetch -> plan -> [encode -> plan] -> [prefill -> plan] -> decode -> relay

After a failure it plans again: for a new attempt, or for the rest of a stream.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from epd_proxy.connectors.base import KvConnector
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.downloads import Downloader
from epd_proxy.fleet.failures import NoWorkerError, WorkerError
from epd_proxy.fleet.leases import Lease
from epd_proxy.fleet.probes import Prober
from epd_proxy.pipeline import encoder_handoff, outcomes, turns
from epd_proxy.pipeline.accounts import Accounts
from epd_proxy.pipeline.admission import Admission, Slot
from epd_proxy.pipeline.background import BackgroundResponses
from epd_proxy.pipeline.encode import EncodeJob
from epd_proxy.pipeline.encoder_calls import EncodeStage
from epd_proxy.pipeline.exchange import Exchange, identify
from epd_proxy.pipeline.fetch import fetch_urls
from epd_proxy.pipeline.heavy_work import HeavyWork
from epd_proxy.pipeline.history import FIRST_ATTEMPT, Repair
from epd_proxy.pipeline.layouts import Layouts
from epd_proxy.pipeline.links.base import Reply
from epd_proxy.pipeline.plan import Done, MisroutedError, RequestJob, best_formats, is_left_out
from epd_proxy.pipeline.resume.resumption import Resumption
from epd_proxy.pipeline.routing import Router
from epd_proxy.pipeline.together import together
from epd_proxy.scheduling.jobs import Plan
from epd_proxy.wire.body import Json
from epd_proxy.wire.replies import token_counts
from epd_proxy.wire.request import Output
from epd_proxy.wire.resume.stitcher import DivergenceError
from epd_proxy.wire.rewrite import Encodings, Rewrite

# Hashing more than this on the event loop would delay other requests for milliseconds.
_HASHED_IN_A_THREAD_BYTES = 4 * 2**20
_MOST_ATTEMPTS = 16

_Prefill = Callable[[], Coroutine[Any, Any, Json | None]]


class Driver:
    def __init__(
        self,
        accounts: Accounts,
        admission: Admission,
        downloader: Downloader,
        encode_stage: EncodeStage,
        kv_connectors: Mapping[str, KvConnector],
        calls: Calls,
        prober: Prober,
        heavy: HeavyWork,
        router: Router,
    ) -> None:
        self.running: dict[Exchange, asyncio.Task[Any] | None] = {}
        self.resumptions: dict[Exchange, Resumption] = {}  # For the streams that can be resumed.
        self.background = BackgroundResponses(calls)
        self._prober = prober
        self._heavy = heavy
        self._accounts = accounts
        self._admission = admission
        self._router = router
        self._downloader = downloader
        self._encode_stage = encode_stage
        self._kv_connectors = kv_connectors
        self._calls = calls
        self._telemetry = calls.telemetry

    async def serve(self, exchange: Exchange) -> None:
        """The whole life of a request. Every way out releases all that the request took."""
        self.running[exchange] = asyncio.current_task(self._calls.loop)
        try:
            slot = await self._admit(exchange)
            exchange.request = await exchange.read(slot, self._heavy)
            exchange.trace.is_stream = exchange.request.is_stream
            if exchange.account is not None:
                exchange.account.claim(exchange.request)
            if exchange.request.is_background:
                self.background.check_room(exchange)
            await self._router.route(exchange)
            if exchange.request.media:
                await self._fetch(exchange, slot)
            while not await self._serve_on_fleet(exchange):
                exchange.start_over()
                await self._router.route(exchange)
        except (Exception, asyncio.CancelledError) as fault:
            if (cause := self._stopped_by(exchange, fault)) is None:
                raise
            if isinstance(cause, ProxyError):
                exchange.trace.error = cause.for_operators()
            await exchange.fail(cause)
            del cause  # A foreign error's traceback includes this frame, which would be a cycle.
        finally:
            self.running.pop(exchange, None)
            if self.resumptions and (resumption := self.resumptions.pop(exchange, None)):
                resumption.close()
            if (name := exchange.background_id) and self.background.follow(exchange, name):
                slot.release()
            else:
                exchange.close()
                self._telemetry.request_ended(exchange.trace)

    async def _serve_on_fleet(self, exchange: Exchange) -> bool:
        """Returns False if the request must be routed anew."""
        try:
            if not self._router.has_revision(exchange):
                await self._router.choose_revision(exchange)
            if exchange.request.media or exchange.request.has_own_embeds:
                await _name_media(exchange)
            if exchange.account is not None:
                job = _job_of(exchange)
                prefix = job.prompt or exchange.request.prefix(exchange.fleet.token_rates())
                await exchange.account.reserve(exchange.request, prefix, exchange.fleet.name)
                job.output = exchange.account.output
                if exchange.account.priority and exchange.fleet.scheduler.ttft is not None:
                    sign = await self._router.catalog.priority_sign(exchange.fleet)
                    job.priority = sign * exchange.account.priority
            exchange.start_heartbeat()
            while True:
                try:
                    if exchange.history.attempts and exchange.history.revision:
                        await self._review_revision(exchange)
                    exchange.begin_attempt()
                    await self._relay(exchange, await self._attempt(exchange))
                    return True
                except NoWorkerError as error:
                    _try_outside_revision(exchange, error)
                except WorkerError as error:
                    await self._recover(exchange, error)
                except DivergenceError:
                    self.resumptions[exchange].diverged()
                    await self.resumptions[exchange].resume()
                finally:
                    exchange.end_attempt()
        except MisroutedError:
            exchange.history = FIRST_ATTEMPT
        except ProxyError as error:
            if not self._router.change_sides(exchange, error):
                raise
        return False

    def interrupt(self, exchange: Exchange, error: ProxyError) -> None:
        """End a request in whatever stage it is, and tell its client why."""
        if (task := self.running.pop(exchange, None)) is not None:
            exchange.interruption = error
            task.cancel()

    def _stopped_by(self, exchange: Exchange, fault: BaseException) -> Exception | None:
        """The error to tell the client, or None if the client has hung up."""
        self.running.pop(exchange, None)
        exchange.free_request()
        if not isinstance(fault, Exception):
            task = asyncio.current_task()
            if not exchange.interruption or not task or task.uncancel():
                return None
            fault = exchange.interruption
        resumption = self.resumptions.get(exchange)
        return resumption.end(fault) if resumption else fault

    async def _admit(self, exchange: Exchange) -> Slot:
        trace, spans = exchange.trace, self._telemetry.spans
        if spans is not None:
            trace.span = spans.request(trace, exchange.headers, *exchange.for_spans())
        config, priority = exchange.config, 0
        tenant, exchange.client_key = identify(self._accounts.tenants, exchange.client_headers)
        exchange.tenant = tenant
        try:
            if config.log_requests or self._accounts.tenants.has_keys or spans:
                account = exchange.account = self._accounts.new(tenant, config, trace)
                await account.open(exchange.headers)
                priority = account.priority
            size = exchange.announced_size()
            if config.tenants and not priority and self._admission.must_wait(size):
                priority = await exchange.early_priority()
            if priority and self._admission.must_wait(size):
                priority *= await self._router.catalog.priority_sign(None)
            slot = exchange.slot = await self._admission.admit(
                exchange.client, size, tenant, priority
            )
        finally:
            trace.stages["queue"] = monotonic() - trace.began_at
        return slot

    async def _fetch(self, exchange: Exchange, slot: Slot) -> None:
        request, trace = exchange.request, exchange.trace
        trace.media_count = len(request.media)
        if any([media.url for media in request.media]):  # noqa: C419 (a list is quicker)
            exchange.fleet.check_can_serve(needs_prefill=request.api.is_disaggregated)
            await fetch_urls(
                request, exchange.config, self._downloader, exchange.client(), slot.grow_by, trace
            )

    async def _recover(self, exchange: Exchange, error: WorkerError) -> None:
        error.drop_frames()
        exchange.end_attempt()
        if error.status == 404 and await self._router.has_misrouted(exchange, error.worker):
            raise MisroutedError
        resumption, has_broken = self.resumptions.get(exchange), exchange.reply is not None
        if resumption and has_broken:
            resumption.broke(error)
        parts = (self._kv_connectors[exchange.fleet.kv_connector], self._prober, self._telemetry)
        can_resume = resumption is not None and resumption.is_possible()
        try:
            await outcomes.recover(exchange, error, *parts, can_resume=can_resume)
        except WorkerError as final:
            # A worker that refuses one continuation may accept the next.
            if has_broken or not (resumption and resumption.is_pausing and final.status == 400):
                raise
            has_broken = True
        if resumption and has_broken:
            await self._router.await_decoder(exchange)
            await resumption.resume()

    async def _review_revision(self, exchange: Exchange) -> None:
        """A retry may go to another revision's workers, but the rest of a stream may not."""
        revision = exchange.history.revision
        if revision is None or revision.is_whole or exchange.history.resumes:
            return
        if await self._router.choose_revision(exchange):
            exchange.start_over()
            if exchange.request.media:
                await _name_media(exchange)

    async def _attempt(self, exchange: Exchange) -> Reply:
        """One pass through the stages. Each worker is chosen only when its stage begins."""
        if exchange.history.has_handoff:
            self._take_decoder(exchange)
            return await self._decode(exchange)
        if exchange.fleet.config.resume_streams and exchange not in self.resumptions:
            self._prepare_to_resume(exchange)
        encodings: Encodings = {}
        if is_beside := exchange.fleet.hands_off_encoding and exchange.request.has_media_to_encode:
            await encoder_handoff.tokenize(exchange, self._calls)
        job = _job_of(exchange)
        if not self._step(exchange, job):
            await turns.wait_for_turn(exchange, job, partial(self._begin, exchange, job))
        if job.encodes and not is_beside:
            encodings = await self._encode(exchange)
        if not (
            exchange.prefiller
            or exchange.decoder
            or self._step(exchange, _job_of(exchange, "encode"))
        ):
            await turns.wait_for_turn(exchange, job, partial(self._begin, exchange, job))
        consumer = exchange.prefiller or exchange.decoder
        assert consumer is not None
        if exchange.request.media:
            self._rewrite(exchange, encodings, consumer)
            if not encodings and exchange.encode_job and exchange.encode_job.is_left_out:
                exchange.trace.bypassed = {**exchange.trace.bypassed, "encode": "revision"}
            if not encodings and exchange.fleet.config.store is not None:
                await self._encode_job(exchange).mark_raw()
        if is_beside:
            generate = partial(self._generate, exchange, consumer)
            return await encoder_handoff.encode_beside(exchange, self._calls, generate)
        return await self._generate(exchange, consumer)

    def _prepare_to_resume(self, exchange: Exchange) -> None:
        request = exchange.request
        is_translated = exchange.fleet.hands_off_encoding and request.media
        if request.is_stream and not is_translated and (transcript := exchange.transcript()):
            self.resumptions[exchange] = Resumption(exchange, transcript, self._calls)

    def _generate(self, exchange: Exchange, consumer: Lease) -> Coroutine[Any, Any, Reply]:
        is_whole = consumer is exchange.decoder
        return self._decode(exchange) if is_whole else self._prefill_and_decode(exchange, consumer)

    async def _prefill_and_decode(self, exchange: Exchange, consumer: Lease) -> Reply:
        # Some connectors pair the two calls by this id, and clients may use one id twice.
        exchange.headers["X-Request-Id"] = f"{exchange.trace.request_id}-{os.urandom(6).hex()}"
        if exchange.request.api.stores:  # Here the id is in the body, and names the decoder.
            self._take_decoder(exchange)
        paired = await self._prefill(exchange, consumer)
        if exchange.decoder is None:
            self._take_decoder(exchange)
        decode = partial(self._decode, exchange)
        return await (decode() if paired is None else together([paired], decode))

    def _step(self, exchange: Exchange, job: RequestJob) -> bool:
        """Begin the request's next stage. Returns False if it has to wait for its turn."""
        fleet = exchange.fleet
        looks_ahead = (
            fleet.encode and exchange.request.media and not (job.done or fleet.hands_off_encoding)
        )
        if looks_ahead and (job.may_wait or fleet.may_skip_encode):
            job.unencoded = self._encode_job(exchange).unencoded
        if (plan := fleet.scheduler.choose(job, monotonic())) is not None:
            self._begin(exchange, job, plan)
        return plan is not None

    def _begin(self, exchange: Exchange, job: RequestJob, plan: Plan) -> None:
        consumer, job.encodes = turns.take(exchange, plan) if plan.work else None, plan.encodes
        if plan.bypassed or job.lacks_prefiller or exchange.trace.bypassed:
            exchange.bypass = job.ability(plan)
            exchange.trace.bypassed = (
                {"prefill": job.lacks_prefiller} if job.lacks_prefiller else plan.bypassed or {}
            )
        if plan.encodes and not exchange.fleet.hands_off_encoding:
            self._encode_job(exchange).begin(consumer, exchange.history)

    def _encode_job(self, exchange: Exchange) -> EncodeJob:
        if exchange.encode_job is not None:
            return exchange.encode_job
        job = exchange.encode_job = EncodeJob(
            self._encode_stage,
            exchange.request,
            exchange.fleet,
            exchange.headers_for_encoders(),
            exchange.config.timeouts.encode,
            exchange.trace,
            exchange.history.revision,
            Layouts.of(exchange.request, exchange.link)
            if exchange.request.api.takes_layout and exchange.fleet.config.metadata_format != "raw"
            else None,
        )
        exchange.stored_embeddings = job.stored
        return job

    async def _encode(self, exchange: Exchange) -> Encodings:
        began_at = monotonic()
        try:
            encodings = await self._encode_job(exchange).run(exchange.history)
            exchange.trace.is_encoded = bool(encodings)
            return encodings
        finally:
            exchange.trace.add_time("encode", began_at)

    def _rewrite(self, exchange: Exchange, encodings: Encodings, consumer: Lease) -> None:
        """Settle what stands in for the media in the consumer's body."""
        history, job = exchange.history, exchange.encode_job
        formats = best_formats(
            exchange.request, exchange.fleet, history, consumer.worker, monotonic()
        )
        layout = job.layout(exchange.request, encodings) if job else None
        exchange.rewrite = Rewrite(encodings, formats, history.repair is Repair.RAW, layout)
        if encodings and job is not None and job.push is not None:
            job.push.announce(exchange.rewrite)

    def _take_decoder(self, exchange: Exchange) -> None:
        """Chooses the decoder after a prefill. It may need a plainer metadata format."""
        plan = exchange.fleet.scheduler.choose(_job_of(exchange, "prefill"), now := monotonic())
        assert plan is not None
        worker = turns.take(exchange, plan).worker
        if exchange.rewrite is not None and exchange.rewrite.formats:
            best = best_formats(exchange.request, exchange.fleet, exchange.history, worker, now)
            exchange.rewrite = exchange.rewrite.at_most(best)

    async def _prefill(self, exchange: Exchange, lease: Lease) -> _Prefill | None:
        """Prefills now, or returns the call if the connector needs it to run beside decode."""
        seconds = exchange.config.timeouts.prefill
        begin_call = partial(Call, self._calls, seconds=seconds, trace=exchange.trace)
        connector = self._kv_connectors[exchange.fleet.kv_connector]
        pairing = await connector.pair(lease, begin_call, exchange.headers["X-Request-Id"])
        if pairing.when_queued and self._calls.keeps_waiting(exchange.fleet.decode):
            pairing = pairing.when_queued
        rewrite, fields = exchange.rewrite, {**pairing.to_prefill, **exchange.response_id}

        async def prefill() -> Json | None:
            added = {**rewrite.handles, **fields} if rewrite else fields
            body = exchange.request.body(rewrite, added, pairing.output)
            with begin_call(lease) as call:
                call.is_single_use = pairing.to_decode is not None
                call.explain = exchange.request.explain
                if exchange.encode_job is not None:
                    exchange.encode_job.attach(call)
                params = await exchange.link.prefill(call, exchange.headers, body)
                connector.prefilled(call, pairing, params)
            lease.answered(call.tokens)
            if exchange.account is not None:
                exchange.account.meter.note_prompt(call.tokens[0])
            lease.release()
            if rewrite is not None:
                outcomes.media_accepted(exchange, rewrite, lease.worker, self._telemetry)
            return params

        if pairing.to_decode is not None:
            exchange.handoff = pairing.to_decode
            return prefill
        params = await prefill()
        exchange.handoff = {"kv_transfer_params": {**params, **pairing.shared}} if params else None
        if rewrite and not params and not any(m.is_reference for m in exchange.request.media):
            # The decoder must read the prompt itself, and may have no way to load embeddings.
            exchange.rewrite = rewrite.as_raw()
            exchange.rewrite.handles = {}
        exchange.is_prefilled = not exchange.response_id  # Another decoder would change the id.
        return None

    async def _decode(self, exchange: Exchange) -> Reply:
        """Returns at the first token, so that every failure before it can still be retried."""
        lease, rewrite = exchange.decoder, exchange.rewrite
        assert lease is not None
        # After a prefill the decoder needs no embedding, and would warn about the handles.
        added = exchange.handoff or (rewrite.handles if rewrite else None)
        if exchange.response_id:
            added = {**(added or {}), **exchange.response_id}
        body = exchange.request.body(rewrite, added, Output.AS_ASKED)
        with Call(self._calls, lease, exchange.config.timeouts.decode, exchange.trace) as call:
            call.explain = exchange.request.explain
            if exchange.handoff:
                call.is_single_use = True
            elif exchange.encode_job is not None:
                exchange.encode_job.attach(call)
            reply = await exchange.link.decode(call, exchange.headers, body)
        if exchange.request.api.is_disaggregated and not reply.is_empty:
            lease.answered(token_counts(reply.body) if lease.work.seconds else (0, 0))
        if rewrite is not None:
            outcomes.media_accepted(exchange, rewrite, lease.worker, self._telemetry)
        return reply

    async def _relay(self, exchange: Exchange, reply: Reply) -> None:
        assert exchange.decoder is not None
        decoder, trace = exchange.decoder.worker, exchange.trace
        exchange.reply = reply
        if trace.ttft is None:
            self._telemetry.first_token(trace, decoder.labels)
        if decoder.models and (model := exchange.request.model) and model not in decoder.models:
            exchange.decoder.pool.loads_on_demand = True
        if exchange.fleet.budget.spent:
            exchange.fleet.budget.request_succeeded(exchange.client(), monotonic())
        if exchange.prefiller is not None:
            exchange.prefiller.worker.health.failed_requests = 0
        if exchange.history.attempts:
            outcomes.retry_succeeded(exchange)
        if self.resumptions and (resumption := self.resumptions.get(exchange)):
            resumption.watch(reply)
        else:
            exchange.free_request()
        if exchange.account is not None:
            exchange.account.watch(reply)
        await exchange.send(reply)
        outcomes.answer_ended(exchange, reply, self._telemetry)


def _job_of(exchange: Exchange, done: Done = None) -> RequestJob:
    job = exchange.job = exchange.job or turns.new_job(exchange)
    job.history, job.done = exchange.history, done
    if job.may_wait and (job.history.attempts or done == "prefill"):
        job.may_wait = False  # The request has had its turn in the queue.
    return job


def _try_outside_revision(exchange: Exchange, error: NoWorkerError) -> None:
    """Retries after the revision lost a pool's last worker. Raises if nothing else could serve."""
    history, pool = exchange.history, exchange.fleet.pools[error.stage]
    may_leave = not history.resumes and history.attempts < _MOST_ATTEMPTS
    can_skip = error.stage == "prefill" and exchange.fleet.may_skip_prefill and not pool.up
    if not (may_leave and (can_skip or is_left_out(pool, exchange.request, history, monotonic()))):
        raise error
    exchange.history = replace(history, attempts=history.attempts + 1, has_handoff=False)


async def _name_media(exchange: Exchange) -> None:
    """Give every item the uuid that its content decides."""
    request, fleet = exchange.request, exchange.fleet
    revision = exchange.history.revision if fleet.engine.takes_uuids and fleet.encode else None
    name = revision.name if revision else ""
    naming = (fleet.name, fleet.config.cache_epoch, exchange.client_key or "", name)
    if request.size > _HASHED_IN_A_THREAD_BYTES:
        await asyncio.to_thread(request.name_media, *naming)
    else:
        request.name_media(*naming)
