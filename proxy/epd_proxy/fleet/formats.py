"""What one worker has shown about the metadata formats that it takes."""

from epd_proxy.wire.rewrite import Format, Kind

REMEMBERED_SECONDS = 600


class FormatMemory:
    def __init__(self) -> None:
        self._accepted_until: dict[tuple[Kind, Format], float] = {}
        self._steps: dict[Kind, tuple[Format, float]] = {}

    def first_format(self, kind: Kind, now: float) -> Format:
        fmt, until = self._steps.get(kind, (Format.JSON, 0))
        return fmt if now < until else Format.JSON

    def has_accepted(self, kind: Kind, fmt: Format, now: float) -> bool:
        return now < self._accepted_until.get((kind, fmt), 0)

    def accept(self, kind: Kind, fmt: Format, now: float, *, after_refusal: bool) -> None:
        """Records a success. After a refusal of a better format, later requests start at `fmt`."""
        self._accepted_until[kind, fmt] = now + REMEMBERED_SECONDS
        if after_refusal:
            self._steps[kind] = (fmt, now + REMEMBERED_SECONDS)

    def forget_acceptance(self) -> None:
        self._accepted_until.clear()

    def forget_steps(self) -> None:
        self._steps.clear()
