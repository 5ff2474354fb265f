"""Zero-latency workers with canned replies: `python workers.py encode|decode|sink PORT`.

The decoder's answer counts the rewritten parts that reached it, so a client can tell that the
proxy did its job.
"""

import asyncio
import resource
import sys
from functools import cache
from typing import Any

import orjson
import uvloop
from aiohttp import web

#: This gap lets a proxy relay one token before the next arrives, as with a real decoder.
TOKEN_GAP_S = 0.004
GRID = {"image_grid_thw": [1, 28, 28]}
_LAST_SIZE = web.AppKey("last_size", list[int])
_ENVELOPE = {"id": "chatcmpl-0123456789abcdef", "created": 1_700_000_000, "model": "m"}


def _parts(chat: dict[str, Any]) -> list[dict[str, Any]]:
    contents = [message["content"] for message in chat["messages"]]
    return [part for content in contents if isinstance(content, list) for part in content]


def answer(images: int) -> str:
    return f"I was sent {images} embeddings."


def _event(delta: dict[str, str], has_ids: bool, finish_reason: str | None = None) -> bytes:
    choice: dict[str, Any] = {"index": 0, "delta": delta, "logprobs": None}
    choice["finish_reason"] = finish_reason
    chunk = {**_ENVELOPE, "object": "chat.completion.chunk", "choices": [choice]}
    if "role" in delta:
        chunk["prompt_token_ids"] = list(range(1000, 1032)) if has_ids else None
    else:
        choice["token_ids"] = [12345] if has_ids else None
    return b"data: " + orjson.dumps(chunk) + b"\n\n"


@cache
def events(tokens: int, has_ids: bool = False) -> list[bytes]:
    token, last = (_event({"content": " token"}, has_ids, end) for end in (None, "length"))
    role = _event({"role": "assistant", "content": ""}, has_ids)
    return [role, *[token] * (tokens - 1), last, b"data: [DONE]\n\n"]


def _completion(text: str, entries: dict[str, Any] | None = None) -> web.Response:
    message = {"role": "assistant", "content": text, "refusal": None, "reasoning": None}
    reply = {
        **_ENVELOPE,
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 32, "completion_tokens": 8, "total_tokens": 40},
        "kv_transfer_params": None,
        "ec_transfer_params": entries,
    }
    return web.Response(body=orjson.dumps(reply), content_type="application/json")


async def encode(request: web.Request) -> web.Response:
    chat = orjson.loads(await request.read())
    entries: dict[str, Any] = {}
    for index, part in enumerate(_parts(chat)):
        entry = {"modality": "image", "item_indices": [], "metadata": GRID}
        entries.setdefault(f"uuid:{part.get('uuid')}", entry)["item_indices"].append(index)
    return _completion("", entries)


async def decode(request: web.Request) -> web.StreamResponse:
    chat = orjson.loads(await request.read())
    request.app[_LAST_SIZE][0] = request.content_length or 0
    if not chat.get("stream"):
        uuids = {part.get("uuid") for part in _parts(chat) if part.get("image_embeds")}
        return _completion(answer(len(uuids)))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    for event in (stream := events(chat.get("max_tokens", 1), "return_token_ids" in chat)):
        if chat.get("stay_open") and event is stream[-2]:
            await asyncio.Event().wait()  # This waits until the proxy hangs up.
        await response.write(event)
        await asyncio.sleep(TOKEN_GAP_S)
    return response


async def sink(request: web.Request) -> web.Response:
    """Takes any body without parsing it. Under /slow, it waits half a second to answer."""
    while await request.content.readany():
        pass
    await asyncio.sleep(0.5 if request.path.startswith("/slow") else 0)
    return _completion("")


async def last_size(request: web.Request) -> web.Response:
    return web.Response(text=str(request.app[_LAST_SIZE][0]))


async def health(_: web.Request) -> web.Response:
    return web.Response()


async def models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": "m", "object": "model"}]})


def command(role: str, port: int) -> list[str]:
    return [sys.executable, __file__, role, str(port)]


def main(role: str, port: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    handler = {"encode": encode, "decode": decode, "sink": sink}[role]
    app = web.Application(client_max_size=1 << 30)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/health", health)
    app.router.add_get("/last_size", last_size)
    app[_LAST_SIZE] = [0]
    # One process can stand in for a large pool: each URL prefix looks like a separate worker.
    app.router.add_post("/{path:.*}", handler)
    app.router.add_get("/{worker}/health", health)
    loop = uvloop.new_event_loop()
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(port),
        access_log=None,
        loop=loop,
        backlog=4096,
        handler_cancellation=True,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
