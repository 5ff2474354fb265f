"""Gets the layout (`wire/layout.py`) of one request on a token route.

Once an encoder has shown that a modality's marker is only repeated, items are encoded apart, spread
over the pool and shared like any others. Otherwise one encoder gets the whole prompt.
"""

from collections.abc import Mapping, Sequence
from time import monotonic

from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.worker import Ability, WorkerState
from epd_proxy.pipeline.encoder_calls import MARKERS, EncoderCall, LayoutCall
from epd_proxy.pipeline.links.base import Link
from epd_proxy.wire.body import Json
from epd_proxy.wire.encoder import Encoding, loads_audio_track
from epd_proxy.wire.layout import Layout, LayoutRequest, NoLayoutError, expand
from epd_proxy.wire.media import Media
from epd_proxy.wire.request import JsonRequest, Request

_LACKS_ROUTE = (403, 404, 405)  # Without --enable-scale-out, vLLM answers 403.
# The key in `notes` for digests of the options with which an encoder needs the whole prompt.
_NO_FRAGMENTS, _MAX_OPTIONS = "no_fragments", 256


class Layouts:
    def __init__(self, request: Request, link: Link, ids: Sequence[int]) -> None:
        self.link = link
        self.whole: Layout | None = None  # The layout that an encoder gave for this whole prompt.
        self._request, self._ids = request, ids
        self._markers: dict[str, int] = {}
        self._may_split = True

    @classmethod
    def of(cls, request: Request, link: Link) -> "Layouts | None":
        """None if the request's media must go raw."""
        is_usual = not (request.partitions or request.has_own_embeds)
        if not is_usual or loads_audio_track(request.encoder_fields):
            return None
        if any(media.is_reference for media in request.media) or not (ids := request.token_ids()):
            return None
        return cls(request, link, ids)

    def able(self, encoders: list[WorkerState]) -> list[WorkerState]:
        now = monotonic()
        able = [worker for worker in encoders if worker.is_able(self._ability(worker), now)]
        if not self._markers:  # Once items have been sent apart, only a refusal ends that.
            options = self._request.options_digest()
            self._may_split = not any(options in w.notes.get(_NO_FRAGMENTS, ()) for w in able)
        for worker in able:
            self._markers |= worker.notes.get(MARKERS, {})
        return able

    def can_split(self) -> bool:
        return self._may_split and all(m.modality in self._markers for m in self._request.media)

    def ask(self, items: Mapping[Media, str], added: Json) -> LayoutRequest:
        fields = {
            k: v for k, v in self._request.encoder_fields.items() if k != "session_id"
        } | added
        if not self.can_split():
            return LayoutRequest(self._ids, items, fields, False)
        return LayoutRequest(
            [self._markers[media.modality] for media in items], items, fields, True
        )

    def needs_whole_prompt(self, worker: WorkerState, error: BaseException) -> bool:
        """Whether the encoder refused a fragment. vLLM 0.36 does so if any option is a list."""
        if not (isinstance(error, WorkerError) and error.status == 501 and self.can_split()):
            return False
        refused: dict[str, None] = worker.notes.setdefault(_NO_FRAGMENTS, {})
        refused[self._request.options_digest()] = None
        if len(refused) > _MAX_OPTIONS:
            del refused[next(iter(refused))]
        self._may_split = False
        return True

    def is_refusal(self, worker: WorkerState, error: BaseException) -> bool:
        """Whether the media should be encoded as for a chat instead, which shows the true error."""
        if isinstance(error, NoLayoutError):
            if not self._markers:
                worker.proved_unable(self._ability(worker), monotonic())
            return True
        return isinstance(error, WorkerError) and error.cause in (Cause.REJECTED, Cause.FAILED)

    def suspect(self, error: BaseException) -> tuple[WorkerState, Ability] | None:
        """The encoder that may lack the route. A wrong model or key gets the same statuses."""
        if isinstance(error, WorkerError) and error.status in _LACKS_ROUTE and not self._markers:
            return error.worker, self._ability(error.worker)
        return None

    def take(self, call: EncoderCall) -> None:
        self.whole = call.layout if isinstance(call, LayoutCall) else None

    def layout(self, request: Request, encodings: Mapping[Media, Encoding]) -> Layout | None:
        """Builds the layout. After a resume, `request` has a longer prompt than the original."""
        if any(f.is_unavailable() for each in encodings.values() for f in each.features):
            return None
        items = [(m.modality, each.expansion) for m, each in encodings.items() if each.expansion]
        ids = self._ids if request is self._request else request.token_ids() or ()
        if self.whole is not None:
            return self.whole._replace(token_ids=[*self.whole.token_ids, *ids[len(self._ids) :]])
        return expand(ids, items) if len(items) == len(encodings) else None

    def _ability(self, worker: WorkerState) -> Ability:
        is_grpc = worker.config.grpc_url and not isinstance(self._request, JsonRequest)
        return "grpc_layout" if is_grpc else "layout"
