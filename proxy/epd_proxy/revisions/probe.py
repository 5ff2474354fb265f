"""The small requests that show what a worker is running. The proxy and `check` both send them.

A refusal is an answer, and gives None. Any other failure shows nothing, and raises WorkerError.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Literal, get_args

from epd_proxy.connectors.base import EmbeddingConnector
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.broadcast import key_from_environment, probe_id
from epd_proxy.fleet.calls import Call, Calls, worker_failed
from epd_proxy.fleet.catalog import Catalog, cards_in
from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.fleets import Fleet
from epd_proxy.fleet.leases import Target
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.revisions import samples, signals
from epd_proxy.revisions.answers import TOP_TOKENS, Answer, read_answer
from epd_proxy.wire.body import Buffer, Json, dump
from epd_proxy.wire.encoder import (
    ENCODER_PATH,
    Encoding,
    UnreadableReplyError,
    encoder_body,
    encoder_opening,
    read_reply,
)
from epd_proxy.wire.gauges import read_start_time
from epd_proxy.wire.media import Media
from epd_proxy.wire.replies import loads_object, token_counts
from epd_proxy.wire.rewrite import Format, Rewrite

Subject = Literal["text", "image", "audio"]

_SUBJECTS: tuple[Subject, ...] = get_args(Subject)
_QUESTION = {"type": "text", "text": "Describe this in one word."}
# A probe waits in a busy worker's queue like any request, and must still get through.
_ENGINE_SECONDS, _ROUTE_SECONDS = 120, 10
_PING_SECONDS = 1.25  # A little over the time between two checks of a worker's connections.
_MAX_REPLY_BYTES = 4 * 2**20
_SMALL_SIDE, _LARGE_SIDES = 32, (1024, 2048, 4096)
_UNCAPPED_GROWTH = 3.8  # Twice the side gives about four times the tokens.
_OTHER_SHAPES = (("a photo", 40, 30), ("a thin picture", 384, 3))  # In 32nds of the square's side.
_BELIEVED_FAILURES = 3  # After this many failed rounds, a worker is taken to lack the subject.
# Only a restart changes the sizes, so they are measured again only if that is this quick.
_CHEAP_SECONDS = 0.5
_SIZES, _SUBJECT = "sizes", "subject"  # These are keys of a worker's notes.
_ROOM_MARGIN = 8  # The tokens that a template may put round an item, and the one of the answer.


@dataclass
class ProbeResult:
    """What one worker has shown. A subject that it refuses has no entry in `answers`."""

    signals: signals.Signals
    model: str | None  # The model name that the worker is asked for.
    answers: dict[Subject, list[Answer]]  # A list is empty if there are no log probabilities.
    is_partial: bool = False  # Whether the worker failed at a subject, perhaps by chance.


_PRUNES = "prunes"


class Probe:
    def __init__(
        self, calls: Calls, catalog: Catalog, connectors: Sequence[EmbeddingConnector], fleet: Fleet
    ) -> None:
        self.fleet = fleet  # A reload replaces the fleet.
        self._calls = calls
        self._catalog = catalog
        self._connectors = connectors

    async def note_start_time(self, worker: WorkerState) -> None:
        if self.fleet.engine.can_be_compared:
            worker.started_at(read_start_time(await self._get(worker, "/metrics")))

    async def read(
        self, worker: WorkerState, adapter: str | None, takes: set[Subject]
    ) -> ProbeResult:
        """Probes one worker. `takes` are the subjects that it has answered before."""
        engine = self.fleet.engine
        cards = cards_in(loads_object(await self._get(worker, "/v1/models")))
        self._catalog.note(worker, cards)
        if adapter and cards and adapter not in cards:
            return ProbeResult({}, None, {})  # This worker gets no requests for the adapter.
        bases = [name for name, card in cards.items() if not card.get("parent")]
        named = [name for name in self.fleet.config.models if name in bases or not cards]
        base = next(iter(named + bases), None)
        found = {
            signals.MODEL_PATH: cards.get(base or "", {}).get("root"),
            signals.ADAPTER_PATH: cards.get(adapter or "", {}).get("root"),
            signals.VERSION: loads_object(await self._get(worker, engine.version_path)).get(
                "version"
            ),
        }
        if engine.can_be_compared:
            reply = loads_object(await self._get(worker, "/inference/v1/render_fingerprint"))
            found[signals.RENDER_FINGERPRINT] = signals.media_fingerprint(reply)
            worker.notes[_PRUNES], decoders = signals.prunes_video(reply), self.fleet.decode
            decoders.prunes = any(each.notes.get(_PRUNES) for each in decoders.workers.values())
        exact = {name: value for name, value in found.items() if isinstance(value, str)}
        result = ProbeResult(exact, adapter or base, {})
        if engine.can_be_compared:
            counts = await self._ask_each_subject(worker, result, takes)
            context = cards.get(base or "", {}).get("max_model_len")
            result.signals = {**exact, **await self._sizes(worker, result.model, counts, context)}
        return result

    async def own_answer(
        self, consumer: WorkerState, model: str | None, media: Media | None, uuid: str
    ) -> Answer:
        """The consumer's answer from the embedding stored under `uuid`, or else from its own."""
        return await self._answer(self._target(consumer), _chat(model, media, uuid))

    async def publish(
        self, encoder: WorkerState, model: str | None, media: Media, uuid: str, fields: Json
    ) -> Encoding:
        opening = encoder_opening({"model": model, **fields} if model else fields, None)
        reply = await self._call(
            self._target(encoder), ENCODER_PATH, encoder_body(opening, [media], [uuid])
        )
        try:
            return read_reply(reply, media.modality, [uuid])[0]
        except UnreadableReplyError:
            raise worker_failed(encoder, Cause.FAILED, "gave a probe an unusable reply") from None

    async def answer_through(
        self,
        encoder: WorkerState,
        consumer: WorkerState,
        encoder_model: str | None,
        model: str | None,
        media: Media,
    ) -> tuple[Answer, bool]:
        """The answer from a new embedding, and whether that went through a store."""
        target = self._target(consumer)
        push = next(filter(None, (each.push_to(target) for each in self._connectors)), None)
        try:
            fields = push.encoder_fields([media], False) if push else {}
            encoding = await self.publish(encoder, encoder_model, media, uuid := probe_id(), fields)
            rewrite = Rewrite({media: encoding}, {media.modality: Format.RAW}, False)
            if push is not None:
                push.announce(rewrite)
            answer = await self._answer(target, _chat(model, media, uuid) | rewrite.handles)
            if push is not None:
                push.claimed(rewrite)
        finally:
            if push is not None:
                push.cancel([media])
        return answer, not (push or any(feature.has_handle for feature in encoding.features))

    def loses_touch(self, worker: WorkerState) -> bool:
        return self._calls.transport.runs_out(worker.endpoints[""].origin, _PING_SECONDS)

    async def ping(self, worker: WorkerState) -> None:
        """Makes a cheap call, just to leave an open connection behind."""
        with contextlib.suppress(ProxyError):
            await self._call(self._target(worker), self.fleet.engine.cheap_probe or "/health", None)

    async def is_alive(self, worker: WorkerState) -> bool:
        try:
            await self._call(self._target(worker), "/health", None)
        except WorkerError as error:
            return error.cause is Cause.REJECTED
        return True

    async def _ask_each_subject(
        self, worker: WorkerState, result: ProbeResult, takes: set[Subject]
    ) -> dict[Subject, int]:
        """Fills in the answers, and returns the prompts' lengths."""
        counts: dict[Subject, int] = {}
        for subject in _SUBJECTS:
            # Only a restart changes a refusal, and each one is logged by the worker, so ask once.
            key = f"{_SUBJECT} {subject} {result.model}"
            if key in worker.notes:
                if worker.notes[key] is not None:
                    result.answers[subject], counts[subject] = [], worker.notes[key]
                continue
            media = None if subject == "text" else samples.fixed(subject)
            is_encoder = worker.stage == "encode"
            body = _chat(result.model, media, probe_id(), has_answer=not is_encoder)
            reply = await self._post(worker, ENCODER_PATH, body, may_fail=subject not in takes)
            if reply == b"":
                failures = worker.notes[f"{key} failures"] = (
                    worker.notes.get(f"{key} failures", 0) + 1
                )
                if failures < _BELIEVED_FAILURES:
                    result.is_partial = True
                    continue
            if reply:
                answer = None if is_encoder else read_answer(loads_object(reply))
                result.answers[subject] = [answer] if answer else []
                counts[subject] = token_counts(reply)[0]
            if counts and (not reply or is_encoder):
                worker.notes[key] = counts.get(subject)
        return counts

    async def _sizes(
        self, worker: WorkerState, model: str | None, counts: dict[Subject, int], context: object
    ) -> signals.Signals:
        """How many tokens media becomes. An embedding of another size can kill an engine."""
        known: tuple[dict[Subject, int], signals.Signals] | None = worker.notes.get(_SIZES)
        if known is not None and known[0] == counts:
            return known[1]
        began_at, sizes = monotonic(), await self._measure(worker, model, counts, context)
        if monotonic() - began_at > _CHEAP_SECONDS:
            worker.notes[_SIZES] = (counts, sizes)
        return sizes

    async def _measure(
        self, worker: WorkerState, model: str | None, counts: dict[Subject, int], context: object
    ) -> signals.Signals:
        async def count(media: Media | None, path: str) -> int:
            body = _chat(model, media, probe_id(), has_answer=False)
            if path == "/tokenize":
                body = {key: body[key] for key in ("model", "messages") if key in body}
            reply = await self._post(worker, path, body, may_fail=True) or b""
            total = loads_object(reply).get("count")
            return total if type(total) is int else token_counts(reply)[0]

        # /tokenize needs neither the card nor a key, but not every server reads media there.
        path = "/tokenize"
        picture = await count(samples.fixed("image"), path)
        if counts.get("image") and counts["image"] != picture:
            picture = await count(samples.fixed("image"), path := ENCODER_PATH)
        # The template's own tokens are left out, since encoders need not have the same template.
        text = counts.get("text") or await count(None, path)
        sizes = {"the tokens of a sound": counts.get("audio", 0) - text}
        if text and picture > text:
            room = context - text - _ROOM_MARGIN if type(context) is int else 0
            sizes["the tokens of the probe's picture"] = picture - text
            for name, media in (
                ("a small picture", samples.picture(_SMALL_SIDE, _SMALL_SIDE)),
                ("a video", samples.video(8, 224)),
                ("a long video", samples.video(80, 64)),
            ):
                sizes[f"the tokens of {name}"] = await count(media, path) - text
            before = 0
            for side in _LARGE_SIDES:
                name = f"the tokens of a {side} px picture"
                if not (total := await count(samples.picture(side, side), path)):
                    return _positive(sizes) | ({name: -room} if room > 0 else {})
                sizes[name] = total - text
                if sizes[name] < _UNCAPPED_GROWTH * before:
                    # The picture has reached max_pixels. Other shapes show that limit more exactly.
                    for shape, wide, high in _OTHER_SHAPES:
                        media = samples.picture(side * wide // 32, side * high // 32)
                        sizes[f"the tokens of {shape}"] = await count(media, path) - text
                    break
                before = sizes[name]
        return _positive(sizes) if text else {}

    async def _answer(self, target: Target, body: Json) -> Answer:
        reply = await self._call(target, ENCODER_PATH, dump(body))
        if (answer := read_answer(loads_object(reply))) is None:
            raise worker_failed(target.worker, Cause.FAILED, "gave a probe no log probabilities")
        return answer

    async def _get(self, worker: WorkerState, path: str) -> bytes:
        try:
            return await self._call(self._target(worker), path, None)
        except WorkerError as error:
            if error.cause not in (Cause.REJECTED, Cause.FAILED):
                raise
            return b""

    async def _post(
        self, worker: WorkerState, path: str, body: Json, *, may_fail: bool
    ) -> bytes | None:
        """None for a refusal. With `may_fail`, a live worker's second 500 gives an empty reply."""
        for is_last in (False, True):
            try:
                return await self._call(self._target(worker), path, dump(body))
            except WorkerError as error:
                if error.cause is Cause.REJECTED:
                    return None
                if not (may_fail and error.cause is Cause.FAILED):
                    raise
                if is_last and not await self.is_alive(worker):
                    raise
        return b""

    async def _call(self, target: Target, path: str, body: list[Buffer] | None) -> bytes:
        worker, key = target.worker, key_from_environment()
        headers = {"X-Request-Id": probe_id()} | ({"Authorization": key} if key else {})
        try:
            with Call(
                self._calls, target, _ENGINE_SECONDS if body else _ROUTE_SECONDS, None
            ) as call:
                call.is_probe = True
                response, reply = await call.send(worker.endpoints[path], headers, body), b""
                while len(reply) < _MAX_REPLY_BYTES and (chunk := await response.chunk()):
                    reply += chunk
                return reply
        finally:
            if body:  # The worker's counters now include tokens that no client sent.
                worker.probed_at = monotonic()

    def _target(self, worker: WorkerState) -> Target:
        """The worker's first rank, since a push and its probe must reach the same one."""
        if (pool := self.fleet.pools.get(worker.stage)) is None:
            raise WorkerError(worker, Cause.UNREACHED, 503, "The worker was removed", 0)
        return Target(pool, worker, 0 if worker.config.dp_size > 1 else None)


def _chat(model: str | None, media: Media | None, uuid: str, *, has_answer: bool = True) -> Json:
    parts = [media.chat_part(uuid), _QUESTION] if media else [_QUESTION]
    body: Json = {"model": model} if model else {}
    body |= {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    if has_answer:
        # The prefix cache must not answer for the weights.
        body |= {"logprobs": True, "top_logprobs": TOP_TOKENS, "cache_salt": probe_id()}
    return body | {"temperature": 0}


def _positive(sizes: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if size > 0}
