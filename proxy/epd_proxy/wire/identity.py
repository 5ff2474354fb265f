"""Names for media. Workers never check a uuid against its content, so the proxy does the naming."""

from blake3 import blake3

from epd_proxy.wire.body import Buffer
from epd_proxy.wire.media import FRAMES_TYPE, Media


def digest(*fields: str | Buffer) -> str:
    """BLAKE3 over length-prefixed fields, so that no two lists of fields share their input."""
    hasher = blake3()
    for field in fields:
        data = field.encode("utf-8", "surrogatepass") if isinstance(field, str) else field
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


def media_uuid(media: Media, scope: str, client_key: str, nonce: str) -> str:
    """`scope` covers fleet, model, epoch and salt; `nonce` is new in every request."""
    if media.client_uuid is not None:
        return digest(scope, media.modality, "client", client_key, media.client_uuid)
    if media.data is None:
        return digest(scope, media.modality, "url", nonce, media.url or "")
    is_frames = media.modality == "video" and media.mime == FRAMES_TYPE
    return digest(scope, media.modality, "frames" if is_frames else "file", media.data)


def embeds_uuid(client_uuid: str, scope: str, client_key: str) -> str:
    """Apart from every media uuid, so that it cannot claim or replace a picture's embedding."""
    return digest(scope, "embeds", client_key, client_uuid)
