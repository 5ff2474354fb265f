"""What one worker has shown about the metadata forms that it takes."""

from epd_proxy.wire.media import Modality
from epd_proxy.wire.rewrite import Form

REMEMBERED_SECONDS = 600


class FormMemory:
    def __init__(self) -> None:
        self._accepted_until: dict[tuple[Modality, Form], float] = {}
        self._steps: dict[Modality, tuple[Form, float]] = {}

    def first_form(self, modality: Modality, now: float) -> Form:
        form, until = self._steps.get(modality, (Form.JSON, 0))
        return form if now < until else Form.JSON

    def has_accepted(self, modality: Modality, form: Form, now: float) -> bool:
        return now < self._accepted_until.get((modality, form), 0)

    def accept(self, modality: Modality, form: Form, now: float, *, after_refusal: bool) -> None:
        """With `after_refusal`, it refused a better form first, so later requests start here."""
        self._accepted_until[modality, form] = now + REMEMBERED_SECONDS
        if after_refusal:
            self._steps[modality] = (form, now + REMEMBERED_SECONDS)

    def forget_acceptance(self) -> None:
        self._accepted_until.clear()

    def forget_steps(self) -> None:
        self._steps.clear()
