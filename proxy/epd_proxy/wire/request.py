"""A client's request: parsed, cleaned, and not altered by any attempt."""

import copy
import math
import os
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, Self

from blake3 import blake3

from epd_proxy.config import Config
from epd_proxy.config.engines import ENGINES, EngineKind
from epd_proxy.errors import ProxyError, bad_request
from epd_proxy.wire.apis import Api
from epd_proxy.wire.apis.base import batch_size, is_true, whole_number
from epd_proxy.wire.body import Body, Buffer, Json, dump, dumps
from epd_proxy.wire.encoder import OPTION_KEYS, video_partitions
from epd_proxy.wire.identity import digest, embeds_uuid, lasting_name, media_uuid, scope_of
from epd_proxy.wire.media import Media
from epd_proxy.wire.prefix import USUAL_TOKENS, Prefix, Sizes
from epd_proxy.wire.replies import Explain
from epd_proxy.wire.rewrite import Rewrite
from epd_proxy.wire.sanitise import Scan
from epd_proxy.wire.sglang import errors as sglang_errors
from epd_proxy.wire.stored import response_id
from epd_proxy.wire.usage import Meter

_MAX_COPIED_BYTES = 64 * 1024
_MAX_OPTIONS_BYTES = 4 * 2**20  # Over all of a request's encoder calls.


class Output(Enum):
    """How much a worker is asked to generate."""

    AS_ASKED = auto()
    ONE_TOKEN = auto()
    EXACTLY_ONE_TOKEN = auto()  # No stop condition may end the request before its length does.


class Request:
    """What the request path needs from a request in any protocol."""

    # These defaults fit a request without media.
    media: Sequence[Media] = ()
    is_stream = False  # Whether the client asked for a streamed answer.
    has_own_embeds = False  # Whether the client sent embeddings under names of its own choice.
    content_type: str | None = None  # The type of the workers' body, if it is not JSON.
    encoder_fields: Mapping[str, Any] = {}
    partitions: Mapping[Media, tuple[int, int]] = {}
    can_use_encoders = True
    own_id: str | None = None  # The request_id in the client's body.
    is_background = False  # Whether the decoder keeps generating after it has replied.
    sound_seconds = 0.0  # The estimated length of an uploaded recording.
    may_be_stored = False  # Whether the decoder may keep the response, for later requests.
    stored_id: str | None = None  # The stored response that this request needs.
    engine = ENGINES["vllm"]
    explain: Explain | None = None
    _headers: Mapping[str, str] = {}
    _cache_salt: object = None

    def __init__(self, api: Api, model: object, size: int) -> None:
        if model is not None and not isinstance(model, str):
            raise bad_request("model", "expected a string")
        self.api = api
        self.model = model
        self.size = size

    def body(self, rewrite: Rewrite | None, added: Json | None, output: Output) -> list[Buffer]:
        """What a prefill or decode worker is sent. A request with media needs a `rewrite`."""
        raise NotImplementedError

    def can_hand_off(self) -> bool:
        """Whether a decoder gives the right answer from another worker's prefill."""
        return False

    @property
    def has_media_to_encode(self) -> bool:
        return bool(self.media) and self.api.is_disaggregated

    def token_ids(self) -> Sequence[int] | None:
        """The prompt's ids, if an encoder could expand the media markers in them."""
        return None

    def choices_field(self) -> str | None:
        """The field that asks for several answers to one prompt, if any does."""
        return None

    def batch_field(self) -> str | None:
        """The field that holds several prompts, if any does."""
        return None

    def models_named(self) -> list[Any]:
        """Every model and adapter that the request names. None is a worker's default."""
        return [self.model]

    def output_limit(self) -> int | None:
        """The most tokens that the request can generate, if it sets a limit."""
        return None

    def prompt_limit(self) -> int | None:
        """The most prompt tokens that workers read, if the request asks for truncation."""
        return None

    def shows_whole_prompt(self) -> bool:
        """Whether the prompt that workers count is just what this request contains."""
        return not (self.stored_id or self.has_own_embeds or self.prompt_limit())

    def priority(self) -> int:
        return 0

    def drop_priority(self) -> None:
        self.encoder_fields = {k: v for k, v in self.encoder_fields.items() if k != "priority"}

    def drop_own_id(self) -> None:
        """Removes the client's `rid`. On a hang-up, SGLang aborts all ids with that prefix."""

    @property
    def cache_salt(self) -> object:
        return self._cache_salt

    def set_cache_salt(self, salt: object) -> None:
        self._cache_salt = salt

    def meter(self, *, is_running: bool, is_isolated: bool) -> Meter:
        """Asks workers to report usage; with `is_running`, in every event of a stream."""
        return Meter()

    def stored_as(self, worker_url: str, owner: str) -> Json:
        """The field that gives the response an id from which its worker can be found."""
        return {"request_id": response_id(self.own_id, worker_url, owner)}

    def name_encoder_model(self, model: str | None) -> None:
        if model and model != self.encoder_fields.get("model"):
            self.encoder_fields = {**self.encoder_fields, "model": model}

    def bind(self, engine: EngineKind, headers: Mapping[str, str]) -> None:
        """Refuse what the fleet's engine cannot serve. `headers` are those that workers get."""
        if engine.name not in self.api.engines:
            raise ProxyError(404, f"This model is served by {engine.name}, which lacks this API")
        self.engine, self._headers = engine, headers
        if engine.name == "sglang":
            several = (self.choices_field() or self.batch_field()) if self.media else None
            self.explain = partial(sglang_errors.explain, several)
        for media in () if engine.takes_uuids and engine.confines_files else self.media:
            if media.is_reference and not engine.takes_uuids:
                raise bad_request(media.where, f"{engine.title} cannot find media by a uuid")
            if media.is_file and not engine.confines_files:
                raise bad_request(media.where, f"file: URLs are not passed to {engine.title}")

    def name_media(self, fleet: str, epoch: str, client_key: str, revision: str = "") -> None:
        """Gives each item its uuid. `revision` names the encoders' weights, if any are used."""
        model = self.encoder_fields.get("model") or ""
        scope, nonce = scope_of(fleet, model, epoch, revision, self._cache_salt), ""
        takes_uuids = self.api.takes_uuid and self.engine.takes_uuids
        # Without our uuid, a worker's caches would share a picture between different salts.
        is_salted = self._cache_salt is not None and self.engine.takes_uuids
        names_files = (bool(revision) or is_salted) and not takes_uuids
        for media in self.media:
            if media.data is None:
                nonce = nonce or os.urandom(16).hex()
            media.uuid = media_uuid(media, scope, client_key, nonce)
            media.has_stable_uuid = media.url is None or media.client_uuid is not None
            media.is_named_in_file = (
                names_files and media.data is not None and media.modality == "image"
            )
            media.shows_uuid = media.is_named_in_file or (takes_uuids and media.has_stable_uuid)
        if self.has_own_embeds:
            self._name_embeds(scope, client_key)

    def subjects(self) -> dict[int, tuple[str, int]]:
        """For each refusal status, what the worker is refusing: the key or the model.

        The values are hashes, because they come from a client's text and are remembered.
        """
        key = ("key", hash(self._headers.get("Authorization")))
        if self.stored_id is not None:  # A 404 then says nothing about the model.
            return {401: key, 403: key}
        return {401: key, 403: key, 404: ("model", hash((self.api.path, self.model)))}

    def options_digest(self) -> str:
        """A hash of the options that change a media item's embedding."""
        if not self.api.takes_uuid:
            return "hashed by the workers"  # Workers then put the options in the identifier.
        if self.encoder_fields.keys().isdisjoint(OPTION_KEYS):
            return ""
        options = [self.encoder_fields.get(key) or None for key in OPTION_KEYS]
        return digest(dumps(options)) if any(options) else ""

    def conversation_key(self, *, is_routed: bool = True) -> int | None:
        """A number that is the same for every turn of one conversation.

        Without `is_routed`, the number does not depend on the fleet, so it can be used to choose
        one.
        """
        if not (pieces := self._conversation(is_routed)):
            return None
        # Every second piece is a tensor or a file of any size.
        return int.from_bytes(blake3(b"".join(pieces[::2])).digest(8))

    def rollout_key(self, headers: Mapping[str, str]) -> int | None:
        self._headers = headers
        return self.conversation_key(is_routed=False)

    def session_key(self) -> int | None:
        """A hash of the client's own name for the conversation, if it gave one."""
        session = self._session()
        return int.from_bytes(blake3(dump(session)[0]).digest(8)) if session else None

    def prefix(self, rates: Sequence[float]) -> Prefix:
        """The prompt's block hashes. `rates` turn its sizes into tokens."""
        parts = [self.model, *self._prompt()] if self.api.is_disaggregated else []
        return Prefix(parts, self.options_digest() if self.media else "", rates)

    def sizes(self) -> Sizes:
        """The sizes of the prompt, for a route that has no `prefix`."""
        return Prefix(self._prompt(), "", USUAL_TOKENS).sizes

    def _session(self) -> object:
        return self._headers.get("X-Session-ID")

    def _prompt(self) -> list[Any]:
        return []

    def _conversation(self, is_routed: bool) -> list[Buffer]:
        return dump(session) if (session := self._session()) else []

    def _name_embeds(self, scope: str, client_key: str) -> None:
        """Replace the names that the client gave its own embeddings."""

    def _set_encoder_fields(self, fields: Json) -> None:
        count = max(len(self.media), 1)
        most = min(_MAX_OPTIONS_BYTES // count, _MAX_COPIED_BYTES if count > 1 else math.inf)
        if _size(fields) > most:
            largest = max(fields, key=lambda key: _size(fields[key]))
            cause = f"too large to copy into every encoder call ({most // 1024} KiB in all)"
            raise bad_request(largest, cause)
        self.encoder_fields = fields


def _size(value: object) -> int:
    return sum(map(len, dump(value)))


class StoredRequest(Request):
    """A request with no body, whose path names a stored response."""

    def __init__(self, api: Api, stored_id: str, *, is_post: bool) -> None:
        super().__init__(api, None, 0)
        self.stored_id = stored_id
        self._is_post = is_post

    def models_named(self) -> list[Any]:
        return []

    def body(self, rewrite: Rewrite | None, added: Json | None, output: Output) -> list[Buffer]:
        return [b""] if self._is_post else []


class JsonRequest(Request):
    def __init__(self, api: Api, body: Body, config: Config) -> None:
        tree = self.tree = body.parse()
        scan = Scan(body, config, api.takes_uuid)
        api.scan(scan)
        scan.finish()
        super().__init__(api, tree.get("model"), len(body.raw))
        stream = tree.get("stream")
        self.is_stream = (
            api.is_disaggregated and bool(stream) and (stream is True or is_true(stream))
        )
        if "request_id" in tree and isinstance(tree["request_id"], str):
            self.own_id = tree["request_id"]
        if api.stores:
            self.may_be_stored, self.stored_id = api.storage(tree)
            self.is_background = self.may_be_stored and is_true(tree.get("background"))
        self._unchanged = None if scan.changed or scan.media else body.raw
        if scan.media or scan.embeds_names or "mm_processor_kwargs" in tree:
            self.media, self._embeds_names = scan.media, scan.embeds_names
            self.has_own_embeds, self._cache_salt = bool(scan.embeds_names), tree.get("cache_salt")
            if body.has_spliced_text and len(dump(self._cache_salt)) > 1:
                raise bad_request("cache_salt", "is too long")
            self._set_encoder_fields({key: tree[key] for key in api.encoder_keys if key in tree})
            self.partitions = video_partitions(self.encoder_fields, scan.videos)

    def can_hand_off(self) -> bool:
        return self.api.can_hand_off(self.tree)

    def token_ids(self) -> Sequence[int] | None:
        # A layout replaces every part, so a worker could not refuse one that is not media.
        if len(self.tree.get("content_parts") or ()) != len(self.media):
            return None
        ids = self.tree.get("token_ids")
        return ids if type(ids) is list and self.tree.get("features") is None else None

    def choices_field(self) -> str | None:
        return self.api.choices_field(self.tree)

    def batch_field(self) -> str | None:
        return self.api.batch_field(self.tree)

    def models_named(self) -> list[Any]:
        adapters = self.tree.get("lora_path")  # This is how SGLang's clients may choose one.
        listed = adapters if isinstance(adapters, list) else [adapters]
        return [*super().models_named(), *filter(None, listed)]

    def output_limit(self) -> int | None:
        return self.api.output_limit(self.tree)

    def prompt_limit(self) -> int | None:
        given = self.tree.get("truncate_prompt_tokens")
        if (
            given is None
            or (limit := whole_number(given)) is None
            or not (self.api.truncates and self.engine.name == "vllm")
        ):
            return None
        batches = map(self.tree.get, ("prompt", "input", "documents"))
        return limit * max(batch_size(each) for each in batches)

    def priority(self) -> int:
        return given if type(given := self.tree.get("priority")) is int else 0

    def drop_priority(self) -> None:
        if "priority" in self.tree:
            super().drop_priority()
            del self.tree["priority"]
            self._unchanged = None

    def drop_own_id(self) -> None:
        if self.tree.pop("rid", None) is not None:
            self._unchanged = None

    @property
    def cache_salt(self) -> object:
        return self.tree.get("cache_salt")

    def set_cache_salt(self, salt: object) -> None:
        super().set_cache_salt(salt)
        if self.api.counts_usage:
            self.add({"cache_salt": salt})

    def meter(self, *, is_running: bool, is_isolated: bool) -> Meter:
        options = self.tree.get("stream_options") or {}
        is_stream = self.api.asks_for_usage and is_true(self.tree.get("stream"))
        if not (is_stream and isinstance(options, dict)):
            return Meter(hides_cached=is_isolated and not self.api.takes_salt)
        has_total = is_true(options.get("include_usage"))
        has_running = has_total and is_true(options.get("continuous_usage_stats"))
        if not has_total or (is_running and not has_running):
            asked = {"include_usage": True, "continuous_usage_stats": is_running}
            self.add({"stream_options": options | asked})
        return Meter(hides_total=not has_total, hides_running=is_running and not has_running)

    def translated(self, api: Api, tree: Json) -> Self:
        """A copy of the request with another API and body, and the same media."""
        other = copy.copy(self)
        other.api, other.tree, other._unchanged = api, tree, None
        return other

    def add(self, fields: Json) -> None:
        """Adds fields to the body that workers get."""
        self.tree |= fields
        self._unchanged = None

    def body(self, rewrite: Rewrite | None, added: Json | None, output: Output) -> list[Buffer]:
        if self._unchanged is not None and not added:
            return [self._unchanged]
        api = self.api
        tree = self.tree if output is Output.AS_ASKED else api.for_prefill(self.tree)
        if output is Output.EXACTLY_ONE_TOKEN:
            tree = api.without_stops(tree)
        if added:
            own, tree = tree.get("kv_transfer_params"), {**tree, **added}
            if own:  # A resumed chat has its prompt's ids in this field.
                tree["kv_transfer_params"] = own | tree["kv_transfer_params"]
        if rewrite is None:
            return dump(tree)
        if rewrite.layout is not None:
            return dump(api.with_layout(tree, rewrite.layout))
        parts, uuid_of = rewrite.embeds_parts, rewrite.raw_uuid
        return dump(tree, lambda media: parts.get(media) or api.raw_part(media, uuid_of(media)))

    def _session(self) -> object:
        tree, header = self.tree, self._headers.get("X-Session-ID")
        return tree.get("session_id") or header or tree.get("prompt_cache_key")

    def _prompt(self) -> list[Any]:
        return [self.tree.get("cache_salt"), *self.api.prompt(self.tree)]

    def _conversation(self, is_routed: bool) -> list[Buffer]:
        if session := self._session():
            return dump(session)
        if not (opening := self.api.opening(self.tree)):
            return []
        names: list[str] = []

        def name(media: Media) -> str:
            names.append(lasting_name(media, is_routed))
            return names[-1]

        # SGLang's server caches its encoders' output, so requests are routed by the first picture.
        if is_routed and self.engine.calls_own_encoders and dump(opening[-1], name) and names:
            return dump(names[0])
        return dump(opening, name)

    def _name_embeds(self, scope: str, client_key: str) -> None:
        for parent, slot in self._embeds_names:
            parent[slot] = embeds_uuid(str(parent[slot]), scope, client_key)
