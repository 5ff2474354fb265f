"""Names for media. Workers never check a uuid against its content, so the proxy does the naming."""

import functools

from blake3 import blake3

from epd_proxy.wire.body import Buffer, dumps
from epd_proxy.wire.media import FRAMES_TYPE, Media

_MAX_REMEMBERED_MODEL = 256  # In characters. Clients choose the name, so it needs a bound.
_COPIED_BYTES = 32 * 1024  # Up to this size, one hash call on a copy beats two calls.
_SAMPLED_BYTES = 1024
_TENANT_SALT = "epd-tenant-"


def digest(*fields: str | Buffer) -> str:
    """BLAKE3 over length-prefixed fields, so that different lists of fields never collide."""
    return blake3(_framed(*fields)).hexdigest()


def _framed(*fields: str | Buffer) -> bytes:
    framed: list[Buffer] = []
    for field in fields:
        data = field.encode("utf-8", "surrogatepass") if isinstance(field, str) else field
        framed += (len(data).to_bytes(8), data)
    return b"".join(framed)


def tenant_salt(tenant: str, is_isolated: bool, own: object) -> object:
    """The `cache_salt` to send in place of the client's `own`. No other tenant can get it."""
    salts = own if isinstance(own, list) else [own]  # SGLang takes one for each prompt.
    if is_isolated or any(isinstance(s, str) and s.startswith(_TENANT_SALT) for s in salts):
        return _TENANT_SALT + digest(tenant, dumps(own))
    return own


def scope_of(fleet: str, model: str, epoch: str, revision: str, salt: object) -> str:
    """A hash of everything that goes into a media uuid, except the media itself."""
    if salt is None and len(model) <= _MAX_REMEMBERED_MODEL:
        return _unsalted_scope(fleet, model, epoch, revision)
    return digest(fleet, model, epoch, revision, dumps(salt))


@functools.lru_cache(maxsize=64)
def _unsalted_scope(fleet: str, model: str, epoch: str, revision: str) -> str:
    return digest(fleet, model, epoch, revision, dumps(None))


@functools.lru_cache(maxsize=1024)
def _content_prefix(scope: str, modality: str, is_frames: bool) -> bytes:
    return _framed(scope, modality, "frames" if is_frames else "file")


def media_uuid(media: Media, scope: str, client_key: str, nonce: str) -> str:
    """`nonce` makes a URL's uuid new in every request, since its content may change."""
    if media.client_uuid is not None:
        return digest(scope, media.modality, "client", client_key, media.client_uuid)
    if media.data is None:
        return digest(scope, media.modality, "url", nonce, media.url or "")
    is_frames = media.modality == "video" and media.mime == FRAMES_TYPE
    # The result equals `digest`'s, but a large payload is hashed without a copy.
    size = len(data := media.data)
    prefix = _content_prefix(scope, media.modality, is_frames) + size.to_bytes(8)
    if size <= _COPIED_BYTES:
        return blake3(prefix + data).hexdigest()
    return blake3(prefix).update(data).hexdigest()


def lasting_name(media: Media, has_uuid: bool) -> str:
    """A name for the item that, unlike a URL's uuid, stays the same in every turn."""
    if media.url or has_uuid:
        return media.url or media.uuid
    data = media.data or b""
    return digest(
        media.client_uuid or str(len(data)), b"" if media.client_uuid else data[-_SAMPLED_BYTES:]
    )


def embeds_uuid(client_uuid: str, scope: str, client_key: str) -> str:
    """Renames a client's own embedding, so that it cannot claim or replace a picture's."""
    return digest(scope, "embeds", client_key, client_uuid)
