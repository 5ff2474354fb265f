"""A minimal client and router, so that these tests depend on nothing in the proxy."""

import json
from typing import Any, NamedTuple

import aiohttp

CHAT = "/v1/chat/completions"
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


class Reply(NamedTuple):
    status: int
    body: Any

    @property
    def text(self):
        return self.body["choices"][0]["message"]["content"]

    @property
    def entries(self):
        return self.body["ec_transfer_params"]


def events(stream):
    data = [event.removeprefix("data: ") for event in stream.split("\n\n") if event]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


async def call(worker, path, body=None, headers=None):
    method = "GET" if body is None else "POST"
    async with aiohttp.request(method, worker.url + path, json=body, headers=headers) as response:
        text = await response.text()
        parse = events if response.content_type == "text/event-stream" else json.loads
        return Reply(response.status, parse(text) if text else None)


def request(*parts, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": list(parts)}], **fields}


async def ask(worker, *parts, headers=None, **fields):
    return await call(worker, CHAT, request(*parts, **fields), headers)


def raw(url, uuid=None, modality="image"):
    part = {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
    return {**part, "uuid": uuid} if uuid else part


def embeds(uuid, modality="image", **metadata):
    kind = f"{modality}_embeds"
    return {"type": kind, kind: metadata or {"image_grid_thw": [1, 4, 4]}, "uuid": uuid}


def rewritten(uuid, reply):
    """Builds the `*_embeds` part that replaces the single item of an encoder's reply."""
    found = {f"{entry['modality']}_embeds": entry["metadata"] for entry in reply.entries.values()}
    return {"type": next(iter(found)), **found, "uuid": uuid}
