"""Stands in for token counts that workers leave unsaid. Only a tenant's own requests teach it."""

from operator import mul

from epd_proxy.fit import Fit
from epd_proxy.wire.prefix import USUAL_TOKENS, Sizes

_MEMORY_REQUESTS = 16
_LEAST_TOKENS = 16  # A shorter answer says too little about either rate.


class Estimates:
    """Of one tenant on one fleet, since languages, media and tokenizers differ."""

    def __init__(self) -> None:
        self.prompt = Fit(USUAL_TOKENS, floor=16)
        self.tokens_per_word = 1.0
        self.tokens_per_second = 0.0  # It stays 0 until an answer has shown the pace.
        self._texts = self._answers = 0

    def prompt_tokens(self, sizes: Sizes) -> float:
        return float(sum(map(mul, self.prompt.rates, sizes)))

    def learn_answer(self, tokens: int, words: int, seconds: float) -> None:
        if tokens >= _LEAST_TOKENS and words:
            self._texts = min(self._texts + 1, _MEMORY_REQUESTS)
            self.tokens_per_word += (tokens / words - self.tokens_per_word) / self._texts
        if tokens >= _LEAST_TOKENS and seconds:
            self._answers = min(self._answers + 1, _MEMORY_REQUESTS)
            self.tokens_per_second += (tokens / seconds - self.tokens_per_second) / self._answers
