"""Resumes on a scripted worker whose tokens are pieces of words, and which keeps text back."""

import json
import re

import pytest
from aiohttp import web

from epd_proxy.pipeline.resume.continuations import _sent
from epd_proxy.wire.resume.transcript import Transcript
from tests.streams import told
from tests.support import chat, fleet_of, image, merged, open_stream, proxy_for, scripted

ANSWER = " Rain falls, so\n\n take a coat. The end"
TOKEN = re.compile(r"</?\w+>| ?\w{1,3}|.", re.DOTALL)
TEMPLATES = {
    # The heading of an answer, how a message of the assistant's begins, and whether it is trimmed.
    "plain": ("<bot>", "<bot>", False),
    "spaced": ("<bot>:", "<bot>: ", False),
    "trimming": ("<bot>", "<bot>", True),
    "rewriting": ("<bot><think>", "<bot><think></think>", False),
}


class Worker:
    """A worker that breaks its first stream after `cut` tokens, and needs exact prompts."""

    def __init__(self, cut, template="plain", second_answer=ANSWER, starts_again=False):
        self.cut, self.second_answer, self.starts_again = cut, second_answer, starts_again
        self.heading, self.opening, self.trims = TEMPLATES[template]
        self.words, self.first = [], None

    def ids(self, text):
        self.words += set(TOKEN.findall(text)) - set(self.words)
        return [self.words.index(word) for word in TOKEN.findall(text)]

    def text(self, ids):
        return "".join(self.words[each] for each in ids)

    def render(self, body, goes_on):
        text = ""
        for message in body["messages"]:
            content = message["content"]
            if isinstance(content, list):
                content = "".join(part.get("text", "<picture>") for part in content)
            text += self.opening if message["role"] == "assistant" else "<user>"
            text += (content.strip() if self.trims else content) + "<end>"
        return text.removesuffix("<end>") if goes_on else text + self.heading

    async def handle(self, request):
        body = await request.json()
        if request.path == "/detokenize":
            return web.json_response({"prompt": self.text(body["tokens"])})
        goes_on = body.get("continue_final_message")
        if request.path == "/tokenize":
            text = body.get("prompt") or self.render(body, goes_on)
            return web.json_response({"tokens": self.ids(text)})
        given = body.get("kv_transfer_params", {}).get("prompt_token_ids")
        prompt = self.ids(self.render(body, goes_on and not self.starts_again))
        prompt = prompt if self.starts_again else given or prompt
        answer, cut = (self.second_answer, None) if self.first else (ANSWER, self.cut)
        self.first = self.first or self.text(prompt)
        said = self.text(prompt).removeprefix(self.first)
        rest = answer[len(said) :] if answer.startswith(said) else "LOST"
        return await self.stream(request, prompt, self.ids(rest), body.get("stop") or "", cut)

    async def stream(self, request, prompt, ids, stop, cut):
        async def send(choice, **fields):
            event = {"id": "a", "choices": [choice], **fields}
            await response.write(b"data: %b\n\n" % json.dumps(event).encode())

        response, sent = await open_stream(request), 0
        await send({"delta": {"role": "assistant"}}, prompt_token_ids=prompt)
        for count in range(1, len(ids) + 1):
            text = self.text(ids[:count])
            is_last = count == len(ids) or bool(stop and stop in text)
            end = len(text.partition(stop or "\0")[0]) if is_last else len(text) - len(stop[1:])
            choice = {
                "delta": {"content": text[sent : max(end, sent)]},
                "token_ids": [ids[count - 1]],
            }
            await send(choice | {"finish_reason": "stop" if is_last else None})
            sent = max(end, sent)
            if count == cut or is_last:
                break
        await response.write(b"" if count == cut else b"data: [DONE]\n\n")
        return response


async def resumed(worker, *parts, **fields):
    async with scripted(worker.handle) as url:
        settings = merged(fleet_of(decode=url), {"fleets": {"f": {"resume_streams": True}}})
        async with proxy_for(settings) as client:
            said = told(await client.post(chat(*parts, stream=True, **fields)))
    return said["text"], said["error"]


@pytest.mark.parametrize("stop", [None, "The end"])
@pytest.mark.parametrize("template", [None, *TEMPLATES])
async def test_a_break_after_any_token(template, stop):
    parts, right = [image()] * bool(template), ANSWER.removesuffix(stop or "")
    for cut in range(1, len(TOKEN.findall(ANSWER))):
        worker = Worker(cut, template or "plain")
        assert await resumed(worker, *parts, stop=stop) == (right, False), cut


async def test_a_sampler_that_chooses_otherwise_goes_on_from_what_the_client_has():
    """The client has " Rain f", which ends within a token."""
    worker = Worker(5, second_answer=" Rain fell")
    assert await resumed(worker, stop="zzzzzz") == (" Rain fell", False)


async def test_tokens_that_the_client_has_seen_are_never_taken_back():
    worker = Worker(5, second_answer=" Rain fell")
    assert await resumed(worker, stop="zzzzzz", return_token_ids=True) == (" Rain f", True)


@pytest.mark.parametrize("parts", [[], [image()]])
async def test_a_worker_that_starts_again_is_found_out(parts):
    assert await resumed(Worker(2, starts_again=True), *parts) == (" Rain", True)


@pytest.mark.parametrize(
    ("whole", "reasoning", "content", "stops", "unsent"),
    [
        ("aaaaaa", "", "aaaa", ["xyz"], "aa"),
        ("Rain", "", " Ra", ["xyz"], "in"),
        ("<think>Hm.\n", "Hm.", "", [], "\n"),
        ("I see</think>I think I", "I see", "I th", ["Observation"], "ink I"),
        ("I see</think>I think I", "I see", "I", ["Observation"], None),
        ("I see</think>I think I", "I see", "I think I", [], ""),
        ("Hm</think>\n\nYes.\n\n", "Hm", "\n\n", ["Observation"], None),
        ("abc", "", "z", ["xyz"], None),
    ],
)
def test_where_the_clients_text_ends_among_the_tokens(whole, reasoning, content, stops, unsent):
    said = Transcript()
    said.stops = stops
    said._said(reasoning, content, ())
    sent = _sent(whole, said)
    assert (None if sent is None else whole[sent:]) == unsent


async def test_two_breaks_of_a_worker_that_tells_no_ids():
    async def handle(request):
        body = await request.json()
        if request.path == "/tokenize":
            return web.json_response({"tokens": list(body["prompt"].encode())})
        if request.path == "/detokenize":
            return web.json_response({"prompt": bytes(body["tokens"]).decode()})
        rest, response = "?abcdefgh"[len(body["prompt"]) :], await open_stream(request)
        choice = {"text": rest[:3], "finish_reason": None if rest[3:] else "stop"}
        await response.write(
            b"data: %b\n\n" % json.dumps({"id": "a", "choices": [choice]}).encode()
        )
        return response

    async with scripted(handle) as url:
        settings = merged(fleet_of(decode=url), {"fleets": {"f": {"resume_streams": True}}})
        async with proxy_for(settings) as client:
            said = told(await client.post({"prompt": "?", "stream": True}, "/v1/completions"))
    assert (said["text"], said["error"]) == ("abcdefgh", False)
