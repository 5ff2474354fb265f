"""The decode role: one answer, a token at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Json
from epd_proxy.workers import prompt
from epd_proxy.workers.chat import Chat, Request
from epd_proxy.workers.model import Model
from epd_proxy.workers.store import Store

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Step:
    token: int
    text: str
    logprob: Json | None
    finish_reason: str | None


class Generation:
    """One request's decoding state. The model holds none, so requests can be interleaved."""

    def __init__(self, model: Model, store: Store, request: Request) -> None:
        self._model = model
        self._chat = chat = request.chat
        with torch.inference_mode():
            built = prompt.build(model, store, request)
        self.prompt_tokens: int = built.ids.shape[1]
        self.prompt_ids: list[int] = built.ids[0].tolist()
        self._ids = built.ids
        self._input, self._positions = built.embeddings, built.positions
        room = model.context - self.prompt_tokens
        self._max_tokens = chat.max_completion_tokens or chat.max_tokens or room
        if self._max_tokens > room:
            raise bad_request("max_tokens", f"the context has room for {room} more tokens")
        defaults = model.module.generation_config
        ends = None if chat.ignore_eos else defaults.eos_token_id
        self._ends = ends if isinstance(ends, list) else [ends]
        self._sampler = _Sampler(chat, defaults)
        self._text = Text(model.processor.tokenizer, chat.stop)
        self._cache = transformers.DynamicCache(config=model.module.config)

    def step(self) -> Step:
        with torch.inference_mode():
            logits = self._forward()
            token = self._sampler.pick(self._ids, logits)
            self._ids = torch.cat([self._ids, token], dim=1)
            self._input = self._model.module.get_input_embeddings()(token.to(self._model.device))
            # The next token's position is the largest so far plus one, on every M-RoPE axis.
            self._positions = torch.full_like(self._positions[..., :1], self._positions.max() + 1)
        answer = self._ids[0, self.prompt_tokens :].tolist()
        has_ended, is_full = answer[-1] in self._ends, len(answer) == self._max_tokens
        text = self._text.advance(answer, is_last=has_ended or is_full)
        reason = "stop" if has_ended or self._text.has_stopped else "length" if is_full else None
        logprob = self._logprob(logits, answer[-1]) if self._chat.logprobs else None
        return Step(answer[-1], text, logprob, reason)

    def _forward(self) -> torch.Tensor:
        module = self._model.module
        output = module.get_decoder()(
            inputs_embeds=self._input,
            position_ids=self._positions,
            cache=self._cache,
            use_cache=True,
        )
        return module.get_output_embeddings()(output.last_hidden_state[:, -1]).float().cpu()

    def _logprob(self, logits: torch.Tensor, token: int) -> Json:
        logprobs = logits[0].log_softmax(-1)

        def entry(token: int) -> Json:
            text = self._model.processor.tokenizer.decode([token])
            return {"token": text, "logprob": float(logprobs[token]), "bytes": list(text.encode())}

        best = logprobs.topk(self._chat.top_logprobs or 0).indices.tolist()
        return entry(token) | {"top_logprobs": [entry(other) for other in best]}


class _Sampler:
    def __init__(self, chat: Chat, defaults: Any) -> None:
        def setting(name: str, neutral: float) -> Any:
            given = (getattr(chat, name), getattr(defaults, name), neutral)
            return next(value for value in given if value is not None)

        self._filters = transformers.LogitsProcessorList()
        if (penalty := setting("repetition_penalty", 1)) != 1:
            self._filters.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalty)))
        temperature = float(setting("temperature", 1))
        self._is_greedy = temperature < _GREEDY_BELOW
        if not self._is_greedy:
            self._filters.append(transformers.TemperatureLogitsWarper(temperature))
            if (top_k := setting("top_k", 0)) > 0:
                self._filters.append(transformers.TopKLogitsWarper(top_k))
            if (top_p := setting("top_p", 1)) < 1:
                self._filters.append(transformers.TopPLogitsWarper(top_p))
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if chat.seed is None else chat.seed)

    def pick(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores = self._filters(ids, logits)
        if self._is_greedy:
            return scores.argmax(-1, keepdim=True)
        return torch.multinomial(scores.softmax(-1), 1, generator=self._random)


class Text:
    """Detokenizes a stream. It holds back partial characters and partial stop strings."""

    def __init__(self, tokenizer: Any, stop: str | list[str] | None) -> None:
        self._tokenizer = tokenizer
        self._stops = [stop] if isinstance(stop, str) else stop or []
        self._withheld = max(map(len, self._stops), default=1) - 1
        self._sent = 0
        self.has_stopped = False

    def advance(self, tokens: list[int], *, is_last: bool) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        found = [at for stop in self._stops if (at := text.find(stop, self._sent)) >= 0]
        if found:
            self.has_stopped, end = True, min(found)
        elif is_last:
            end = len(text)
        else:
            end = max(self._sent, len(text.rstrip("\N{REPLACEMENT CHARACTER}")) - self._withheld)
        start, self._sent = self._sent, end
        return text[start:end]
