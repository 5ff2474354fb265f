"""/tokenize and /detokenize, which the proxy calls when it resumes a stream."""

from epd_proxy.errors import bad_request
from epd_proxy.wire.body import Json
from epd_proxy.wire.replies import loads_object
from epd_proxy.workers import chat, prompt
from epd_proxy.workers.model import Model


def _tokenize(model: Model, body: bytes) -> Json:
    fields = loads_object(body)
    if (text := fields.get("prompt")) is None:
        ids = prompt.token_ids(model, chat.parse(body))
    elif isinstance(text, str) and len(text) <= model.context * prompt.MAX_CHARACTERS_PER_TOKEN:
        adds = fields.get("add_special_tokens") is not False
        ids = model.processor.tokenizer(text, add_special_tokens=adds, verbose=False)["input_ids"]
    else:
        raise bad_request("prompt", "expected a text that fits in the context")
    return {"count": len(ids), "max_model_len": model.context, "tokens": ids}


def _detokenize(model: Model, body: bytes) -> Json:
    tokenizer, ids = model.processor.tokenizer, loads_object(body).get("tokens")
    known = range(len(tokenizer))
    is_list = isinstance(ids, list) and len(ids) <= model.context
    if not (is_list and all(type(each) is int and each in known for each in ids or ())):
        raise bad_request("tokens", "expected ids of this model that fit in the context")
    return {"prompt": tokenizer.decode(ids, clean_up_tokenization_spaces=False)}


ROUTES = {"/tokenize": _tokenize, "/detokenize": _detokenize}
