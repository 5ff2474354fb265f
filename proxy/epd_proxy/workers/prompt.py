"""Builds the language model's input from text, metadata and stored embeddings."""

from dataclasses import dataclass

import torch
from jinja2 import TemplateError

from epd_proxy.errors import bad_request
from epd_proxy.workers import media, metadata
from epd_proxy.workers.chat import Item, Request
from epd_proxy.workers.families import Metadata
from epd_proxy.workers.model import Model
from epd_proxy.workers.store import Store

# A prompt that is far too long is refused by its length, before the tokenizer spends time on it.
MAX_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class Prompt:
    ids: torch.Tensor  # [1, tokens]
    embeddings: torch.Tensor  # [1, tokens, hidden size]
    positions: torch.Tensor  # [..., tokens]


def build(model: Model, store: Store, request: Request) -> Prompt:
    items = [(item.modality, _metadata(model, item)) for item in request.items]
    ids = _ids(model, request, items)
    embeddings = model.module.get_input_embeddings()(ids.to(model.device))
    stored: dict[str, list[torch.Tensor]] = {}
    for item, (modality, sizes) in zip(request.items, items, strict=True):
        stored.setdefault(modality, []).append(_embedding(model, store, item, sizes))
    for modality, tensors in stored.items():
        rows = torch.cat(tensors)
        places = ids[0] == getattr(model.processor, f"{modality}_token_id")
        if len(rows) != (count := int(places.sum())):
            raise bad_request("messages", f"{len(rows)} {modality} rows for {count} placeholders")
        embeddings[0, places] = rows
    return Prompt(ids, embeddings, model.family.positions(ids, items).to(model.device))


def token_ids(model: Model, request: Request) -> list[int]:
    items = [(item.modality, _metadata(model, item)) for item in request.items]
    return list(_ids(model, request, items)[0].tolist())


def _ids(model: Model, request: Request, items: list[tuple[str, Metadata]]) -> torch.Tensor:
    if sum(model.rows(*item) for item in items) >= model.context:
        raise bad_request("messages", f"the media exceed the context of {model.context} tokens")
    return _tokenize(model, _render(model, request, items))


def _metadata(model: Model, item: Item) -> Metadata:
    if item.url is None:
        return metadata.read(item, model.family.metadata_keys[item.modality])
    # A decoder has no vision tower, so it preprocesses raw media only to get the metadata.
    return model.preprocess(item.modality, media.decode(item))[1]


def _render(model: Model, request: Request, items: list[tuple[str, Metadata]]) -> str:
    try:
        text: str = model.processor.apply_chat_template(
            request.conversation,
            add_generation_prompt=request.chat.add_generation_prompt,
            continue_final_message=request.chat.continue_final_message,
            tokenize=False,
        )
    except (TemplateError, ValueError):
        raise bad_request("messages", "the model's chat template refuses them") from None
    for modality in model.family.metadata_keys:
        token = getattr(model.processor, f"{modality}_token")
        expanded = [model.family.placeholder(*item) for item in items if item[0] == modality]
        if (count := text.count(token)) != len(expanded):
            cause = f"{count} {modality} placeholders for {len(expanded)} items"
            raise bad_request("messages", cause)
        pieces = zip(text.split(token), [*expanded, ""], strict=True)
        text = "".join(before + placeholder for before, placeholder in pieces)
    return text


def _tokenize(model: Model, text: str) -> torch.Tensor:
    tokenizer = model.processor.tokenizer
    if len(text) <= model.context * MAX_CHARACTERS_PER_TOKEN:
        has_start = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
        ids = tokenizer(text, add_special_tokens=not has_start, verbose=False)["input_ids"]
        if len(ids) < model.context:
            return torch.tensor([ids])
    raise bad_request("messages", f"the prompt exceeds the context of {model.context} tokens")


def _embedding(model: Model, store: Store, item: Item, sizes: Metadata) -> torch.Tensor:
    embedding, published = store.read(item.identifier)
    rows = model.rows(item.modality, sizes)
    if embedding.dim() != 2 or embedding.shape[1] != model.hidden_size:
        shape = list(embedding.shape)
        cause = f"the embedding's shape is {shape}, and the hidden size {model.hidden_size}"
        raise bad_request(item.where, cause)
    if len(embedding) != rows:
        raise bad_request(item.where, f"{len(embedding)} stored rows for {rows} placeholders")
    # A transposed grid passes the row count above, but would give a wrong answer.
    if published not in (None, metadata.to_json(sizes)):
        raise bad_request(item.where, "the metadata is not that of the stored embedding")
    return embedding.to(model.device, model.dtype)
