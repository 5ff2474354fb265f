"""Keeps retries from multiplying an outage, without letting one client spend another's."""

from collections import OrderedDict

_EARNED_PER_SUCCESS = 0.2
_EARNED_PER_SECOND = 1
_MAX_CLIENTS = 10_000


class RetryBudget:
    """Each client may have `size` failed retries. A client that keeps failing soon gets none."""

    def __init__(self, size: int) -> None:
        self.size = size
        # What each client has spent, and when that was counted. Most clients have no entry.
        self.spent: OrderedDict[int, tuple[float, float]] = OrderedDict()

    def balance(self, client: int, now: float) -> float:
        spent, counted_at = self.spent.get(client, (0, now))
        return self.size - max(spent - (now - counted_at) * _EARNED_PER_SECOND, 0)

    def charge(self, client: int, retries: float, now: float) -> None:
        spent = min(self.size - self.balance(client, now) + retries, self.size)
        self.spent.pop(client, None)
        if spent > 0:
            self.spent[client] = (spent, now)
            if len(self.spent) > _MAX_CLIENTS:
                self.spent.popitem(last=False)

    def request_succeeded(self, client: int, now: float) -> None:
        self.charge(client, -_EARNED_PER_SUCCESS, now)
