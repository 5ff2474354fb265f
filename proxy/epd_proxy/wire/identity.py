"""Names for media. Workers never check a uuid against its content, so the proxy does the naming."""

import functools

from blake3 import blake3

from epd_proxy.wire.body import Buffer, dumps
from epd_proxy.wire.media import FRAMES_TYPE, Media

_MAX_REMEMBERED_MODEL = 256  # In characters. The name is a client's text, so it needs a bound.
_COPIED_BYTES = 32 * 1024  # One call on a copy of this much is quicker than two calls.
_SAMPLED_BYTES = 1024
_TENANT_SALT = "epd-tenant-"


def digest(*fields: str | Buffer) -> str:
    """BLAKE3 over length-prefixed fields, so that no two lists of fields share their input."""
    return blake3(_framed(*fields)).hexdigest()


def _framed(*fields: str | Buffer) -> bytes:
    framed: list[Buffer] = []
    for field in fields:
        data = field.encode("utf-8", "surrogatepass") if isinstance(field, str) else field
        framed += (len(data).to_bytes(8), data)
    return b"".join(framed)


def tenant_salt(tenant: str, is_isolated: bool, own: object) -> object:
    """The `cache_salt` for a client that gave `own`. No other tenant can ask for the same one."""
    salts = own if isinstance(own, list) else [own]  # SGLang takes one for each prompt.
    if is_isolated or any(isinstance(s, str) and s.startswith(_TENANT_SALT) for s in salts):
        return _TENANT_SALT + digest(tenant, dumps(own))
    return own


def scope_of(fleet: str, model: str, epoch: str, revision: str, salt: object) -> str:
    """Stands for all but the media that sets one uuid apart from another."""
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
    """`nonce` is new in every request that has a URL."""
    if media.client_uuid is not None:
        return digest(scope, media.modality, "client", client_key, media.client_uuid)
    if media.data is None:
        return digest(scope, media.modality, "url", nonce, media.url or "")
    is_frames = media.modality == "video" and media.mime == FRAMES_TYPE
    # This gives what `digest` would, but a large payload is hashed where it lies.
    size = len(data := media.data)
    prefix = _content_prefix(scope, media.modality, is_frames) + size.to_bytes(8)
    if size <= _COPIED_BYTES:
        return blake3(prefix + data).hexdigest()
    return blake3(prefix).update(data).hexdigest()


def lasting_name(media: Media, has_uuid: bool) -> str:
    """It is the same in every turn of a conversation, as a forwarded URL's uuid is not."""
    if media.url or has_uuid:
        return media.url or media.uuid
    data = media.data or b""
    return digest(
        media.client_uuid or str(len(data)), b"" if media.client_uuid else data[-_SAMPLED_BYTES:]
    )


def embeds_uuid(client_uuid: str, scope: str, client_key: str) -> str:
    """Apart from every media uuid, so that it cannot claim or replace a picture's embedding."""
    return digest(scope, "embeds", client_key, client_uuid)
