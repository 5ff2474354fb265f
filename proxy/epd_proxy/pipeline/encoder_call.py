"""One call to an encoder. It holds no reference to its request, which may end before it does."""

import random

from epd_proxy.fleet.hop import Cause, worker_failed
from epd_proxy.fleet.worker import Lease
from epd_proxy.pipeline.context import Context
from epd_proxy.pipeline.reuse import ItemKey
from epd_proxy.wire.encoder import (
    ENCODER_PATH,
    Encoding,
    UnreadableReplyError,
    encoder_call,
    read_reply,
)
from epd_proxy.wire.media import Media


class EncoderCall:
    def __init__(
        self,
        context: Context,
        lease: Lease,
        items: dict[Media, ItemKey],
        push_to: str | None,
        transfer_ids: list[str],
    ) -> None:
        first = next(iter(items))
        # Where the consumer will get no uuid, the encoder too must hash the content.
        goes_raw, shows_uuid = context.metadata_format == "raw", context.request.shows_uuid
        self._uuids: list[str | None] = []
        self._cache_keys: list[ItemKey | None] = []
        parts = []
        for media, key in items.items():
            uuid = None if goes_raw and not shows_uuid(media) else key.name
            self._uuids.append(uuid)
            self._cache_keys.append(key if media.has_stable_uuid and not push_to else None)
            parts.append(media.encoder_part(uuid))
        fields, partition = context.request.encoder_fields, context.request.partitions.get(first)
        self._body = encoder_call(fields, parts, partition, push_to, transfer_ids)
        child_id = f"{context.caller.trace.request_id}:{first.index}:{random.getrandbits(24):06x}"
        self._headers = {**context.headers, "X-Request-Id": child_id}
        self._hop = context.hop(lease)
        self._worker = lease.worker
        self._modality = first.modality
        self._replies = context.shared.replies

    async def send(self) -> list[Encoding]:
        with self._hop as hop:
            response = await hop.send(ENCODER_PATH, self._headers, self._body)
            try:
                encodings = read_reply(await response.read(), self._modality, self._uuids)
            except UnreadableReplyError as error:
                what = f"sent an unusable reply ({error})"
                raise worker_failed(self._worker, Cause.FAILED, what) from None
        self._worker.health.work_succeeded()
        for key, encoding in zip(self._cache_keys, encodings, strict=True):
            if key is not None:
                self._replies.put(key, encoding, self._worker)
        return encodings
