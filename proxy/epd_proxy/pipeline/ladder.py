"""The format ladder of one request: JSON, then base64, then raw media."""

import time
from collections.abc import Mapping

from epd_proxy.fleet.hop import HopError
from epd_proxy.fleet.worker import Worker
from epd_proxy.wire.encoder import Encoding
from epd_proxy.wire.media import Media, Modality
from epd_proxy.wire.rewrite import Form, Forms, possible_forms


class Ladder:
    def __init__(self, metadata_format: str) -> None:
        self._fixed = None if metadata_format == "auto" else Form[metadata_format.upper()]
        self._steps: dict[tuple[Worker, Modality], Form] = {}
        self._first_errors: dict[Worker, HopError] = {}
        self._forms: Forms = {}

    def choose(self, encodings: Mapping[Media, Encoding], workers: set[Worker]) -> Forms:
        """The highest form of each modality that none of `workers` is known to refuse."""
        if not encodings:
            self._forms = {}
            return self._forms
        wanted: Forms = {}
        for media in encodings:
            if media.modality not in wanted:
                wanted[media.modality] = self._highest(media.modality, workers)
        self._forms = possible_forms(encodings, wanted)
        return self._forms

    def step_down(self, refusal: HopError) -> None:
        """Lower the forms that the worker may have refused, or raise the client's error."""
        worker, now = refusal.worker, time.monotonic()
        if self._fixed is not None or refusal.status not in (400, 422):
            raise refusal
        first_error = self._first_errors.setdefault(worker, refusal.copy())
        doubtful = {
            (worker, modality): Form(form + 1)
            for modality, form in self._forms.items()
            if form is not Form.RAW and not worker.forms.has_accepted(modality, form, now)
        }
        if not doubtful:
            raise first_error.copy()
        self._steps.update(doubtful)

    def accepted_by(self, worker: Worker) -> None:
        now = time.monotonic()
        for modality, form in self._forms.items():
            worker.forms.accept(modality, form, now)
            if self._steps.get((worker, modality)) is form:
                worker.forms.remember_step(modality, form, now)

    def _highest(self, modality: Modality, workers: set[Worker]) -> Form:
        if self._fixed is not None:
            return self._fixed
        now, highest = time.monotonic(), Form.JSON
        for worker in workers:
            form = self._steps.get((worker, modality)) or worker.forms.first_form(modality, now)
            highest = max(highest, form)
        return highest
