"""One picture, video or sound of a request, whatever its spelling."""

import re
from typing import Literal

import pybase64

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Buffer, Json, Spliced, dump

Modality = Literal["image", "video", "audio"]

UNKNOWN_TYPE = "application/octet-stream"
FRAMES_TYPE = "video/jpeg"  # JPEG frames joined by commas, which selects another decoder

_DATA_URL = re.compile(
    rb"data:([\w.+/-]{0,127})(?:;[^,]{0,1024}?)??; ?base64,", flags=re.IGNORECASE
)
_MAX_URL_CHARACTERS = 64 * 1024
_MIME = re.compile(r"[\w.+/-]{0,127}", flags=re.ASCII)
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=,"
_LOADED_BY_WORKERS = re.compile(r"(https?|file):", flags=re.IGNORECASE)


class Media:
    """Takes the place of its part in the request's tree, and is rendered anew for each worker."""

    __slots__ = (
        *("client_uuid", "data", "has_stable_uuid", "wrapper", "index", "is_named_in_file", "key"),
        *("cost", "mime", "modality", "part", "shows_uuid", "url", "uuid", "where"),
    )
    index: int  # The item's position among the request's media.
    # These three are set when the request names its media.
    uuid: str
    has_stable_uuid: bool  # False for a URL, whose content may change.
    shows_uuid: bool  # Whether the part may carry the uuid when it goes raw.

    def __init__(self, where: str, modality: Modality, key: str, part: Json) -> None:
        self.where = where  # The part's path in the body, for errors.
        self.modality = modality
        self.key = key  # The item's key in a chat part, such as image_url.
        self.part = part  # The other fields of the client's part.
        self.wrapper: Json = {}  # The fields beside the URL or the data, such as `detail`.
        self.mime = ""
        self.data: Buffer | None = None  # In base64.
        self.cost = 0  # The result of `encoding_cost`, once that has read the data's header.
        self.url: str | None = None  # Set only if workers are to load the URL.
        self.client_uuid: str | None = None  # Set only if clients' uuids are trusted.
        # If a part can carry no uuid, workers hash the file, so we append the uuid to the file.
        self.is_named_in_file = False

    @property
    def is_reference(self) -> bool:
        """Whether the client sent nothing but a uuid."""
        return self.data is None and self.url is None

    @property
    def is_file(self) -> bool:
        return self.url is not None and self.url[:5].lower() == "file:"

    def set_source(self, source: str | memoryview) -> None:
        """Take a URL of any scheme: text, or a view that was lifted out of the body."""
        if isinstance(source, str) and source[:5].lower() != "data:":
            if not _LOADED_BY_WORKERS.match(source):
                raise bad_request(self.where, "expected a data:, http:, https: or file: URL")
            if len(source) > _MAX_URL_CHARACTERS:
                raise bad_request(self.where, "the URL is too long")
            self.url = source
            return
        encoded = source.encode("ascii", "replace") if isinstance(source, str) else source
        header = _DATA_URL.match(encoded)
        if header is None:
            raise bad_request(self.where, "expected a data URL like data:image/png;base64,...")
        self.mime, data = header[1].decode().lower(), encoded[header.end() :]
        if type(data) is memoryview and data:
            self.data = data
        else:
            self._take(self.mime, data)

    def set_data(self, mime: object, data: str | Buffer) -> None:
        # Workers paste the type into a data URL, where a comma would begin another payload.
        if not (isinstance(mime, str) and _MIME.fullmatch(mime)):
            raise bad_request(self.where, "expected a media type or format like image/png or wav")
        self._take(mime, data)

    def _take(self, mime: str, data: str | Buffer) -> None:
        if not isinstance(data, memoryview):
            # A string that was not lifted may have a quote, or line breaks, which workers refuse.
            data = data.encode("ascii", "replace") if isinstance(data, str) else data
            if stray := data.translate(None, _BASE64):
                if stray.strip():
                    raise bad_request(self.where, "the data is not in standard base64")
                data = data.translate(None, b" \t\n\r\v\f")
        if not data:
            raise bad_request(self.where, "the data is empty")
        self.mime, self.data, self.url, self.cost = mime, data, None, 0

    def as_base64(self, uuid: str | None = None, prefix: str = "") -> Spliced:
        assert self.data is not None
        if not (uuid and self.is_named_in_file):
            return Spliced(prefix, self.data)
        # Picture decoders ignore trailing bytes. For AVIF and HEIC those must be a `free` box.
        box = (8 + len(uuid)).to_bytes(4) + b"free" + uuid.encode()
        cut = (len(self.data) - 1) // 4 * 4
        try:
            last = pybase64.b64decode(bytes(self.data[cut:]).ljust(4, b"="), validate=True)
        except ValueError:
            raise bad_request(self.where, "the data is not in standard base64") from None
        return Spliced(prefix, self.data[:cut], pybase64.b64encode_as_string(last + box))

    def as_url(self, uuid: str | None = None) -> Spliced | str | None:
        return self.url if self.data is None else self.as_base64(uuid, f"data:{self.mime};base64,")

    def encoder_part(self, uuid: str) -> list[Buffer]:
        """The part as an encoder gets it, in pieces of JSON."""
        key = self.key
        if key == "input_audio":
            return dump(self.chat_part(uuid))
        if self.is_named_in_file:
            return dump({"type": key, key: {"url": self.as_url(uuid)}})
        end = f',"uuid":"{uuid}"}}'
        if self.data is None:
            wrapper = None if self.url is None else {"url": self.url}
            return [dump({"type": key, key: wrapper})[0][:-1], end.encode()]
        # None of these values can hold a character that JSON would have to escape.
        start = f'{{"type":"{key}","{key}":{{"url":"data:{self.mime};base64,'
        return [start.encode(), self.data, f'"}}{end}'.encode()]

    def chat_part(self, uuid: str | None) -> Json:
        """The raw part, in the one spelling that every vLLM frontend reads."""
        wrapper: Json | None
        if self.is_reference:
            wrapper = None
        elif self.key == "input_audio" and self.data is not None:
            wrapper = {**self.wrapper, "data": Spliced("", self.data)}
        else:
            wrapper = {**self.wrapper, "url": self.as_url(uuid)}
        return {**self.part, "type": self.key, self.key: wrapper, **self.uuid_field(uuid)}

    def uuid_field(self, uuid: str | None) -> Json:
        return {"uuid": uuid} if uuid and not self.is_named_in_file else {}
