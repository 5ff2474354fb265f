"""The CSV of Azure's inference traces, as published or as a spreadsheet saves it again."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from pydantic import BaseModel, Field

from epd_proxy.loadgen.media import SyntheticMedia
from epd_proxy.loadgen.rows import bad_row, lines
from epd_proxy.loadgen.traces.recorded import Piece, Recorded, Tokens

_HEADER = re.compile(r"context[ _]?tokens", re.I)
_CLOCK = re.compile(
    r"(?:(?P<date>.*?\d\d)[ T]+(?=\d+:\d+:))?(?:(?P<hour>\d\d?):)?(?P<minute>[0-5]?\d)"
    r":(?P<second>[0-5]\d(?P<fraction>[.,]\d+)?)(?: ?(?P<half>[AP])M)?",
    re.I,
)
_HAS_SECONDS = re.compile(r"\d\d:\d\d:\d\d")
_TIME_ADVICE = "format the column as yyyy-mm-dd hh:mm:ss.000"


class _Row(BaseModel):
    TIMESTAMP: str
    NumImages: int = Field(0, ge=0, le=10_000)
    ContextTokens: Tokens
    GeneratedTokens: Tokens


def is_header(text: str) -> bool:
    return bool(_HEADER.search(text))


def read(path: Path, picture_pixels: int) -> Iterator[Recorded]:
    numbered = enumerate(lines(path), 1)
    header = next(text for _, text in numbered if is_header(text))
    delimiter = max(",;\t|", key=header.count)
    # Where a semicolon separates cells, the comma is the decimal mark and the point groups digits.
    grouping = re.compile(rf"(?<=\d)[\s'\u2019{'.' if delimiter == ';' else ','}](?=\d{{3}}\b)")
    known = {name.lower(): name for name in _Row.model_fields}
    names = [known.get(re.sub(r"[\W_]", "", cell.lower())) for cell in header.split(delimiter)]
    clock, keys = _Clock(), map(str, count())
    for number, text in numbered:
        try:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            if not any(map(str.strip, cells)) or text == header:
                continue
            if any(map(str.strip, cells[len(names) :])):
                raise ValueError(f"{len(cells)} cells, but the header has {len(names)}")
            given = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
            for name in given.keys() - {"TIMESTAMP"}:
                with suppress(ValueError):  # `_Row` reports a cell that is no number.
                    given[name] = str(float(grouping.sub("", given[name]).replace(",", ".")))
            row = _Row.model_validate(given)
            at = clock.seconds(row.TIMESTAMP)
        except (ValueError, csv.Error) as error:
            raise bad_row(path, number, error) from None
        pictures = [
            SyntheticMedia(next(keys), "image", picture_pixels, 0) for _ in range(row.NumImages)
        ]
        yield Recorded(
            at,
            shape=[*pictures, Piece(next(keys), 1)],
            prompt_tokens=row.ContextTokens,
            output_tokens=max(row.GeneratedTokens, 1),
        )


class _Clock:
    """A spreadsheet writes dates in its own order, or keeps only the minutes and seconds.

    Only the gaps between rows matter, so the time of day will do while the rows are in order.
    """

    def __init__(self) -> None:
        self._period: int | None = (
            # The times wrap after this many seconds, or never if it is 0. The first row decides.
            None
        )
        self._date: str | None = None
        self._last = self._wrapped = 0.0

    def seconds(self, text: str) -> float:
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            if _HAS_SECONDS.search(text) and not self._period:
                self._period = 0
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        match = _CLOCK.fullmatch(text)
        if not (match and (match["hour"] or match["fraction"])):
            raise ValueError(f"TIMESTAMP: {text[:40]!r} is no time with seconds; {_TIME_ADVICE}")
        hour, period = int(match["hour"] or 0), 86_400 if match["hour"] else 3600
        if match["half"]:
            hour = hour % 12 + (12 if match["half"].upper() == "P" else 0)
        now = hour * 3600 + int(match["minute"]) * 60 + float(match["second"].replace(",", "."))
        if self._period is None:
            self._period, self._date, self._last = period, match["date"], now
        has_wrapped = now < self._last - period / 2
        is_in_step = not self._date or has_wrapped == (match["date"] != self._date)
        if period != self._period or not is_in_step:
            raise ValueError(f"TIMESTAMP: {text[:40]!r} does not follow the last; {_TIME_ADVICE}")
        self._date, self._last = match["date"], now
        self._wrapped += period * has_wrapped
        return self._wrapped + now
