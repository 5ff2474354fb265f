"""Estimates token counts that workers do not report, from a tenant's own earlier requests."""

from collections import OrderedDict
from operator import mul

from epd_proxy.fit import Fit
from epd_proxy.wire.prefix import USUAL_TOKENS, Sizes

_MEMORY_REQUESTS = 16
_LEAST_TOKENS = 16  # A shorter answer says too little about either rate.
_MOST_TOKENS_PER_WORD = 4  # An answer with more had hidden tokens, as in reasoning.
_SLOW_TOKENS_PER_SECOND = 10
_KEPT_RESPONSES = 10_000


class Estimates:
    """Kept per tenant and fleet, since languages, media and tokenizers differ."""

    def __init__(self) -> None:
        self.prompt = Fit(USUAL_TOKENS, floor=16, common_doubt=0)  # Bills must change slowly.
        self.tokens_per_word = 1.0
        self.tokens_per_second: float = _SLOW_TOKENS_PER_SECOND
        # The tokens of recent stored responses, which a later turn's prompt begins with.
        self.responses: OrderedDict[str | None, int] = OrderedDict()
        self._texts = self._answers = 0

    def prompt_tokens(self, sizes: Sizes) -> float:
        return float(sum(map(mul, self.prompt.rates, sizes)))

    def learn_answer(self, tokens: int, words: int, seconds: float) -> None:
        if _LEAST_TOKENS <= tokens <= _MOST_TOKENS_PER_WORD * words:
            self._texts = min(self._texts + 1, _MEMORY_REQUESTS)
            self.tokens_per_word += (tokens / words - self.tokens_per_word) / self._texts
        if tokens >= _LEAST_TOKENS and seconds:
            self._answers = min(self._answers + 1, _MEMORY_REQUESTS)
            self.tokens_per_second += (tokens / seconds - self.tokens_per_second) / self._answers

    def remember(self, response_id: str, tokens: int) -> None:
        self.responses[response_id] = tokens
        if len(self.responses) > _KEPT_RESPONSES:
            self.responses.popitem(last=False)
