"""Registrations and drains as replicas share them: for each worker, the latest change wins.

Every replica keeps a whole copy and writes back what the server lacks. So changes that were made
while the server was gone reach it later, and a server that comes back empty is filled again.
"""

import contextlib
from collections.abc import Iterable, Mapping

from pydantic import BaseModel, ConfigDict, ValidationError

from epd_proxy.errors import ProxyError
from epd_proxy.fleet.membership import Change, Drain, Membership, Registration, Removal

_REGISTERED, _DRAINED = "registered ", "drained "
# A removal is remembered this long, so that a replica that was cut off does not undo it.
_REMOVALS_KEPT_SECONDS = 24 * 3600


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    at: float  # In seconds since 1970.
    registrations: tuple[Registration, ...] = ()
    is_drained: bool = False
    has_expired: bool = False  # One replica found the worker dead for long, and removed it.


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._changed: set[str] = set()

    def record(self, before: Membership, after: Membership, change: Change, now: float) -> None:
        url = change.url
        if (registrations := after.registrations_of(url)) != before.registrations_of(url):
            has_expired = isinstance(change, Removal) and change.has_expired
            self._put(_REGISTERED + url, now, registrations=registrations, has_expired=has_expired)
        if isinstance(change, Drain) or (url in after.drained) != (url in before.drained):
            self._put(_DRAINED + url, now, is_drained=url in after.drained)

    def take_changes(self) -> dict[str, bytes]:
        """The entries that this replica has changed since the last call."""
        keys, self._changed = self._changed & self.entries.keys(), set()
        return {key: self.entries[key].model_dump_json().encode() for key in keys}

    def merge(self, theirs: Mapping[str, bytes]) -> list[str]:
        """Takes the entries that are newer than ours, and returns their keys."""
        news = []
        for key, raw in theirs.items():
            entry = _read(key, raw)
            if entry and (key not in self.entries or _order(entry) > _order(self.entries[key])):
                self.entries[key] = entry
                news.append(key)
        return news

    def lacking(
        self, stored: Mapping[str, bytes], now: float
    ) -> tuple[dict[str, bytes], list[str]]:
        """What the server lacks, and what it can drop."""
        old = [
            key
            for key, entry in self.entries.items()
            if now - entry.at > _REMOVALS_KEPT_SECONDS
            and not (entry.registrations or entry.is_drained)
        ]
        for key in old:
            del self.entries[key]
        lacking = {
            key: entry.model_dump_json().encode()
            for key, entry in self.entries.items()
            if key not in stored or _read(key, stored[key]) not in (entry, None)
        }
        return lacking, old

    def vouch(self, keys: Iterable[str], own: Membership, up: set[str], now: float) -> bool:
        """Registers again the expired workers that are up for us: the other replica was cut off."""
        vouched = False
        for key in keys:
            url = key.removeprefix(_REGISTERED)
            if self.entries[key].has_expired and url in up and own.registrations_of(url):
                self._put(key, now, registrations=own.registrations_of(url))
                vouched = True
        return vouched

    def applied(self, membership: Membership, keys: Iterable[str]) -> Membership:
        """Applies the entries to a membership, except those that its configuration rules out."""
        for key in keys:
            url, entry = key.partition(" ")[2], self.entries[key]
            changes: list[Change] = [Removal(url), *entry.registrations]
            if key.startswith(_DRAINED) or _DRAINED + url in self.entries:
                drain = Drain(url, self.entries[_DRAINED + url].is_drained)
                changes = [drain] if key.startswith(_DRAINED) else [*changes, drain]
            for change in changes:
                with contextlib.suppress(ProxyError):
                    membership, _ = membership.changed(change)
        return membership

    def _put(self, key: str, now: float, **fields: object) -> None:
        # Our clock may be behind that of the replica that wrote last.
        at = max(now, self.entries[key].at + 0.001) if key in self.entries else now
        self.entries[key] = Entry.model_validate({"at": at, **fields})
        self._changed.add(key)


def _read(key: str, raw: bytes) -> Entry | None:
    """Parses an entry. None if it is unreadable, as one from a later release may be."""
    with contextlib.suppress(ValidationError):
        return Entry.model_validate_json(raw) if key.startswith((_REGISTERED, _DRAINED)) else None
    return None


def _order(entry: Entry) -> tuple[float, str]:
    return entry.at, entry.model_dump_json()
